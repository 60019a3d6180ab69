"""Tab completion for bash and zsh, under Hydra's flag `--shell-completion`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from runner.cli.parsing import COMMANDS, RECIPE_COMMANDS, Parser
from runner.config.cards import CARDS
from runner.errors import UserError

_SHELLS = ("bash", "zsh")
_PROGRAM = re.compile(r"\s*(\w+=\S*\s+)*\S+(\s+(-\S+\s+)*?-m\s*runner\b)?")
_SHARED_FLAGS = ("--json", "--help")
_RECIPE_FLAGS = ("--config-dir", "--config-name", "--config-path", "--trust-code")
_TRAINING_FLAGS = ("--cfg", "--fresh", "--info", "--multirun", "--package", "--version")


def _paths(start: str) -> Iterator[str]:
    """Yields the files and folders whose path begins with `start`. A folder ends with a slash."""
    folder = start[: start.rfind("/") + 1]
    with suppress(OSError):
        for path in Path(folder).expanduser().iterdir():
            if start != folder or not path.name.startswith("."):
                yield folder + path.name + ("/" if path.is_dir() else "")


def _fixed_values(annotation: Any) -> Iterator[str]:
    """Yields the words and the booleans that a key's type in the schema allows."""
    if annotation is bool:
        yield from ("true", "false")
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal:
            yield str(argument)
        else:
            yield from _fixed_values(argument)


def _overrides(word: str, before: list[str]) -> Iterator[str]:
    """Yields the config groups, options, keys and values that may stand in place of the word.

    `before` holds the earlier arguments, which may name further folders of config files.
    """
    from runner.config.keys import known_fields, sections_in
    from runner.config.library import Library
    from runner.config.overrides import parse_overrides
    from runner.config.section import Section

    library = Library()
    with suppress(UserError):  # The line is not finished, so it may well be wrong.
        parser = Parser().takes_recipe().takes_primary_config()
        options = parser.read_known(before)
        for_hydra = [line for line in options.overrides if line.startswith("hydra.")]
        library = Library.for_command(options.config_dir, parse_overrides(for_hydra))
    sign = word[: len(word) - len(word.lstrip("+~"))]
    key, equals, value = word.removeprefix(sign).partition("=")
    if not equals:
        yield from (f"{sign}{group}=" for group in ["recipe", "hydra/launcher", *library.groups()])
        for name, field in known_fields():
            if name.count(".") == key.count("."):
                # A source or a tokenizer has keys too, but is usually given as a bare path.
                is_top_section = "." not in name and any(sections_in(field.annotation))
                is_section = is_top_section or isinstance(field.default, Section)
                yield sign + name + ("." if is_section else "=")
        return
    # In a sweep's list or in a list value, only the last item is completed.
    items = re.split(r"[,\[]", value)[-1]
    values = list(library.options(key))
    if key == "hydra/launcher":
        from runner.config.hydra_source import running_hydra

        with running_hydra(library) as hydra:
            values = hydra.config_loader.get_group_options(key)
    for name, field in known_fields():
        if name == key:
            values += _fixed_values(field.annotation)
    if not values or "/" in items or items.startswith("."):
        values += _paths(items)
    yield from (word.removesuffix(items) + each for each in values)


def completions(line: str) -> list[str]:
    """Returns the words that could replace the last word of an unfinished command line."""
    program = _PROGRAM.match(line)
    *before, word = re.split(r"\s+", line[program.end() if program else 0 :].lstrip())
    name = before[0] if before and before[0] in COMMANDS else None
    takes_recipe = name is None or name in RECIPE_COMMANDS
    candidates: list[str] = []
    if name == "check" and word.startswith("--on="):
        candidates += (f"--on={card}" for card in CARDS)
    elif name == "check" and before[-1] == "--on":
        candidates += CARDS
    elif word.startswith("-"):
        candidates += ("--on", "--multirun") if name == "check" else ()
        candidates += _SHARED_FLAGS
        candidates += _RECIPE_FLAGS if takes_recipe else ()
        candidates += _TRAINING_FLAGS if name is None else ()
    elif before and before[-1] in ("--cfg", "-c"):
        candidates += ("job", "hydra", "all")
    elif before and re.fullmatch("--config-(dir|path)|-c[dp]|--(out|file|output-dir)", before[-1]):
        candidates += _paths(word)
    elif takes_recipe:
        candidates += _overrides(word, before[1:] if name else before)
        candidates += () if before else COMMANDS
    elif "=" in word or word.startswith(("data.", "hardware.")):
        candidates += _overrides(word, [])
    else:
        candidates += _paths(word)
    return sorted({candidate for candidate in candidates if candidate.startswith(word)})


def command(arguments: list[str]) -> None:
    """Prints a shell's script for `install=SHELL`, or answers that script's `query=SHELL`."""
    action, _, shell = "".join(arguments).partition("=")
    if action not in ("install", "query") or shell not in _SHELLS:
        raise UserError("--shell-completion takes install=bash or install=zsh.")
    if action == "install":
        print(Path(__file__).with_suffix(f".{shell}").read_text(encoding="utf-8"), end="")
        return
    line = os.environ.get("COMP_LINE", "")
    for candidate in completions(line[: int(os.environ.get("COMP_POINT", len(line)))]):
        print(candidate)
