"""`run`, `sweep` and `train`: training one recipe, or a sweep over its settings."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner import experiment
from runner.api.calls import (
    Overrides,
    Rows,
    api_function,
    compose_call,
    config_folder,
    override_lines,
)
from runner.api.sweep_result import Sweep, sweep_of
from runner.config.compose import Composed
from runner.config.hydra_settings import has_default_launcher, uses_launcher
from runner.config.schema import Recipe
from runner.distributed.ranks import is_leader, launched_size
from runner.errors import RunFailed, UserError
from runner.runs.folder import Run
from runner.runs.git_state import git_state
from runner.runs.request import Request
from runner.system.console import log


@dataclass(frozen=True)
class Training:
    """The result of `train`. If a third-party Hydra sweeper ran, `run` and `sweep` are None."""

    recipe: Recipe
    """The recipe with its overrides. For a sweep, each swept key has its first value."""
    run: Run | None = None
    """The trained run, or None if `train` ran a sweep."""
    sweep: Sweep | None = None
    """The outcome of the sweep, if `train` ran one with the runner's own sweeper."""


def _equivalent_command(lines: list[str], config_dir: Path | None, sweeps: bool) -> list[str]:
    """Returns the command-line arguments equivalent to an API call, for messages to quote."""
    arguments = ["-m", *lines] if sweeps else list(lines)
    if config_dir:
        arguments.append(f"--config-dir={config_dir}")
    return arguments


def _request(
    composed: Composed, fresh: bool, trust_code: bool, arguments: Sequence[str]
) -> Request:
    commit, is_dirty = git_state(composed)
    return Request(
        fresh,
        composed.library.config_dir,
        trust_code=trust_code,
        arguments=arguments,
        git_commit=commit,
        git_dirty=is_dirty,
    )


def _train_through_launcher(
    lines: list[str], first: Composed, request: Request, is_sweep: bool
) -> Training:
    """Trains with Hydra's configured sweeper and launcher, either a sweep or a single run."""
    from runner.sweeps.driver import Result
    from runner.sweeps.launchers import Task
    from runner.sweeps.multirun import multirun

    result = multirun(first, Task(request, lines, is_single_run=not is_sweep))
    if isinstance(result, Result):
        return Training(first.recipe, sweep=sweep_of(result, first.recipe))
    return Training(first.recipe, run=result if isinstance(result, Run) else None)


def _train_one(lines: list[str], composed: Composed, request: Request) -> Run:
    """Trains a single run, through Hydra only if its launcher or its callbacks need that."""
    if composed.recipe.sweep.confirm and is_leader():
        log.warning("sweep.confirm has no effect on a single run. It tests the winner of a sweep.")
    if not uses_launcher(composed.hydra):
        return experiment.run(composed.recipe, request)
    from runner.sweeps.launchers import Job
    from runner.sweeps.multirun import run_as_hydra_job

    if has_default_launcher(composed.hydra):
        return run_as_hydra_job(composed, Job(composed.recipe, request))
    run = _train_through_launcher(lines, composed, request, is_sweep=False).run
    if run is None:
        raise UserError("hydra/sweeper: only the runner's own sweeper launches a single run.")
    return run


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
    lines = override_lines(recipe, overrides)
    lines, composed = compose_call(lines, folder, data, eval_data, trust_code=trust_code)
    arguments = _equivalent_command(lines, folder, sweeps=False)
    if composed.is_sweep:
        command = shlex.join(["python", "-m", "runner", *arguments])
        raise UserError(f"This is a sweep; start it with runner.sweep, or `{command}`.")
    return _train_one(lines, composed, _request(composed, fresh, trust_code, arguments))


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
    lines = override_lines(recipe, overrides, sweeps=True)
    lines, composed = compose_call(
        lines, folder, data, eval_data, trust_code=trust_code, sweeps=True
    )
    arguments = _equivalent_command(lines, folder, sweeps=True)
    request = _request(composed, fresh, trust_code, arguments)
    result = _train_through_launcher(lines, composed, request, is_sweep=True).sweep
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

    Unlike `sweep`, it does not raise if every trial fails. `multirun` is Hydra's `-m` flag.
    `command_line` holds the arguments that messages quote when they suggest a command.
    """
    folder = config_folder(config_dir)
    lines = override_lines(recipe, overrides, sweeps=multirun)
    lines, composed = compose_call(lines, folder, trust_code=trust_code, sweeps=multirun)
    is_sweep = multirun or composed.is_sweep
    if is_sweep and launched_size() > 1:
        raise UserError("Start a sweep without torchrun, and type hardware.devices for its trials.")
    arguments = command_line or _equivalent_command(lines, folder, sweeps=multirun)
    request = _request(composed, fresh, trust_code, arguments)
    if is_sweep:
        return _train_through_launcher(lines, composed, request, is_sweep=True)
    return Training(composed.recipe, run=_train_one(lines, composed, request))
