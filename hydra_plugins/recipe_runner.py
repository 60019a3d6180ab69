"""Recipe Runner's sweeper. Hydra only accepts plugins from this namespace package."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class RecipeSweeper(Sweeper):
    def __init__(self, params: Any = None) -> None:
        """`params` is read with the rest of the recipe."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config, self.task = hydra_context, config, task_function

    def sweep(self, arguments: list[str]) -> Any:
        # Every Hydra application in the environment imports this file, so it stays light.
        from runner.sweeps.driver import drive

        return drive(arguments, self.task, self.hydra_context, self.config)
