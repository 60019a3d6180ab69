"""`forecast`: continuing numeric series with a run, and backtesting it on their last values."""

import math
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.api.calls import Rows, RunReference, api_function, open_for_loading
from runner.api.option_limits import UsageError, checked, checked_or_none
from runner.config.schema import Data
from runner.config.scores import FORECAST_ERROR
from runner.config.sources import Column, Source
from runner.data.files.in_memory import save_rows
from runner.data.files.records import BadRow
from runner.data.files.writer import check_destination, write_rows
from runner.data.rows.row import Window
from runner.data.survey import first_notes
from runner.errors import UserError, prefix_errors
from runner.export.rebuild import make_loadable
from runner.report.terminal_text import short_path
from runner.runs.destinations import require_safe_destination
from runner.runs.folder import Run
from runner.scoring.intervals import scores_of
from runner.series import backtests
from runner.series.codec import SeriesCodec
from runner.series.reader import read_series
from runner.series.timeline import NumberSeries
from runner.system.console import count, log


@dataclass(frozen=True)
class Backtest:
    """How well a run forecasts a series' last known values, compared with two naive baselines."""

    mean_absolute_error: float
    last_value_error: float
    """The mean absolute error of repeating the last known value."""
    seasonal_error: float
    """The mean absolute error of repeating the value from one season before."""
    band_coverage: float
    """The share of the true values that lay inside the forecast's 80% prediction interval."""
    season: int
    """The number of time steps in the series' seasonal cycle, or 1 if it has none."""
    values_trained_on: int | None
    """How many backtested values were in the run's training data, or None if unknown."""


@dataclass(frozen=True)
class Forecast:
    """The next values of one series. Each list has one entry for each step ahead."""

    source: str
    """The file and the line at which the series starts."""
    series: str | None
    """The name of the series, if it has one."""
    dates: list[str] | None
    """The date of each forecast value, if the series has dates."""
    forecast: list[float]
    """The median of the predicted distribution at each future time step."""
    low: list[float]
    """The lower end of the 80% prediction interval at each future time step."""
    high: list[float]
    """The upper end of the 80% prediction interval at each future time step."""
    backtest: Backtest | None = None
    """The scores on the series' last known values, if a backtest was asked for."""

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        backtest = fields.pop("backtest")
        return fields | (backtest or {})


def forecast_table(forecasts: list[Forecast]) -> list[dict[str, Any]]:
    """Returns a table row for each series and future time step, leaving out empty columns."""
    rows = []
    for result in forecasts:
        name = result.series
        if not name and len(forecasts) > 1:
            name = short_path(result.source)
        for step, median in enumerate(result.forecast):
            row = {
                "series": name,
                "date": result.dates[step] if result.dates else None,
                "step": step + 1,
                "forecast": median,
                "low": result.low[step],
                "high": result.high[step],
            }
            rows.append(row)
    filled = [column for column in rows[0] if any(row[column] is not None for row in rows)]
    return [{column: row[column] for column in filled} for row in rows]


def read_all_series(
    file: str, column: str | None, names: str | None, trained_on: Data
) -> list[NumberSeries]:
    """Reads every numeric series in a file, and raises `UserError` at a row that is invalid.

    `column` names the column of values, and `names` the column that tells the series apart. Each
    defaults to the column that the run was trained on, if the file has it.
    """
    given: dict[Column, str | None] = {"values": column, "series": names}
    source = Source(path=file, columns={role: name for role, name in given.items() if name})
    training_sources = map(trained_on.complete, trained_on.train)
    trained = next(candidate for candidate in training_sources if candidate.format == "series")
    all_series = []
    for series in read_series(source, trained_on.ignore, trained.columns):
        if isinstance(series, BadRow):
            raise UserError(f"{series.source}: {series.reason}")
        all_series.append(series)
    for note in first_notes([note for series in all_series for note in series.notes]):
        log.warning(note)
    return all_series


def _title(series: NumberSeries) -> str:
    return series.name or short_path(series.source)


def _check_destinations(run: Run, file: str, out: Path | None, plot: Path | None) -> None:
    """Refuses an `out` or a `plot` that would overwrite the input, or a file of a run."""
    source = Source(path=file)
    inputs = [] if source.on_hub else source.files()
    if out:
        check_destination(out, [run], inputs)
    if plot:
        require_safe_destination("--plot", plot, [run], inputs)


def _backtest_windows(
    series: NumberSeries, number: int, every: int, horizon: int, history: int
) -> list[Window]:
    """Returns the last `number` points in a series to backtest a forecast from, oldest first.

    The points are `every` values apart, and at least `horizon` values follow each. A point is left
    out if the `history` values before it are all missing.
    """
    values = np.array(series.values)
    starts = range(len(values) - horizon, history - 1, -every)
    if len(starts) < number:
        raise UserError(
            f"--backtest: {_title(series)} is too short for {number} horizons; "
            f"it has room for {len(starts):,}."
        )
    windows = [Window(values, start) for start in reversed(starts[:number])]
    windows = [window for window in windows if np.isfinite(window.past[-history:]).any()]
    if not any(np.isfinite(values[window.start :][:horizon]).any() for window in windows):
        raise UserError(f"--backtest: {_title(series)} has only gaps there.")
    return windows


def _count_trained_values(run: Run, windows_by_series: list[list[Window]]) -> list[int | None]:
    """Returns how many backtested values of each series the run was trained on, and warns of any.

    The counts are None if it is not known which parts of the series the run was trained on.
    """
    trained = backtests.trained_windows(run)
    if trained is None:
        log.warning("The run's training data has changed, so these values may have been in it.")
        return [None] * len(windows_by_series)
    codec = SeriesCodec(run.recipe.data.series)
    counts = [
        int(backtests.find_trained(windows[0].values, windows[0].start, codec, trained).sum())
        for windows in windows_by_series
    ]
    if total := sum(counts):
        log.warning(
            f"The run was trained on {count(total, 'value')} of the backtest, so the error will "
            "look too low. Lower --backtest to stay in the held-out end."
        )
    return list(counts)


def _warn_of_weak_scores(scores: dict[str, float]) -> None:
    """Warns if a naive baseline beat the run, by `scores` on the run's held-out values."""
    rules = {"last_value_error": "the last value", "seasonal_error": "the last season"}
    best = min(rules, key=lambda name: scores.get(name, math.inf))
    error = scores.get(FORECAST_ERROR, 0)
    if error > scores.get(best, math.inf):
        log.warning(
            f"On its held-out values, the run's error was {error:.4g}; repeating {rules[best]} "
            f"did better, with {scores[best]:.4g}."
        )


def _predict(
    run: Run, windows_by_series: list[list[Window]], horizon: int, samples: int, seed: int
) -> list[np.ndarray]:
    """Loads the run's model, and forecasts `horizon` values from each window of each series.

    Each value is given as the low end of its calibrated 80% band, its median and the high end.
    """
    import runner.system.preload  # noqa: F401
    from runner.model import runtime
    from runner.model.loader import load_trained
    from runner.scoring.forecast_bands import CalibratedForecaster

    make_loadable(run)
    loaded = load_trained(run)
    with runtime.configured(loaded.hardware):
        return CalibratedForecaster(run, loaded, samples, seed).forecast(windows_by_series, horizon)


def _forecast_of(series: NumberSeries, quantiles: np.ndarray) -> Forecast:
    low, median, high = quantiles.T.tolist()
    dates = None
    if series.date_at:
        dates = [series.date_at(len(series.values) + step) for step in range(len(median))]
    return Forecast(series.source, series.name or None, dates, median, low, high)


def _score_backtest(
    windows: list[Window], quantiles: np.ndarray, values_trained_on: int | None
) -> Backtest:
    scores = scores_of(backtests.score_forecast_windows(windows, quantiles), [])
    return Backtest(
        mean_absolute_error=scores[FORECAST_ERROR],
        last_value_error=scores["last_value_error"],
        seasonal_error=scores["seasonal_error"],
        band_coverage=scores["band_coverage"],
        season=backtests.season_of(windows[0].values),
        values_trained_on=values_trained_on,
    )


def _log_backtest(series: NumberSeries, backtest: Backtest) -> None:
    prefix = f"{series.name}: " if series.name else ""
    seasonal = ""
    if backtest.season > 1:
        seasonal = f", and that of {backtest.season} steps before {backtest.seasonal_error:.4g}"
    log.info(
        f"{prefix}Mean absolute error {backtest.mean_absolute_error:.4g}; repeating the "
        f"last value gives {backtest.last_value_error:.4g}{seasonal}. "
        f"The 80% band held {backtest.band_coverage:.0%} of the values."
    )


def _forecast_all(
    run: Run,
    all_series: list[NumberSeries],
    windows_by_series: list[list[Window]],
    horizon: int,
    samples: int,
    seed: int,
) -> tuple[list[Forecast], np.ndarray]:
    """Forecasts each series, and backtests it from its points in `windows_by_series`, if any.

    Returns the results, and the same future values as one array for plotting.
    """
    trained_counts = _count_trained_values(run, windows_by_series) if windows_by_series else []
    _warn_of_weak_scores(run.summary.scores)
    starts = [[Window(np.array(series.values), len(series.values))] for series in all_series]
    for index, windows in enumerate(windows_by_series):
        starts[index] += windows
    quantiles = _predict(run, starts, horizon, samples, seed)
    future = np.array([of_series[0] for of_series in quantiles])
    forecasts = list(map(_forecast_of, all_series, future))
    for index, windows in enumerate(windows_by_series):
        backtest = _score_backtest(windows, quantiles[index][1:], trained_counts[index])
        _log_backtest(all_series[index], backtest)
        forecasts[index] = replace(forecasts[index], backtest=backtest)
    return forecasts, future


@api_function
def forecast(
    run: RunReference,
    data: str | Rows,
    *,
    column: str | None = None,
    names: str | None = None,
    horizon: int | None = None,
    samples: int = 32,
    seed: int = 0,
    backtest: int | None = None,
    every: int | None = None,
    out: str | Path | None = None,
    plot: str | Path | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> list[Forecast]:
    """Continues each numeric series in `data`, a file or rows, by `horizon` values.

    `column` names the column of values, and `names` the column that tells several series apart.
    `samples` is the number of continuations to sample. `backtest=N` also scores N forecasts of each
    series' last known values, which start `every` values apart. `out` names a file for the table,
    and `plot` one for a chart.
    """
    horizon = checked_or_none("horizon", horizon)
    samples = checked("samples", samples)
    seed = checked("seed", seed)
    backtest = checked_or_none("backtest", backtest)
    every = checked_or_none("every", every)
    table_file = Path(out) if out else None
    plot_file = Path(plot) if plot else None
    if plot_file and plot_file.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot takes a .png, .svg or .pdf file.")
    if every and not backtest:
        raise UsageError("--every needs --backtest.")

    opened = open_for_loading(run, output_dir, trust_code)
    trained_on = opened.recipe.data
    if not trained_on.has_series:
        raise UserError(f"{opened.path} was not trained on a series.")
    history = trained_on.series.history
    horizon = horizon or trained_on.series.horizon
    with tempfile.TemporaryDirectory() as folder:
        file = save_rows("data", data, Path(folder))
        all_series = read_all_series(file, column, names, trained_on)
        _check_destinations(opened, file, table_file, plot_file)
    for series in all_series:
        with prefix_errors(_title(series)):
            SeriesCodec.scale(series.values[-history:])  # Refuses a history that has no scale.
    windows_by_series = []
    if backtest:
        windows_by_series = [
            _backtest_windows(series, backtest, every or horizon, horizon, history)
            for series in all_series
        ]

    forecasts, future = _forecast_all(opened, all_series, windows_by_series, horizon, samples, seed)
    if table_file:
        rows = forecast_table(forecasts)
        write_rows(table_file, rows, {}, [])
        log.info(f"Wrote {count(len(rows), 'row')} to {short_path(table_file)}.")
    if plot_file:
        from runner.series import forecast_plot

        forecast_plot.plot(plot_file, all_series, future, history)
    return forecasts
