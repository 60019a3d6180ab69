"""Hands a sweep or a single run to Hydra, for its sweeper, its launcher and its callbacks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from runner.config.compose import Composed
from runner.config.hydra_settings import has_own_sweeper
from runner.config.hydra_source import running_hydra
from runner.config.overrides import parse_overrides
from runner.errors import UserError, first_line
from runner.runs.folder import Run
from runner.sweeps.launchers import Job, Task


@contextmanager
def _hydra_for(composed: Composed) -> Iterator[Any]:
    # Launchers log to stdout, which is for results.
    with running_hydra(composed.library) as hydra, redirect_stdout(sys.stderr):
        try:
            yield hydra
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Hydra: {first_line(error)}") from None


def _arguments_for_other_sweeper(first: Composed, task: Task) -> list[str]:
    """Returns the arguments for a sweeper that reads the swept values from its own command line."""
    swept = {
        override.key_or_group: override
        for override in parse_overrides(task.overrides)
        if override.is_sweep_override()
    }
    fixed = parse_overrides(first.hydra_arguments)
    arguments = [str(each.input_line) for each in fixed if each.key_or_group not in swept]
    for override in swept.values():
        line = str(override.input_line).lstrip("+")
        arguments.append(line if first.library.is_choice(override) else f"++{line}")
    return arguments


def multirun(first: Composed, task: Task) -> Any:
    """Starts a Hydra multirun and returns its sweeper's result. `first` is the first trial.

    The runner's own sweeper, which is the default, calls `drive`.
    """
    arguments = first.hydra_arguments
    if not has_own_sweeper(first.hydra):
        arguments = _arguments_for_other_sweeper(first, task)
    with _hydra_for(first) as hydra:
        return hydra.multirun(first.config_name, task, arguments, with_log_configuration=False)


def run_as_hydra_job(composed: Composed, job: Job) -> Run:
    """Trains one run in this process, with Hydra's callbacks and `hydra.job.env_set` around it."""
    with _hydra_for(composed) as hydra:
        name, arguments = composed.config_name, composed.hydra_arguments
        return hydra.run(
            name, lambda _: job(), arguments, with_log_configuration=False
        ).return_value
