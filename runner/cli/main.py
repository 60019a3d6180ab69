"""Finds the command, runs it, and turns errors into a message and an exit status."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from runner.cli.parsing import COMMANDS
from runner.errors import REPORTED, UserError, did_you_mean
from runner.system import signals
from runner.system.console import outlive_reader, printable

USAGE = "\n".join(
    [
        "Recipe Runner: one YAML recipe in, a trained model out.\n",
        "  python -m runner recipe=snip_lora [key=value ...] [--fresh]       train",
        "  python -m runner recipe=snip_lora sweep=auto                      find rate and rank",
        "  python -m runner -m recipe=snip_lora adapter.rank=2,4,8 [sweep=halving]   sweep",
        "  python -m runner COMMAND ...\n",
        *(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\n  --fresh            move the run's old folder aside and train again",
        "  --json             print the result as JSON; every command takes it",
        "  --cfg job          print the composed recipe; Hydra's other flags work too",
        "  --trust-code       allow the code that a stored run names; it is remembered",
        "  --config-dir DIR   also look there for recipes and options",
        "\nThe same command again continues an unfinished run, and returns a finished one.",
        "`python -m runner COMMAND --help` explains a command; `recipes --keys` every key.",
        "`recipe-runner` is short for `python -m runner`.",
    ]
)


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "--help"
    if first in COMMANDS:
        module = importlib.import_module(f"runner.cli.{COMMANDS[first][0]}")
        from runner.runs.locks import claiming

        # Only training has anything to continue.
        with signals.raising("Interrupted."), claiming():
            return getattr(module, f"{first}_command")(arguments[1:]) or 0
    if first == "help" or {"--help", "-h"} & {first, *arguments}:
        print(USAGE)
        return 0
    if "=" not in first and first[0] not in "-~":
        hint = did_you_mean(first, COMMANDS) or f" To train a recipe, type recipe={first}."
        if first in ("train", "run", "fit", "sweep"):
            hint = " To train, leave that word out, as in recipe=NAME; -m or sweep=auto sweeps."
        raise UserError(f"{first}: no such command.{hint}")
    from runner.cli.training import train_command

    return train_command(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    # Starting up makes many objects and little garbage.
    gc.set_threshold(100_000)
    out = sys.stdout
    if isinstance(out, io.TextIOWrapper) and (out.errors == "strict" or out.encoding != "utf-8"):
        # A model may write any character, and ASCII only means that no locale is set.
        encoding = "utf-8" if out.encoding == "ascii" else out.encoding
        out.reconfigure(encoding=encoding, errors="backslashreplace")
    outlive_reader()
    status = 0
    try:
        with signals.raising():
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except REPORTED as error:
        prefix = "Error: " if isinstance(error, Exception) else ""
        print(prefix + printable(str(error)), file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # As in `preview | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except OSError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
