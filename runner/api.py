"""The Python API. It imports on use, as every command passes through this package's root."""

import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from runner.errors import UserError
from runner.runs.locks import claiming
from runner.system.console import warn_once

if TYPE_CHECKING:
    from runner.config.compose import Composed
    from runner.generation.replies import Reply
    from runner.results import Evaluation, Sweep
    from runner.runs.folder import Run

Overrides = Sequence[str] | Mapping[str, Any]
"""As typed on the command line, or values by their keys."""
Rows = Iterable[Any] | Path
"""A list of dicts, a DataFrame, a Dataset, or a file."""


def _command_line(
    recipe: str | Path | None, overrides: Overrides, rows: dict[str, Any], trust: bool, sweeps: bool
) -> tuple[list[str], "Composed"]:
    """Rows in memory are saved beside the runs, so that a run can be resumed and scored later."""
    from runner.config.compose import compose
    from runner.config.overrides import quote
    from runner.config.python_values import as_lines
    from runner.data.files.in_memory import ROWS_FOLDER, save_rows
    from runner.runs.storage import inside
    from runner.runs.trust import require_for_recipe
    from runner.sweeps.space import read_space

    def composed(lines: list[str]) -> "Composed":
        return read_space(lines, None).first if sweeps else compose(lines)

    warn_once.cache_clear()  # Once for each call, not for each notebook.
    lines = [*[f"recipe={quote(str(recipe))}"] * bool(recipe), *as_lines(overrides, sweeps)]
    if given := {key: value for key, value in rows.items() if value is not None}:
        require_for_recipe(found := composed([*lines, *(f"{key}=rows" for key in given)]), trust)
        folder = inside(Path(found.recipe.output_dir).expanduser().absolute(), ROWS_FOLDER)
        lines += as_lines({key: save_rows(key, value, folder) for key, value in given.items()})
    require_for_recipe(found := composed(lines), trust)
    found.show_notices()
    return lines, found


def run(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    fresh: bool = False,
    trust_code: bool = False,
) -> "Run":
    """Trains a recipe as the command line would, continues it, or hands back its finished run."""
    from runner import experiment
    from runner.runs.request import Request

    rows = {"data.train": data, "data.eval": eval_data}
    lines, composed = _command_line(recipe, overrides, rows, trust_code, sweeps=False)
    if composed.recipe.is_sweep:
        command = shlex.join(["python", "-m", "runner", *lines])
        raise UserError(f"This is a sweep; start it with runner.sweep, or `{command}`.")
    return experiment.run(composed.recipe, Request(fresh=fresh, arguments=lines))


def sweep(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    fresh: bool = False,
    trust_code: bool = False,
) -> "Sweep":
    """As `-m`. In a dict, a list sweeps its key; for a key that takes a list, a list of lists."""
    from runner.results import Sweep
    from runner.runs.request import Request
    from runner.sweeps.driver import Result, multirun
    from runner.sweeps.launchers import Task

    rows = {"data.train": data, "data.eval": eval_data}
    lines, composed = _command_line(recipe, overrides, rows, trust_code, sweeps=True)
    request = Request(fresh=fresh, trust_code=trust_code, arguments=["-m", *lines])
    if not isinstance(result := multirun(lines, Task(request)), Result):
        raise UserError("hydra/sweeper: only the runner's own sweeper gives a winner.")
    return Sweep.of(result, composed.recipe)


def _open(run: "Run | str | Path", output_dir: str | Path, trust_code: bool) -> "Run":
    from runner.runs.folder import Run
    from runner.runs.trust import open_with_trust

    warn_once.cache_clear()
    if isinstance(run, Run):
        opened = open_with_trust(run.path, output_dir, trust_code)
        return Run(opened.path, opened.trusted or run.trusted)
    if not isinstance(run, str | Path):
        raise UserError(f"Expected a run, its folder or its id, and not {run!r:.60}.")
    return open_with_trust(run, output_dir, trust_code)


@claiming()
def evaluate(
    run: "Run | str | Path | Sequence[Run | str | Path]",
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    metrics: Sequence[Any] | None = None,
    predictions: bool = False,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> "Evaluation":
    """As `eval`: scores runs and their base on `data`, or else on the rows that they held out."""
    from runner.config.python_values import as_lines
    from runner.data.files.in_memory import save_rows
    from runner.results import Evaluation
    from runner.scoring.eval_request import eval_request_for

    if data is not None and eval_data is not None:
        raise UserError("data and eval_data both name the rows to score; give one.")
    named = run if isinstance(run, list | tuple) else [run]
    runs = dict.fromkeys(_open(each, output_dir, trust_code) for each in named)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        typed: dict[str, Any] = {} if metrics is None else {"metrics": metrics}
        if (rows := data if eval_data is None else eval_data) is not None:
            typed["data.eval"] = save_rows("data", rows, Path(folder))
        lines = [*as_lines(overrides), *as_lines(typed)]
        return Evaluation.of(
            [eval_request_for(each, lines, False, predictions) for each in runs], predictions
        )


@overload
def generate(run: "Run | str | Path", prompts: str, **options: Any) -> "Reply": ...
@overload
def generate(run: "Run | str | Path", prompts: Rows, **options: Any) -> "list[Reply]": ...
@claiming()
def generate(run: "Run | str | Path", prompts: Any, **options: Any) -> "Reply | list[Reply]":
    """As `generate`: a reply to a text or a conversation, or a list of them for rows or texts.

    The options are its flags, as in `max_new_tokens=32`, and `output_dir` and `trust_code`.
    """
    from runner.cli.generating import read_options, replies_to
    from runner.data.files.in_memory import is_conversation, save_rows
    from runner.scoring.eval_request import prompts_for

    opened = _open(run, options.pop("output_dir", "outputs"), options.pop("trust_code", False))
    read, is_one = read_options(options), isinstance(prompts, str) or is_conversation(prompts)
    with tempfile.TemporaryDirectory() as folder:
        file = save_rows("prompts", [prompts] if is_one else prompts, Path(folder), "prompt")
        rows = prompts_for(opened, Path(file), read.column)
    replies = replies_to(opened, [prompt for _, prompt in rows], read)
    return replies[0] if is_one else replies


@claiming()
def load(
    run: "Run | str | Path", output_dir: str | Path = "outputs", *, trust_code: bool = False
) -> tuple[Any, Any]:
    """The model and tokenizer of a run, its folder, or a prefix of its id."""
    import runner.system.preload  # noqa: F401
    from runner.export.rebuild import make_loadable
    from runner.model.loader import load_trained

    make_loadable(opened := _open(run, output_dir, trust_code))
    loaded = load_trained(opened)
    return loaded.model, loaded.tokenizer
