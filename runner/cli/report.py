"""The `report` command, which writes an HTML page about runs or a sweep, and prints a table."""

from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_prose
from runner.cli.parsing import Parser
from runner.report.paper_table import TABLE_FORMATS
from runner.report.terminal_text import short_path
from runner.system.console import log, printable


def command(arguments: list[str]) -> None:
    parser = Parser("report").takes_output_dir().takes_trust()
    parser.usage = "%(prog)s RUN... [data.eval=FILE] [metrics=[NAME,...]] [options]"
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="runs or one sweep, by folder or prefix of the id")
    add("--out", type=Path, help="the page to write (one in reports/ beside the runs)")
    add("--metric", default="auto", help="the score to rank by (a sweep's own, or the loss)")
    add("--table", choices=TABLE_FORMATS, help="print each metric's mean and standard deviation")
    options = parser.read(arguments)
    runs, overrides = parser.runs_and_overrides(options.runs)
    report = api.report(
        runs,
        overrides,
        out=options.out,
        metric=options.metric,
        table=options.table,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json(report.as_json())
    elif report.table:
        # Only the table goes to stdout, so that it can be redirected into a file.
        print(report.table, end="", flush=True)
        log.info("\n".join([report.verdict, *report.notes, f"Report: {short_path(report.path)}"]))
    else:
        print_prose(report.verdict, *report.notes)
        print(printable(short_path(report.path)))
