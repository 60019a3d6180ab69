"""The `diff` command, which prints how two runs differ in settings, data and scores."""

from typing import Any

from runner import api
from runner.cli.output import print_json, print_prose, print_rows
from runner.cli.parsing import Parser
from runner.sweeps.formatting import score_text, value_text


def _print_section(title: str, run_ids: list[str], differences: dict[str, list[Any]]) -> None:
    """Prints a table with one row for each difference and one column for each run."""
    rows = [[name, *map(value_text, values)] for name, values in differences.items()]
    print_rows([[title, *run_ids], *rows])
    print()


def _print_diff(diff: api.Diff) -> None:
    if diff.settings:
        _print_section("settings", diff.runs, diff.settings)
    else:
        print("The settings are the same.\n")
    if diff.data:
        _print_section("data", diff.runs, diff.data)
    else:
        print("The data is the same.\n")
    if diff.other:
        _print_section("other", diff.runs, diff.other)
    if diff.scores:
        rows = [
            [name, *map(score_text, score.values), score_text(score.p_value), score.verdict]
            for name, score in diff.scores.items()
        ]
        print_rows([["scores", *diff.runs, "p", "row by row"], *rows])
        if diff.settings and any(score.p_value is not None for score in diff.scores.values()):
            print_prose(
                "",
                "This compares two models. Another seed may reverse the result, so to compare "
                "their settings, sweep them with sweep.confirm=2.",
            )
    else:
        print("No scores.")


def command(arguments: list[str]) -> None:
    parser = Parser("diff").takes_runs("run")
    parser.add_argument("other", metavar="OTHER_RUN", help="the run to compare it with")
    options = parser.read(arguments)
    diff = api.diff(options.run, options.other, output_dir=options.output_dir)
    if options.json:
        print_json(diff.as_json())
    else:
        _print_diff(diff)
