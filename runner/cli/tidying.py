"""`rm` and `clean`."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from runner.cli.output import print_json, print_rows, short_path, size_text
from runner.cli.parsing import Parser
from runner.errors import UserError
from runner.export.card import is_edited
from runner.runs import cleanup, locks
from runner.runs.cleanup import Item
from runner.runs.folder import Run, find_run, run_folders
from runner.system.console import count, log, printable

Planner = Callable[[list[Run], Path], list[Item]]


def _read(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument("--yes", "-y", action="store_true", help="delete without asking")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be deleted")
    return parser.read(arguments)


def _rows(items: list[Item]) -> list[tuple[str, str, str]]:
    """The cache's many entries are one row."""
    sizes = Counter[tuple[Path, str]]()
    for item in items:
        sizes[item.path.parents[1] if item.kind == "cache" else item.path, item.kind] += item.bytes
    return [(size_text(size), kind, short_path(path)) for (path, kind), size in sizes.items()]


def _is_confirmed(question: str) -> bool:
    sys.stdout.flush()
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except OSError:
        answer = ""
    print("" if sys.stdin.isatty() and answer else "\n", end="", file=sys.stderr)
    if not answer:
        raise UserError("Nothing was deleted, as no answer came. --yes deletes without asking.")
    return answer.strip().lower() in ("y", "yes")


def _delete(options: argparse.Namespace, planner: Planner) -> list[Item]:
    """Returns what was deleted."""
    output_dir = Path(options.output_dir).expanduser()
    plan = partial(planner, [find_run(each, output_dir) for each in options.runs], output_dir)
    items, deletes = plan(), False
    size = size_text(sum(item.bytes for item in items))
    if not options.json:
        print_rows(_rows(items))
    try:
        if items and not options.dry_run:
            question = f"Delete {count(len(_rows(items)), 'item')}, to free {size}?"
            if options.yes or _is_confirmed(question):
                with locks.deleting(output_dir):  # A command may have started meanwhile.
                    agreed = {item.path for item in items}
                    items = [item for item in plan() if item.path in agreed]
                    cleanup.delete(items, output_dir)
                deletes = True
    finally:
        if options.json:
            listed = [{"path": str(e.path), "kind": e.kind, "bytes": e.bytes} for e in items]
            print_json({"items": listed, "bytes": sum(e.bytes for e in items), "deleted": deletes})
    if not options.json:
        size = size_text(sum(item.bytes for item in items))
        print(f"Freed {size}." if deletes else f"Nothing was deleted; {size} can be freed.")
    return items if deletes else []


def rm_command(arguments: list[str]) -> None:
    _delete(_read(Parser("rm").takes_runs("runs", "+"), arguments), cleanup.plan_removal)


def clean_command(arguments: list[str]) -> None:
    options = _read(Parser("clean").takes_runs("runs", "*"), arguments)
    output_dir = Path(options.output_dir).expanduser()
    for run, user in cleanup.users_of(run_folders(output_dir, set_aside=True), output_dir).items():
        log.info(f"{short_path(run.path)} is kept, as it is in use by {user}.")
    if cache_user := locks.any_user(output_dir):
        log.info(f"The cache is kept, as it is in use by {cache_user}.")
    planner = partial(cleanup.plan_cleaning, has_edited_card=is_edited)
    if any(item.kind == "merged model" for item in _delete(options, planner)):
        log.info(
            "The runs work from their adapters. `python -m runner merge RUN` makes model/ again."
        )
    if not options.json:
        log.info(
            "Kept: each run's last checkpoint, and a model/ that others are built on or that "
            "cannot be made again. `rm` deletes whole runs, such as a sweep's paused trials."
        )
