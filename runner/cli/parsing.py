"""The list of commands, and a parser for the arguments that several of them take."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from runner.api.option_limits import OPTION_LIMITS
from runner.errors import UserError

# Each command's summary. Its code is the function `command` in `runner/cli/NAME.py`, which is
# imported only when the command is used.
COMMANDS = {
    "recipes": "list recipes, and each group's options",
    "init": "write recipes/NAME.yaml for your data",
    "check": "everything short of training",
    "preview": "rows as the model sees them",
    "runs": "list and sort runs",
    "report": "draw runs or a sweep in an HTML page, or print a table",
    "diff": "how two runs differ in settings, data and scores",
    "merge": "merge a run's adapter into model/, or rebuild what is damaged",
    "export": "write a run as GGUF, for llama.cpp and Ollama",
    "generate": "answer a prompt, a file of prompts, or chat",
    "serve": "answer through an OpenAI-compatible API",
    "eval": "score runs, their base and other models on any data",
    "forecast": "continue a numeric series",
    "clean": "free the space of what can be made again",
    "rm": "delete runs",
}
RECIPE_COMMANDS = ("check", "preview", "init")
"""The commands that take a recipe and overrides of it, as training does."""
_OVERRIDE = re.compile(r"[+~]*[\w.-]+=|~")


class Parser(argparse.ArgumentParser):
    """The argument parser of one command. It takes `--json`, and its errors are `UserError`s.

    Each `takes_...` method adds a common group of arguments, and returns the parser.
    """

    def __init__(self, command: str = "") -> None:
        summary = COMMANDS[command] if command else None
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

    def takes_primary_config(self) -> "Parser":
        """Adds Hydra's flags for starting from a primary config of the user's own."""
        self.add_argument(
            "--config-name", "-cn", metavar="NAME", help="start from this primary config of Hydra"
        )
        self.add_argument(
            "--config-path", "-cp", type=_folder, help="the folder of that config (./conf)"
        )
        return self

    def takes_config_dir(self) -> "Parser":
        self.add_argument(
            "--config-dir", "-cd", type=_folder, help="also look here for recipes and options"
        )
        return self

    def takes_runs(self, name: str, how_many: str | int | None = None) -> "Parser":
        """Adds a positional argument that names runs; `how_many` is argparse's `nargs`."""
        self.add_argument(
            name, nargs=how_many, metavar="RUN", help="a run's folder, or a prefix of its id"
        )
        return self.takes_output_dir()

    def takes_models(self, name: str, how_many: str | None = None) -> "Parser":
        """Adds a positional argument that names runs or other models."""
        self.add_argument(
            name,
            nargs=how_many,
            metavar="RUN|MODEL",
            help="a run's folder or a prefix of its id, or else a Hub id or a model's folder",
        )
        return self.takes_output_dir().takes_trust()

    def takes_endpoint(self) -> "Parser":
        self.add_argument(
            "--endpoint",
            metavar="URL",
            help="an OpenAI-compatible API that has MODEL; its key is in OPENAI_API_KEY",
        )
        return self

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
        """Parses the arguments in any order, and accepts `output_dir=DIR` for `--output-dir`."""
        if "--output-dir" in self._option_string_actions:
            arguments = [re.sub("^output_dir=", "--output-dir=", word) for word in arguments]
        return _with_primary_config(self.parse_intermixed_args(arguments))

    def runs_and_overrides(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Splits positional arguments into runs and overrides. An existing path is no override."""
        overrides = [word for word in words if _OVERRIDE.match(word) and not os.path.exists(word)]
        runs = [word for word in words if word not in overrides]
        if file := next(filter(os.path.isfile, runs), None):
            raise UserError(f"{file} is a file. To score runs on it, type data.eval={file}.")
        if not runs:
            self.error("name at least one RUN")
        return runs, overrides

    def read_known(self, arguments: list[str]) -> argparse.Namespace:
        """Parses the arguments, and skips the flags that this parser does not have."""
        return _with_primary_config(self.parse_known_intermixed_args(arguments)[0])


def _with_primary_config(options: argparse.Namespace) -> argparse.Namespace:
    """Turns `--config-name` and `--config-path` into the API's `overrides` and `config_dir`."""
    if "config_name" not in options:
        return options
    from runner.config.library import CONFIG_NAME, SEARCH_PATH
    from runner.config.overrides import quote, spell

    name = options.config_name
    if not name and options.config_path and (options.config_path / "config.yaml").exists():
        name = "config"  # This is the name that Hydra's applications give it by convention.
    if name:
        options.overrides.append(f"{CONFIG_NAME}={quote(name)}")
    if options.config_path:
        if options.config_dir:
            options.overrides.append(f"{SEARCH_PATH}={spell([str(options.config_dir)])}")
        options.config_dir = options.config_path
    return options


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {text}")
    return Path(text).absolute()


def number_for(option: str) -> Callable[[str], float]:
    """Returns an argparse `type` that reads a number in the range that `OPTION_LIMITS` gives it."""

    def read(text: str) -> float:
        try:
            return OPTION_LIMITS[option].read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read
