"""The `forecast` command, which continues numeric series."""

import argparse
import sys
from pathlib import Path

from runner import api
from runner.api.forecasts import forecast_table
from runner.cli.output import print_json, print_rows
from runner.cli.parsing import Parser, number_for


def _read(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("forecast").takes_runs("run").takes_trust()
    add = parser.add_argument
    add("file", metavar="FILE", help="the series, in any form that training takes")
    add("--column", help="the column that holds the values")
    add("--names", metavar="COLUMN", help="the column that tells many series apart")
    add("--horizon", type=number_for("horizon"), help="values to forecast (as trained)")
    add("--samples", type=number_for("samples"), default=32, help="paths to sample (32)")
    add("--seed", type=number_for("seed"), default=0, help="seeds the sampling (0)")
    add(
        "--backtest",
        type=number_for("backtest"),
        metavar="N",
        help="also score the last N horizons",
    )
    add(
        "--every",
        type=number_for("every"),
        metavar="N",
        help="values between their starts (a horizon)",
    )
    add("--out", type=Path, metavar="FILE", help="write it as CSV, JSONL or Parquet")
    add("--plot", type=Path, metavar="FILE", help="draw it in a .png, .svg or .pdf file")
    return parser.read(arguments)


def _print_medians(forecasts: list[api.Forecast]) -> None:
    """Prints only the median forecasts: one value per line, or one series per line if several."""
    separator = " " if len(forecasts) > 1 else "\n"
    for result in forecasts:
        print(separator.join(f"{median:.6g}" for median in result.forecast))


def _table_rows(forecasts: list[api.Forecast]) -> list[list[object]]:
    """Returns the header and the rows of the forecast table, with six significant digits."""
    table = forecast_table(forecasts)
    rows: list[list[object]] = [list(table[0])]
    for row in table:
        rows.append([f"{cell:.6g}" if type(cell) is float else cell for cell in row.values()])
    return rows


def command(arguments: list[str]) -> None:
    options = _read(arguments)
    forecasts = api.forecast(
        options.run,
        options.file,
        column=options.column,
        names=options.names,
        horizon=options.horizon,
        samples=options.samples,
        seed=options.seed,
        backtest=options.backtest,
        every=options.every,
        out=options.out,
        plot=options.plot,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json([result.as_json() for result in forecasts])
        return
    # A script that reads stdout gets the bare medians, and the table then goes to stderr.
    on_terminal = sys.stdout.isatty()
    if not on_terminal:
        _print_medians(forecasts)
    if not options.out:
        print_rows(_table_rows(forecasts), sys.stdout if on_terminal else sys.stderr)
