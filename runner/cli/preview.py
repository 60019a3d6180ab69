"""The `preview` command, which prints training examples as the model sees them."""

import sys

from runner import api
from runner.cli.output import print_json
from runner.cli.parsing import Parser, number_for
from runner.report.terminal_text import short_path
from runner.system.console import log, printable


def _row_count(text: str) -> float | None:
    """Reads the value of `--rows`, which is a number, or `all` for None."""
    return None if text == "all" else number_for("rows")(text)


def _print_example(row: api.PreviewRow, title_suffix: str = "") -> None:
    """Prints an example's source and its text, with the trained tokens in green or in [[ ]]."""
    title = printable(short_path(row.source)) + title_suffix
    print(f"--- {title}: {len(row.labels):,} tokens, {row.trained_tokens:,} trained")
    start, end = ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("[[", "]]")
    pieces = [
        f"{start}{printable(text)}{end}" if is_trained else printable(text)
        for text, is_trained in row.spans()
    ]
    print("".join(pieces), end="\n\n")


def command(arguments: list[str]) -> None:
    parser = Parser("preview").takes_recipe().takes_primary_config().takes_trust()
    parser.add_argument("--rows", type=_row_count, default=3, metavar="N|all", help="how many (3)")
    parser.add_argument("--held-out", action="store_true", help="show held-out rows instead")
    options = parser.read(arguments)
    rows = api.preview(
        None,
        options.overrides,
        rows=options.rows,
        held_out=options.held_out,
        trust_code=options.trust_code,
        config_dir=options.config_dir,
    )
    if options.json:
        print_json([row.as_json() for row in rows])
        return
    log.info(f"Trained tokens are {'green' if sys.stdout.isatty() else 'in [[ ]]'}.")
    for row in rows:
        if row.rejected:
            _print_example(row, ", chosen")
            _print_example(row.rejected, ", rejected")
        else:
            _print_example(row)
