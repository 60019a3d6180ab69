"""What the API's functions share: their decorator, and the reading of their common arguments."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from hydra.types import RunMode

from runner.config.compose import Composed, compose
from runner.config.library import Library
from runner.config.overrides import parse_overrides, quote
from runner.config.python_values import as_override_arguments
from runner.data.files.in_memory import ROWS_FOLDER, save_rows
from runner.distributed.ranks import is_leader
from runner.endpoints.api_keys import allow_key_for_overrides, forgetting_named_endpoints
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import Run, find_run
from runner.runs.locks import claiming
from runner.runs.trust import open_with_trust, require_for_recipe
from runner.sweeps.space import read_space
from runner.system.console import warn_once

Overrides = Sequence[str] | Mapping[str, Any]
"""Changes to a recipe: a list of command-line overrides, or a dict from keys to values."""
Rows = Iterable[Any] | Path
"""Rows of data: a list of dicts, a DataFrame, a Dataset, or the path of a file."""
RunReference = Run | str | Path
"""A way to name a run: the `Run` itself, its folder, or a prefix of its id."""

P = ParamSpec("P")
T = TypeVar("T")


def api_function(function: Callable[P, T]) -> Callable[P, T]:
    """Makes each call of a public function behave like one command of the command line.

    An unknown keyword argument raises `UserError`. Warnings that are shown only once are shown anew
    in each call. Until the call returns, `rm` and `clean` in other processes do not delete the runs
    that it has opened.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        known = inspect.signature(function).parameters
        unknown = [name for name in keywords if name not in known]
        if unknown:
            raise UserError(f"{function.__name__} takes no {unknown[0]}, but {', '.join(known)}.")
        warn_once.cache_clear()
        with claiming(), forgetting_named_endpoints():
            return function(*arguments, **keywords)

    return call


def folder_or_id(run: RunReference) -> str | Path:
    """Returns the folder or the id prefix by which the run can be looked up."""
    if isinstance(run, Run):
        return run.path
    if not isinstance(run, str | Path):
        raise UserError(f"Expected a run, its folder or its id, and not {run!r:.60}.")
    return run


def as_run_list(runs: RunReference | Sequence[RunReference]) -> list[RunReference]:
    """Returns a list for an argument that names either one run or several."""
    if isinstance(runs, Sequence) and not isinstance(runs, str):
        return list(runs)
    return [runs]


def open_for_loading(run: RunReference, output_dir: str | Path, trust_code: bool) -> Run:
    """Opens a run whose model will be loaded, checking the user's consent to any custom code.

    `trust_code` gives that consent, and a `Run` that already has it keeps it.
    """
    opened = open_with_trust(folder_or_id(run), output_dir, trust_code)
    if isinstance(run, Run) and run.trusted:
        return Run(opened.path, trusted=True)
    return opened


def config_folder(config_dir: str | Path | None) -> Path | None:
    """Returns `config_dir` as an absolute path, and refuses a folder that does not exist."""
    if config_dir is None:
        return None
    if not Path(config_dir).is_dir():
        raise UserError(f"config_dir: there is no folder {config_dir}.")
    return Path(config_dir).absolute()


def override_lines(
    recipe: str | Path | None, overrides: Overrides, sweeps: bool = False
) -> list[str]:
    """Returns the recipe's name and the overrides as texts in Hydra's override grammar.

    With `sweeps`, a list in a dict of overrides becomes a sweep over its values.
    """
    lines = as_override_arguments(overrides, sweeps)
    if recipe:
        return [f"recipe={quote(str(recipe))}", *lines]
    return lines


def _with_saved_rows(
    lines: list[str],
    data: Rows | None,
    eval_data: Rows | None,
    composer: Callable[[list[str]], Composed],
) -> list[str]:
    """Saves in-memory `data` and `eval_data` as files, and adds overrides for them to `lines`.

    The files go into the recipe's output folder, so that a run can be resumed and scored later.
    `composer` builds the recipe from the command-line overrides in `lines`, and must refuse one
    whose output folder the user has not allowed.
    """
    rows_by_key = {"data.train": data, "data.eval": eval_data}
    given = {key: rows for key, rows in rows_by_key.items() if rows is not None}
    if not given:
        return lines
    placeholders = [f"{key}=rows" for key in given]
    output_dir = Path(composer([*lines, *placeholders]).recipe.output_dir)
    folder = storage.inside(output_dir.expanduser().absolute(), ROWS_FOLDER)
    files = {key: save_rows(key, rows, folder) for key, rows in given.items()}
    return [*lines, *as_override_arguments(files)]


def _with_run_folder(lines: list[str], config_dir: Path | None) -> list[str]:
    """Returns the overrides with the run's folder in place of its id, if `recipe=` has one."""
    overrides = parse_overrides(lines)
    values = {override.key_or_group: override.value() for override in overrides}
    name = values.get("recipe")
    if not (isinstance(name, str) and re.fullmatch(r"r[0-9a-f]{3,}", name)):
        return lines
    if Path(name).exists() or name in Library.for_command(config_dir, overrides).options("recipe"):
        return lines
    folder = find_run(name, str(values.get("output_dir", "outputs"))).path
    return [
        f"recipe={quote(str(folder))}" if override.key_or_group == "recipe" else line
        for line, override in zip(lines, overrides, strict=True)
    ]


def _sweeps_by_hydra_mode(lines: list[str], config_dir: Path | None) -> bool:
    """Returns whether `hydra.mode=MULTIRUN` lets the overrides sweep, as `-m` would."""
    if not any(override.is_sweep_override() for override in parse_overrides(lines)):
        return False
    with suppress(UserError):
        return read_space(lines, config_dir).first.hydra.mode == RunMode.MULTIRUN
    return False


def compose_call(
    lines: list[str],
    config_dir: Path | None,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    *,
    trust_code: bool,
    sweeps: bool = False,
    trains: bool = True,
) -> tuple[list[str], Composed]:
    """Saves a call's in-memory rows, and returns its overrides and its composed recipe.

    For a sweep, that is the first trial's recipe. Custom code that the user has not allowed is
    refused, though Hydra's own only if the call `trains`.
    """

    def compose_allowed(lines: list[str]) -> Composed:
        if sweeps or _sweeps_by_hydra_mode(lines, config_dir):
            composed = read_space(lines, config_dir).first
        else:
            composed = compose(lines, config_dir)
        require_for_recipe(composed, trust_code, trains)
        return composed

    allow_key_for_overrides(lines)
    lines = _with_run_folder(lines, config_dir)
    lines = _with_saved_rows(lines, data, eval_data, compose_allowed)
    composed = compose_allowed(lines)
    if is_leader():
        composed.show_notices()
    return lines, composed
