"""`forecast`."""

import argparse
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from runner.cli.output import print_json, print_rows, short_path
from runner.cli.parsing import Parser, number
from runner.config.scores import FORECAST_ERROR
from runner.config.sources import Source
from runner.data.files.writer import check_destination, write_rows
from runner.data.rows.row import Window
from runner.errors import UserError, as_sentence
from runner.export.rebuild import make_loadable
from runner.runs.destinations import require_free
from runner.runs.folder import Run
from runner.runs.trust import open_with_trust
from runner.scoring.eval_request import read_all_series
from runner.scoring.intervals import scores_of
from runner.series import backtests
from runner.series.codec import SeriesCodec
from runner.series.timeline import NumberSeries
from runner.system.console import count, log

Json = dict[str, Any]
_LEAST_COVERAGE = 0.7


def _read_forecast(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("forecast").takes_runs("run").takes_trust()
    add = parser.add_argument
    add("file", metavar="FILE", help="the series, in any form that training takes")
    add("--column", help="the column that holds the values")
    add("--names", metavar="COLUMN", help="the column that tells many series apart")
    add("--horizon", type=number(int, 1, 10_000), help="values to forecast (as trained)")
    add("--samples", type=number(int, 1, 10_000), default=32, help="paths to sample (32)")
    add("--seed", type=number(int, 0, 2**32), default=0, help="seeds the sampling (0)")
    add("--backtest", type=number(int, 1), metavar="N", help="also score the last N horizons")
    add("--every", type=number(int, 1), metavar="N", help="values between their starts (a horizon)")
    add("--out", type=Path, metavar="FILE", help="write it as CSV, JSONL or Parquet")
    add("--plot", type=Path, metavar="FILE", help="draw it in a .png, .svg or .pdf file")
    options = parser.read(arguments)
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    if options.every and not options.backtest:
        parser.error("--every needs --backtest")
    return options


def _title(series: NumberSeries) -> str:
    return series.name or short_path(series.source)


def _backtest_windows(
    series: NumberSeries, options: argparse.Namespace, history: int
) -> list[Window]:
    values, every = np.array(series.values), options.every or options.horizon
    starts = range(len(values) - options.horizon, history - 1, -every)
    if len(starts) < options.backtest:
        raise UserError(
            f"--backtest: {_title(series)} is too short for {options.backtest} horizons; "
            f"it has room for {len(starts):,}."
        )
    windows = [Window(values, start) for start in starts[: options.backtest][::-1]]
    windows = [each for each in windows if np.isfinite(each.past[-history:]).any()]
    if not any(np.isfinite(values[each.start :][: options.horizon]).any() for each in windows):
        raise UserError(f"--backtest: {_title(series)} has only gaps there.")
    return windows


def _count_trained(run: Run, tested: list[list[Window]]) -> list[int | None]:
    if (trained := backtests.trained_windows(run)) is None:
        log.warning("The run's training data has changed, so these values may have been in it.")
        return [None] * len(tested)
    codec = SeriesCodec(run.recipe.data.series)
    found = [backtests.count_trained(w[0].values, w[0].start, codec, trained) for w in tested]
    if total := sum(found):
        log.warning(
            f"The run was trained on {count(total, 'value')} of the backtest, so the error will "
            "look too low. Lower --backtest to stay in the held-out end."
        )
    return list(found)


def _backtest(series: NumberSeries, windows: list[Window], forecasts: np.ndarray) -> Json:
    scores = scores_of(backtests.forecast_rows(windows, forecasts), [])
    season, error = backtests.season_of(windows[0].values), scores.pop(FORECAST_ERROR)
    seasonal = f", and that of {season} steps before {scores['seasonal_error']:.4g}" * (season > 1)
    log.info(
        f"{f'{series.name}: ' * bool(series.name)}Mean absolute error {error:.4g}; repeating the "
        f"last value gives {scores['last_value_error']:.4g}{seasonal}. "
        f"The 80% band held {scores['band_coverage']:.0%} of the values."
    )
    return {"mean_absolute_error": error, **scores, "season": season}


def _warn_of_weak_scores(scores: dict[str, float]) -> None:
    if (held := scores.get("band_coverage", 1)) < _LEAST_COVERAGE:
        log.warning(f"The 80% band is too narrow: it held {held:.0%} of the run's held-out values.")
    rules = {"last_value_error": "the last value", "seasonal_error": "the last season"}
    best = min(rules, key=lambda name: scores.get(name, math.inf))
    if (error := scores.get(FORECAST_ERROR, 0)) > scores.get(best, math.inf):
        log.warning(
            f"On its held-out values, the run's error was {error:.4g}; repeating {rules[best]} "
            f"did better, with {scores[best]:.4g}."
        )


def _result(series: NumberSeries, forecast: np.ndarray) -> Json:
    end, (low, median, high) = len(series.values), forecast.T.tolist()
    dates = series.date_at and [series.date_at(end + step) for step in range(len(median))]
    found = {"source": series.source, "series": series.name or None, "dates": dates}
    return found | {"forecast": median, "low": low, "high": high}


def _table(results: list[Json]) -> list[Json]:
    """A row for each series and step. Columns that would be empty are left out."""
    rows = [
        {
            "series": each["series"] or (short_path(each["source"]) if results[1:] else None),
            "date": each["dates"] and each["dates"][step],
            "step": step + 1,
            **{name: each[name][step] for name in ("forecast", "low", "high")},
        }
        for each in results
        for step in range(len(each["forecast"]))
    ]
    filled = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return [{name: row[name] for name in filled} for row in rows]


def _print(results: list[Json], as_table: bool) -> None:
    """A script that reads stdout gets the bare medians, and the table then goes to stderr."""
    if not (on_screen := sys.stdout.isatty()):
        for each in results:
            print(*(f"{x:.6g}" for x in each["forecast"]), sep=" " if results[1:] else "\n")
    if as_table:
        rows = _table(results)
        cells = [[f"{x:.6g}" if type(x) is float else x for x in row.values()] for row in rows]
        with redirect_stdout(sys.stdout if on_screen else sys.stderr):
            print_rows([rows[0], *cells])


def forecast_command(arguments: list[str]) -> None:
    options = _read_forecast(arguments)
    run = open_with_trust(options.run, options.output_dir, options.trust_code)
    if not (data := run.recipe.data).has_series:
        raise UserError(f"{run.path} was not trained on a series.")
    settings, source = data.series, Source(path=options.file)
    options.horizon = options.horizon or settings.horizon
    series = read_all_series(options.file, options.column, options.names, data)
    inputs = [] if source.on_hub else source.files()
    if options.out:
        check_destination(options.out, [run], inputs)
    if options.plot:
        require_free("--plot", options.plot, [run], inputs)
    for each in series:
        with as_sentence(_title(each)):
            SeriesCodec.scale(each.values[-settings.history :])
    tested = [_backtest_windows(s, options, settings.history) for s in series if options.backtest]
    trained = _count_trained(run, tested) if tested else []
    _warn_of_weak_scores(run.summary.scores)

    import runner.system.preload  # noqa: F401
    from runner.model import runtime
    from runner.model.loader import load_trained
    from runner.series.forecaster import Forecaster

    make_loadable(run)
    loaded = load_trained(run)
    pasts = [*(each.values for each in series), *(w.past for windows in tested for w in windows)]
    with runtime.configured(loaded.hardware):
        forecaster = Forecaster(loaded, settings, options.samples, options.seed)
        found = forecaster.forecast(pasts, options.horizon, run.id * (len(pasts) > 1))
    future, *earlier = np.split(found, np.cumsum([len(series), *map(len, tested)]))
    results = list(map(_result, series, future))
    for index, windows in enumerate(tested):
        results[index] |= _backtest(series[index], windows, earlier[index])
        results[index]["values_trained_on"] = trained[index]
    print_json(results) if options.json else _print(results, as_table=not options.out)
    if options.out:
        write_rows(options.out, rows := _table(results), {}, [])
        log.info(f"Wrote {count(len(rows), 'row')} to {short_path(options.out)}.")
    if options.plot:
        from runner.series.forecast_plot import plot

        plot(options.plot, series, future, settings.history)
