"""The `runs` command, which lists and sorts the runs in an output folder."""

import sys

from runner import api
from runner.api.run_list import SORT_FIELDS
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser
from runner.config.scores import ScoreName
from runner.report.terminal_text import short_path, size_text
from runner.scoring.metrics import LOSS_METRICS
from runner.sweeps.formatting import shortened, value_text
from runner.sweeps.trial_results import Trial, distinguishing_keys, kinds_first
from runner.system.console import log

_FIRST_COLUMNS = ("status", "steps", *LOSS_METRICS, "elapsed_seconds")
_MOST_SETTINGS = 6


def _columns(entries: list[api.ListedRun], sort: str | None) -> list[str]:
    """Returns the columns after the settings: fixed fields, scores, and the `--sort` field.

    Scores on additional evaluation sets get no column, unless the table is sorted by one.
    """
    scores = (name for entry in entries for name in entry.summary.scores)
    main_scores = [name for name in scores if not ScoreName.parse(name).held_out_set]
    columns = [*_FIRST_COLUMNS, *main_scores]
    if sort:
        columns.append(sort)
    # The id and the name come before the settings, and `disk` is `disk_bytes` in a readable unit.
    left_out = ("id", "name", "disk_bytes")
    return [*(name for name in dict.fromkeys(columns) if name not in left_out), "disk", "path"]


def _setting_keys(entries: list[api.ListedRun]) -> list[str]:
    """Returns the settings that differ, starting with those that tell runs of one name apart."""
    keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
    trials = [
        Trial(entry.summary, entry.settings | {"name": entry.summary.name}, []) for entry in entries
    ]
    telling = distinguishing_keys(trials, ["name", *kinds_first(keys)])
    return [key for key in dict.fromkeys([*telling, *keys]) if key != "name"]


def _setting_text(value: object) -> str | None:
    if value is None:
        return None
    return shortened(value_text(short_path(value) if isinstance(value, str) else value), 28)


def _print_table(entries: list[api.ListedRun], sort: str | None) -> None:
    keys = _setting_keys(entries)
    shown, hidden = keys[:_MOST_SETTINGS], keys[_MOST_SETTINGS:]
    columns = _columns(entries, sort)
    rows: list[list[object]] = [["id", "name", *shown, *columns]]
    for entry in entries:
        fields = entry.as_json() | {
            "elapsed_seconds": round(entry.summary.elapsed_seconds),
            "disk": size_text(entry.disk_bytes),
            "path": short_path(entry.run.path),
        }
        settings = (_setting_text(entry.settings.get(key)) for key in shown)
        rows.append([fields["id"], fields["name"], *settings, *map(fields.get, columns)])
    print_rows(rows)
    sys.stdout.flush()
    if hidden:
        names = ", ".join(hidden[:_MOST_SETTINGS])
        if len(hidden) > _MOST_SETTINGS:
            names += f" and {len(hidden) - _MOST_SETTINGS} more"
        log.info(f"The runs also differ in {names}; --json has the values.")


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
        total = size_text(api.disk_usage(options.output_dir))
        log.info(f"{options.output_dir} holds {total} in all; see `clean` and `rm`.")
    else:
        log.info(f"There are no runs in {options.output_dir}.")
