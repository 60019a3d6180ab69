"""`run`, `sweep` and `train`: training one recipe, or a sweep over its settings."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runner import experiment
from runner.api.calls import (
    Overrides,
    Rows,
    api_function,
    config_folder,
    override_lines,
    with_saved_rows,
)
from runner.api.sweep_result import Sweep, sweep_of
from runner.config.compose import Composed, compose, uses_launcher
from runner.config.schema import Recipe
from runner.engine.ranks import is_leader, launched_size
from runner.errors import RunFailed, UserError
from runner.runs.folder import Run
from runner.runs.request import Request
from runner.runs.trust import require_for_recipe


@dataclass(frozen=True)
class Training:
    """The result of `train`. If a third-party Hydra sweeper ran, `run` and `sweep` are None."""

    recipe: Recipe
    """The recipe with its overrides. For a sweep, each swept key has its first value."""
    run: Run | None = None
    """The trained run, or None if `train` ran a sweep."""
    sweep: Sweep | None = None
    """The outcome of the sweep, if `train` ran one with the runner's own sweeper."""


def _compose_allowed(
    lines: list[str], config_dir: Path | None, trust_code: bool, sweeps: bool
) -> Composed:
    """Composes a recipe or a sweep's first trial. Refuses custom code that lacks user consent."""
    if sweeps:
        from runner.sweeps.space import read_space

        composed = read_space(lines, config_dir).first
    else:
        composed = compose(lines, config_dir)
    require_for_recipe(composed, trust_code)
    return composed


def _compose_call(
    recipe: str | Path | None,
    overrides: Overrides,
    data: Rows | None,
    eval_data: Rows | None,
    config_dir: Path | None,
    *,
    trust_code: bool,
    sweeps: bool,
) -> tuple[list[str], Composed]:
    """Saves a call's in-memory rows, and returns its Hydra overrides and its composed recipe."""
    composer = partial(
        _compose_allowed, config_dir=config_dir, trust_code=trust_code, sweeps=sweeps
    )
    lines = override_lines(recipe, overrides, sweeps=sweeps)
    lines = with_saved_rows(lines, data, eval_data, composer)
    composed = composer(lines)
    composed.show_notices()
    return lines, composed


def _equivalent_command(lines: list[str], config_dir: Path | None, sweeps: bool) -> list[str]:
    """Returns the command-line arguments equivalent to an API call, for messages to quote."""
    arguments = ["-m", *lines] if sweeps else list(lines)
    if config_dir:
        arguments.append(f"--config-dir={config_dir}")
    return arguments


def _wants_sweep(composed: Composed) -> bool:
    """Returns whether the recipe or its Hydra settings ask for a sweep, even without `-m`."""
    hydra = composed.hydra
    is_multirun = getattr(hydra.mode, "name", None) == "MULTIRUN"
    return bool(composed.recipe.is_sweep or is_multirun or hydra.sweeper.get("params"))


def _train_through_hydra(
    lines: list[str], recipe: Recipe, request: Request, is_sweep: bool
) -> Training:
    """Trains with Hydra's configured sweeper and launcher, either a sweep or a single run."""
    from runner.sweeps.driver import Result
    from runner.sweeps.launchers import Task
    from runner.sweeps.multirun import multirun

    result = multirun(lines, Task(request, is_single_run=not is_sweep))
    if isinstance(result, Result):
        return Training(recipe, sweep=sweep_of(result, recipe))
    return Training(recipe, run=result if isinstance(result, Run) else None)


@api_function
def run(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    fresh: bool = False,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> Run:
    """Trains a recipe and returns its run. An unfinished run is resumed, and a finished one reused.

    `data` and `eval_data` replace the recipe's training and held-out rows. `fresh` renames the
    folder of an existing run of this recipe, and trains again from the start.
    """
    folder = config_folder(config_dir)
    lines, composed = _compose_call(
        recipe, overrides, data, eval_data, folder, trust_code=trust_code, sweeps=False
    )
    arguments = _equivalent_command(lines, folder, sweeps=False)
    if composed.recipe.is_sweep:
        command = shlex.join(["python", "-m", "runner", *arguments])
        raise UserError(f"This is a sweep; start it with runner.sweep, or `{command}`.")
    return experiment.run(composed.recipe, Request(fresh, folder, arguments=arguments))


@api_function
def sweep(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    fresh: bool = False,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> Sweep:
    """Runs a hyperparameter sweep and ranks its trials, as `-m` does. Raises if every trial fails.

    In a dict of overrides, a list sweeps its key. A key that itself takes a list is swept by a list
    of lists.
    """
    folder = config_folder(config_dir)
    lines, composed = _compose_call(
        recipe, overrides, data, eval_data, folder, trust_code=trust_code, sweeps=True
    )
    arguments = _equivalent_command(lines, folder, sweeps=True)
    request = Request(fresh, folder, trust_code=trust_code, arguments=arguments)
    result = _train_through_hydra(lines, composed.recipe, request, is_sweep=True).sweep
    if result is None:
        raise UserError("hydra/sweeper: only the runner's own sweeper gives a winner.")
    if all(trial.status == "failed" for trial in result.trials):
        raise RunFailed(f"Every trial failed. The first: {result.trials[0].error}")
    return result


@api_function
def train(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    multirun: bool = False,
    fresh: bool = False,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
    command_line: Sequence[str] | None = None,
) -> Training:
    """Trains whatever the recipe describes, be it one run or a sweep, as the command line does.

    Unlike `run`, it hands a single run to a configured Hydra launcher. Unlike `sweep`, it does not
    raise if every trial fails. `multirun` is Hydra's `-m` flag. `command_line` holds the arguments
    that messages quote when they suggest a command.
    """
    folder = config_folder(config_dir)
    lines = override_lines(recipe, overrides, sweeps=multirun)
    composed = _compose_allowed(lines, folder, trust_code, sweeps=multirun)
    if is_leader():
        composed.show_notices()
    is_sweep = multirun or _wants_sweep(composed)
    if is_sweep and launched_size() > 1:
        raise UserError("Start a sweep without torchrun, and type hardware.devices for its trials.")
    arguments = command_line or _equivalent_command(lines, folder, sweeps=multirun)
    request = Request(fresh, folder, trust_code=trust_code, arguments=arguments)
    if is_sweep or uses_launcher(composed.hydra):
        return _train_through_hydra(lines, composed.recipe, request, is_sweep)
    return Training(composed.recipe, run=experiment.run(composed.recipe, request))
