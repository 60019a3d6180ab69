"""The runner's Hydra sweeper. It lies here because Hydra only finds plugins in `hydra_plugins`."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class RecipeSweeper(Sweeper):
    """The Hydra sweeper that hands a multirun to the runner's own sweep driver."""

    def __init__(self, params: Any = None) -> None:
        """Ignores `params`, because the sweep reads them later from Hydra's config."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context = hydra_context
        self.config = config
        self.task = task_function

    def sweep(self, arguments: list[str]) -> Any:
        """Ignores `arguments`, because the task has the overrides as the user gave them."""
        # Every Hydra application in the environment imports this file, so the runner loads late.
        from runner.sweeps.driver import drive

        return drive(self.task.overrides, self.task, self.hydra_context, self.config)
