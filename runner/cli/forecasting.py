"""`forecast`."""

import argparse
from pathlib import Path
from typing import Any

from runner.cli.output import print_json
from runner.cli.parsing import Parser, number
from runner.console import log
from runner.errors import UserError
from runner.evaluation.inputs import read_all_series
from runner.runs.folder import open_run


def _read_forecast(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("forecast").takes_runs("run")
    parser.add_argument("file", metavar="FILE", help="the series, in any form that training takes")
    parser.add_argument("--column", help="the column that holds the values")
    parser.add_argument("--horizon", type=number(int, 1), help="values to forecast (as trained)")
    parser.add_argument(
        "--samples", type=number(int, 1), default=32, help="samples for the median (32)"
    )
    parser.add_argument(
        "--seed", type=number(int, 0, 2**32), default=0, help="seeds the sampling (0)"
    )
    parser.add_argument(
        "--backtest", type=number(int, 1), metavar="N", help="also score the last N horizons"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw it in a .png, .svg or .pdf file"
    )
    options = parser.read(arguments)
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    return options


def forecast_command(arguments: list[str]) -> None:
    options = _read_forecast(arguments)
    run = open_run(options.run, options.output_dir)
    data = run.recipe.data
    if not data.has_series:
        raise UserError(f"{run.path} was not trained on a series.")
    series = read_all_series(options.file, options.column, data)

    import runner.preload  # noqa: F401
    from runner.evaluation import forecasting
    from runner.model.loading import load_trained

    forecaster = forecasting.Forecaster(
        load_trained(run), data.series, options.samples, options.seed
    )
    horizon, results = options.horizon or data.series.horizon, []
    for each in series:
        result: dict[str, Any] = {
            "source": each.source,
            "forecast": forecaster.forecast(each.values, horizon),
        }
        if options.backtest:
            result |= forecaster.backtest(each.values, horizon, options.backtest)
            ours, naive = result["mean_absolute_error"], result["last_value_error"]
            log.info(f"Mean absolute error {ours:.4g}; repeating the last value gives {naive:.4g}.")
        results.append(result)
        if not options.json:
            print(
                *(f"{value:.6g}" for value in result["forecast"]), sep=" " if series[1:] else "\n"
            )
    if options.json:
        print_json(results)
    if options.plot:
        history = [each.values[-data.series.history :] for each in series]
        forecasting.plot(options.plot, history, [result["forecast"] for result in results])
