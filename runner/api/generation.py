"""`generate`: a run's replies to prompts."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from runner.api.calls import Overrides, Rows, RunReference, api_function, open_for_loading
from runner.api.generation_options import GenerationOptions
from runner.api.run_models import RunModels
from runner.config.sources import Source, Transform
from runner.data.files.in_memory import is_conversation, iterate_rows, save_rows
from runner.data.rows.prompts import (
    PromptRow,
    read_prompt_rows,
    warn_of_bare_prompts,
)
from runner.runs.folder import Run
from runner.runs.trust import require_for_transforms
from runner.scoring.eval_request import training_columns

if TYPE_CHECKING:
    from runner.generation.replies import Reply


def prompts_for(run: Run, file: Path, column: str | None) -> list[PromptRow]:
    """Reads a file's prompts from `column`, or by default from the columns the run trained on."""
    data = run.recipe.data
    names = data.with_training_names(Source(path=str(file))).names
    if column:
        return read_prompt_rows(file, {"prompt": column}, data.ignore, True, names)
    columns, transform = _prompt_settings(run)
    require_for_transforms(run, [transform], "; to read a field as it is, type --column")
    return read_prompt_rows(file, columns, data.ignore, False, names, transform, data.labels)


def _prompt_settings(run: Run) -> tuple[dict[str, str], Transform]:
    """Returns the columns and the transform with which the run read its first training source."""
    data = run.recipe.data
    columns = {str(role): name for role, name in training_columns(run).items()}
    return columns, data.complete(data.train[0]).transform or {}


def warn_if_prompts_were_built(run: Run) -> None:
    """Warns, before a bare text is answered, if a format or a transform built the run's prompts."""
    warn_of_bare_prompts(*_prompt_settings(run))


def _prompts_in_memory(run: Run, prompts: Rows, column: str | None) -> list[PromptRow]:
    """Reads a caller's prompts. Texts and conversations stay as they are, unlike rows of fields."""
    if isinstance(prompts, Path):
        return prompts_for(run, prompts, column)
    items = list(iterate_rows("prompts", prompts))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(save_rows("prompts", items, Path(folder), "prompt"))
        if column or any(isinstance(item, Mapping) for item in items):
            return prompts_for(run, file, column)
        warn_if_prompts_were_built(run)
        return read_prompt_rows(file, {})


def _replies_to(run: Run, rows: list[PromptRow], options: GenerationOptions) -> list["Reply"]:
    """Returns one reply for each row. A row with an empty prompt gets an empty reply."""
    prompts = [prompt.with_defaults(options.system, options.tools) for _, prompt in rows if prompt]
    replies = iter(RunModels(run, options).replies(prompts))

    from runner.generation.replies import Reply

    return [next(replies) if prompt else Reply("", "") for _, prompt in rows]


@overload
def generate(
    run: RunReference,
    prompts: str,
    *,
    max_new_tokens: int | None = ...,
    temperature: float | None = ...,
    top_p: float | None = ...,
    top_k: int | None = ...,
    repetition_penalty: float | None = ...,
    seed: int | None = ...,
    system: str | None = ...,
    tools: Any = ...,
    column: str | None = ...,
    any_answer: bool = ...,
    overrides: Overrides = ...,
    output_dir: str | Path = ...,
    trust_code: bool = ...,
) -> "Reply": ...
@overload
def generate(
    run: RunReference,
    prompts: Rows,
    *,
    max_new_tokens: int | None = ...,
    temperature: float | None = ...,
    top_p: float | None = ...,
    top_k: int | None = ...,
    repetition_penalty: float | None = ...,
    seed: int | None = ...,
    system: str | None = ...,
    tools: Any = ...,
    column: str | None = ...,
    any_answer: bool = ...,
    overrides: Overrides = ...,
    output_dir: str | Path = ...,
    trust_code: bool = ...,
) -> "list[Reply]": ...
@api_function
def generate(
    run: RunReference,
    prompts: str | Rows,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    system: str | None = None,
    tools: Any = None,
    column: str | None = None,
    any_answer: bool = False,
    overrides: Overrides = (),
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> "Reply | list[Reply]":
    """Returns a run's reply to one text or conversation, or a list of replies to many prompts.

    `column` names the field of a row that holds its prompt. `GenerationOptions` describes the
    other options. The model is loaded at each call, so pass all prompts at once.
    """
    opened = open_for_loading(run, output_dir, trust_code)
    options = GenerationOptions(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        system=system,
        tools=tools,
        any_answer=any_answer,
        overrides=overrides,
    )
    is_single = isinstance(prompts, str) or is_conversation(prompts)
    rows = _prompts_in_memory(opened, [prompts] if is_single else prompts, column)
    replies = _replies_to(opened, rows, options)
    return replies[0] if is_single else replies
