"""Starts a Hydra multirun, which hands a sweep or a single run to Hydra's sweeper and launcher."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException

from runner.config.compose import hydra_line, start_hydra
from runner.config.library import PRIMARY, Library
from runner.config.overrides import parse_overrides
from runner.errors import UserError, first_line
from runner.sweeps.launchers import Task


def multirun(arguments: Sequence[str], task: Task) -> Any:
    """Starts a Hydra multirun and returns its sweeper's result.

    The runner's own sweeper, which is the default, calls `drive`.
    """
    library = Library(task.request.config_dir)
    lines = [hydra_line(override, library) for override in parse_overrides(arguments)]
    # Launchers log to stdout, which is for results.
    with start_hydra(library), redirect_stdout(sys.stderr):
        hydra: Any = GlobalHydra.instance().hydra
        try:
            return hydra.multirun(PRIMARY, task, lines, with_log_configuration=False)
        except HydraException as error:
            raise UserError(f"Hydra: {first_line(error)}") from None
