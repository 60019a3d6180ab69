"""The `runs` command, which lists and sorts the runs in an output folder."""

import sys

from runner import api
from runner.api.run_list import SORT_FIELDS
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser
from runner.config.scores import ScoreName
from runner.report.terminal_text import short_path, size_text
from runner.scoring.metrics import LOSS_METRICS
from runner.system.console import log

_FIRST_COLUMNS = ("id", "name", "status", "steps", *LOSS_METRICS, "elapsed_seconds")


def _columns(entries: list[api.ListedRun], sort: str | None) -> list[str]:
    """Returns the columns of the `runs` table: fixed fields, scores, and the `--sort` field.

    Scores on additional evaluation sets get no column, unless the table is sorted by one.
    """
    scores = (name for entry in entries for name in entry.summary.scores)
    main_scores = [name for name in scores if not ScoreName.parse(name).held_out_set]
    columns = [*_FIRST_COLUMNS, *main_scores]
    if sort:
        columns.append(sort)
    # The column `disk` shows `disk_bytes` in a readable unit.
    return [*(name for name in dict.fromkeys(columns) if name != "disk_bytes"), "disk", "path"]


def _print_table(entries: list[api.ListedRun], sort: str | None) -> None:
    columns = _columns(entries, sort)
    rows: list[list[object]] = [[*columns]]
    for entry in entries:
        fields = entry.as_json() | {
            "elapsed_seconds": round(entry.summary.elapsed_seconds),
            "disk": size_text(entry.disk_bytes),
            "path": short_path(entry.run.path),
        }
        rows.append([fields.get(column) for column in columns])
    print_rows(rows)


def command(arguments: list[str]) -> None:
    parser = Parser("runs").takes_output_dir()
    parser.add_argument("name", nargs="?", metavar="NAME", help="only the runs with this name")
    parser.add_argument(
        "--sort",
        metavar="FIELD",
        help=f"any score, best first; or lowest first: {', '.join(SORT_FIELDS)}",
    )
    options = parser.read(arguments)
    entries = api.runs(options.name, sort=options.sort, output_dir=options.output_dir)
    if options.json:
        print_json([entry.as_json() for entry in entries])
    elif entries:
        _print_table(entries, options.sort)
        sys.stdout.flush()
        total = size_text(api.disk_usage(options.output_dir))
        log.info(f"{options.output_dir} holds {total} in all; see `clean` and `rm`.")
    else:
        log.info(f"There are no runs in {options.output_dir}.")
