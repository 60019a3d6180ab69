"""Finds the command, runs it, and turns errors into a message and an exit status."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from runner.api.option_limits import UsageError
from runner.cli.parsing import COMMANDS
from runner.errors import REPORTED_ERRORS, UserError, did_you_mean
from runner.system import signals
from runner.system.console import ignore_stderr_errors, printable

USAGE = "\n".join(
    [
        "Recipe Runner: one YAML recipe in, a trained model out.\n",
        "  python -m runner recipe=snip_lora [key=value ...] [--fresh]       train",
        "  python -m runner recipe=snip_lora sweep=auto                      find rate and rank",
        "  python -m runner -m recipe=snip_lora adapter.rank=2,4,8 [sweep=halving]   sweep",
        "  python -m runner COMMAND ...\n",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        "\n  --fresh            move the run's old folder aside and train again",
        "  --json             print the result as JSON; every command takes it",
        "  --cfg job          print the composed recipe; Hydra's other flags work too",
        "  --trust-code       allow the code that a stored run names; it is remembered",
        "  --config-dir DIR   also look there for recipes and options",
        "  -sc install=bash   print the script for tab completion, or with install=zsh for zsh",
        "\nThe same command again continues an unfinished run, and returns a finished one.",
        "`python -m runner COMMAND --help` explains a command; `recipes --keys` every key.",
        "`recipe-runner` is short for `python -m runner`.",
    ]
)


def _run_command(name: str, arguments: list[str]) -> None:
    """Imports the module of a named command, and runs it."""
    module = importlib.import_module(f"runner.cli.{name}")
    from runner.runs.locks import claiming

    # Only training can be continued, so the message of an interrupt does not offer that here.
    with signals.raising("Interrupted."), claiming():
        try:
            module.command(arguments)
        except UsageError as error:
            raise UserError(f"{error} See `python -m runner {name} --help`.") from None


def _unknown_command(word: str) -> UserError:
    if word in ("train", "run", "fit", "sweep"):
        hint = " To train, leave that word out, as in recipe=NAME; -m or sweep=auto sweeps."
    else:
        hint = did_you_mean(word, COMMANDS) or f" To train a recipe, type recipe={word}."
    return UserError(f"{word}: no such command.{hint}")


def _dispatch(arguments: list[str]) -> int:
    """Runs the command that the first argument names, or else trains. Returns the exit status."""
    first = arguments[0] if arguments else "--help"
    if first in ("--shell-completion", "-sc"):
        from runner.cli import completion

        completion.command(arguments[1:])
        return 0
    if first in COMMANDS:
        _run_command(first, arguments[1:])
        return 0
    if first == "help" or {"--help", "-h"} & {first, *arguments}:
        print(USAGE)
        return 0
    if "=" not in first and not first.startswith(("-", "~")):
        raise _unknown_command(first)
    from runner.cli import train

    return train.command(arguments)


def _make_stdout_accept_any_text() -> None:
    """Makes stdout escape the characters that it cannot encode, as a model may write any."""
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper) and (out.errors == "strict" or out.encoding != "utf-8"):
        # An ASCII stream only means that no locale is set.
        encoding = "utf-8" if out.encoding == "ascii" else out.encoding
        out.reconfigure(encoding=encoding, errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default this process's own, and returns its exit status."""
    # Starting up makes many objects and little garbage, so collections are made rare.
    gc.set_threshold(100_000)
    _make_stdout_accept_any_text()
    ignore_stderr_errors()
    status = 0
    try:
        with signals.raising():
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except REPORTED_ERRORS as error:
        prefix = "Error: " if isinstance(error, Exception) else ""
        print(prefix + printable(str(error)), file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # The reader of stdout has left, as in `preview | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except OSError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
