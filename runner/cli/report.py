"""The `report` command, which writes an HTML page about one run or several."""

from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_prose
from runner.cli.parsing import Parser
from runner.report.terminal_text import short_path
from runner.system.console import printable


def command(arguments: list[str]) -> None:
    parser = Parser("report").takes_runs("runs", "+")
    add = parser.add_argument
    add("--out", type=Path, help="the file to write (one in reports/ beside the runs)")
    add("--metric", default="auto", help="the score that ranks several runs (the loss)")
    options = parser.read(arguments)
    report = api.report(
        options.runs, out=options.out, metric=options.metric, output_dir=options.output_dir
    )
    if options.json:
        print_json(report.as_json())
    else:
        print_prose(report.verdict, *report.notes)
        print(printable(short_path(report.path)))
