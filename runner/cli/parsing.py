"""The commands, and what their arguments have in common."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from runner.errors import UserError

# The module of each command is imported only when it is used.
COMMANDS = {
    "recipes": ("library", "list recipes, and each group's options"),
    "init": ("library", "write recipes/NAME.yaml for your data"),
    "check": ("inspecting", "everything short of training"),
    "preview": ("inspecting", "rows as the model sees them"),
    "runs": ("managing", "list and sort runs"),
    "report": ("managing", "draw one run, or compare several, in an HTML page"),
    "diff": ("managing", "how two runs differ in settings, data and scores"),
    "merge": ("managing", "merge a run's adapter into model/, or rebuild what is damaged"),
    "export": ("managing", "write a run as GGUF, for llama.cpp and Ollama"),
    "generate": ("generating", "answer a prompt, a file of prompts, or chat"),
    "eval": ("evaluating", "score runs and their base on any data"),
    "forecast": ("forecasting", "continue a numeric series"),
    "clean": ("tidying", "free the space of what can be made again"),
    "rm": ("tidying", "delete runs"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str = "") -> None:
        summary = COMMANDS[command][1] if command else None
        super().__init__(
            f"python -m runner {command}".strip(), description=summary, allow_abbrev=False
        )
        self.add_argument("--json", action="store_true", help="print the result as JSON")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def takes_recipe(self) -> "Parser":
        self.add_argument(
            "overrides", nargs="*", metavar="key=value", help="recipe=NAME, and changes to it"
        )
        return self.takes_config_dir()

    def takes_config_dir(self) -> "Parser":
        self.add_argument(
            "--config-dir", "-cd", type=_folder, help="also look here for recipes and options"
        )
        return self

    def takes_runs(self, name: str, how_many: str | int | None = None) -> "Parser":
        self.add_argument(
            name, nargs=how_many, metavar="RUN", help="a run's folder, or a prefix of its id"
        )
        return self.takes_output_dir()

    def takes_trust(self) -> "Parser":
        self.add_argument(
            "--trust-code", action="store_true", help="allow the code that a run's recipe names"
        )
        return self

    def takes_output_dir(self) -> "Parser":
        self.add_argument(
            "--output-dir", default="outputs", help="where runs lie; output_dir=DIR works too"
        )
        return self

    def read(self, arguments: list[str]) -> argparse.Namespace:
        if "--output-dir" in self._option_string_actions:
            arguments = [
                f"--output-dir={each.partition('=')[2]}" if each.startswith("output_dir=") else each
                for each in arguments
            ]
        return self.parse_intermixed_args(arguments)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text}")
    return Path(text).absolute()


def number(
    kind: type[int] | type[float], low: float, high: float = math.inf
) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        limits = f"from {low:g}" + (f" to {high:g}" if high < math.inf else " up")
        raise argparse.ArgumentTypeError(
            f"expected a {'whole ' * (kind is int)}number {limits}, not {text}"
        )

    return read
