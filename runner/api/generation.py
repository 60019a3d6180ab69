"""`generate`: the replies of a run or another model to prompts."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

from runner.api.calls import Overrides, Rows, RunReference, api_function
from runner.api.generation_options import GenerationOptions
from runner.api.run_models import Models, models_for
from runner.config.schema import Data
from runner.config.sources import Source, Transform
from runner.data.files.in_memory import is_conversation, iterate_rows, save_rows
from runner.data.files.records import normalize_name
from runner.data.images.finder import ImageFinder
from runner.data.rows.prompts import (
    PromptRow,
    read_prompt_rows,
    warn_of_bare_prompts,
)
from runner.data.rows.row_flags import IMAGE_FIELDS
from runner.generation.replies import Reply
from runner.runs.trust import require_for_transforms


def prompts_for(models: Models, file: Path, column: str | None) -> list[PromptRow]:
    """Reads a file's prompts from `column`, or by default from the recipe's columns."""
    data = models.recipe.data
    names = data.with_training_names(Source(path=str(file))).names
    columns, transform = _prompt_settings(data)
    ignore = data.ignore
    if not models.takes_images:
        named = set(map(normalize_name, [column] if column else columns.values()))
        ignore = [*ignore, *(name for name in IMAGE_FIELDS if name not in named)]
    finder = ImageFinder("fetch" if data.images == "fetch" else "local")
    for run in models.runs:
        transforms = [] if column else [transform]
        require_for_transforms(run, transforms, "; to read a field as it is, type --column")
    if column:
        columns = {key: columns[key] for key in columns.keys() & {"images"}} | {"prompt": column}
        return read_prompt_rows(file, columns, ignore, True, names, finder=finder)
    return read_prompt_rows(file, columns, ignore, False, names, transform, data.labels, finder)


def _prompt_settings(data: Data) -> tuple[dict[str, str], Transform]:
    """Returns the columns and the transform with which the first training source is read."""
    source = data.complete(data.train[0])
    columns = {str(role): name for role, name in (source.columns or {}).items()}
    return columns, source.transform or {}


def warn_if_prompts_were_built(models: Models) -> None:
    """Warns, before a bare text is answered, if a format or a transform built the run's prompts."""
    warn_of_bare_prompts(*_prompt_settings(models.recipe.data))


def _prompts_in_memory(models: Models, prompts: Rows, column: str | None) -> list[PromptRow]:
    """Reads a caller's prompts. Texts and conversations stay as they are, unlike rows of fields."""
    if isinstance(prompts, Path):
        return prompts_for(models, prompts, column)
    items = list(iterate_rows("prompts", prompts))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(save_rows("prompts", items, Path(folder), "prompt"))
        if column or any(isinstance(item, Mapping) for item in items):
            return prompts_for(models, file, column)
        warn_if_prompts_were_built(models)
        return read_prompt_rows(file, {})


def _replies_to(models: Models, rows: list[PromptRow]) -> list[Reply]:
    """Returns one reply for each row. A row with an empty prompt gets an empty reply."""
    replies = iter(models.replies(models.prompts_in(rows)))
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
    images: Any = ...,
    column: str | None = ...,
    any_answer: bool = ...,
    overrides: Overrides = ...,
    endpoint: str | None = ...,
    output_dir: str | Path = ...,
    trust_code: bool = ...,
) -> Reply: ...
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
    images: Any = ...,
    column: str | None = ...,
    any_answer: bool = ...,
    overrides: Overrides = ...,
    endpoint: str | None = ...,
    output_dir: str | Path = ...,
    trust_code: bool = ...,
) -> list[Reply]: ...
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
    images: Any = None,
    column: str | None = None,
    any_answer: bool = False,
    overrides: Overrides = (),
    endpoint: str | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Reply | list[Reply]:
    """Returns a run's reply to one text or conversation, or a list of replies to many prompts.

    `run` may also be a Hub id, a model's folder or a model at `endpoint`. `column` names the field
    of a row that holds its prompt. `GenerationOptions` describes the other options. The model is
    loaded at each call, so pass all prompts at once.
    """
    options = GenerationOptions(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
        system=system,
        tools=tools,
        images=images,
        any_answer=any_answer,
        overrides=overrides,
        endpoint=endpoint,
    )
    models = models_for(run, options, output_dir, trust_code)
    is_single = isinstance(prompts, str) or is_conversation(prompts)
    rows = _prompts_in_memory(models, [prompts] if is_single else prompts, column)
    replies = _replies_to(models, rows)
    return replies[0] if is_single else replies
