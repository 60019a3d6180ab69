"""What the `rm` and `clean` commands share: showing what would be deleted, and asking first."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser
from runner.errors import UserError
from runner.report.terminal_text import short_path, size_text
from runner.system.console import count, printable


def read_deletion_options(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    """Adds `--yes` and `--dry-run` to the parser, and parses the arguments."""
    parser.add_argument("--yes", "-y", action="store_true", help="delete without asking")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be deleted")
    return parser.read(arguments)


def _table_rows(plan: api.Deletion) -> list[tuple[str, str, str]]:
    """Returns the size, kind and path of each thing to delete. All cache entries share one row."""
    sizes = Counter[tuple[Path, str]]()
    for item in plan.items:
        path = item.path.parents[1] if item.kind == "cache" else item.path
        sizes[path, item.kind] += item.bytes
    return [(size_text(size), kind, short_path(path)) for (path, kind), size in sizes.items()]


def _is_confirmed(question: str) -> bool:
    """Asks a yes-or-no question on stderr. Raises if stdin gives no answer, as in a script."""
    sys.stdout.flush()
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        answer = sys.stdin.readline()
    except OSError:
        answer = ""
    if not (sys.stdin.isatty() and answer):  # Otherwise the terminal has echoed a line break.
        print(file=sys.stderr)
    if not answer:
        raise UserError("Nothing was deleted, as no answer came. --yes deletes without asking.")
    return answer.strip().lower() in ("y", "yes")


def delete_if_confirmed(plan: api.Deletion, options: argparse.Namespace) -> api.Deletion:
    """Lists what `rm` or `clean` would delete, and deletes it if the user agrees.

    The outcome is printed and returned. With `--json`, it is printed even if asking or deleting
    fails.
    """
    rows = _table_rows(plan)
    if not options.json:
        print_rows(rows)
    outcome = plan
    try:
        if plan.items and not options.dry_run:
            question = f"Delete {count(len(rows), 'item')}, to free {size_text(plan.bytes)}?"
            if options.yes or _is_confirmed(question):
                outcome = plan.delete()
    finally:
        if options.json:
            print_json(outcome.as_json())
    if not options.json:
        size = size_text(outcome.bytes)
        print(f"Freed {size}." if outcome.deleted else f"Nothing was deleted; {size} can be freed.")
    return outcome
