"""Scores forecasts against the true values, next to a naive and a seasonal naive baseline.

Also records the windows (slices of a series) that a run was trained on, so that a backtest can warn
if it scores values from training.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from runner.config.scores import FORECAST_COMPANIONS, FORECAST_ERROR
from runner.data.rows.row import Row, Window
from runner.data.scan import Scan, row_digest, scan_data
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import TRAINED_WINDOWS, Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Rows
from runner.series.codec import SeriesCodec

QUANTILES = (0.1, 0.5, 0.9)
"""The quantiles of a forecast: the lower end of its 80% band, its median, and the upper end."""
_LONGEST_SEASON = 400
_VALUES_FOR_SEASON = 10_000


def season_of(values: np.ndarray) -> int:
    """Returns the seasonal period of a time series in time steps, or 1 if it has none.

    The period is the shortest lag at which the series repeats itself almost as well as at any lag.
    """
    values = values[-_VALUES_FOR_SEASON:]
    lags = range(1, min(len(values) // 2, _LONGEST_SEASON + 1) + 1)
    # The distance at index N says how far the series is from itself when shifted by N steps.
    distances = np.array([0, *(_mean_deviation(values[lag:] - values[:-lag]) for lag in lags)])
    peaks = np.fmax.accumulate(distances)
    dips = []
    for lag in lags[1:-1]:
        is_local_minimum = distances[lag - 1] > distances[lag] <= distances[lag + 1]
        if is_local_minimum and distances[lag] < 0.8 * peaks[lag]:
            dips.append(lag)
    lowest = min(distances[dips], default=0)
    for lag in dips:
        if distances[lag] <= lowest + (peaks[lag] - lowest) / 8:
            return lag
    return 1


def _mean_deviation(changes: np.ndarray) -> float:
    """Returns the mean absolute deviation of the finite values from their mean.

    Subtracting the mean removes the constant change that a linear trend adds at every lag.
    """
    known = changes[np.isfinite(changes)]
    return float(np.abs(known - known.mean()).mean()) if known.size else np.nan


def seasonal_naive(past: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """Forecasts each time step as the latest known value a multiple of `season` steps before it.

    If all those values are missing, the latest known value of the series is used.
    """
    newest_first = past[::-1]
    latest = _first_known(newest_first)
    forecast = []
    for step in range(horizon):
        value = _first_known(newest_first[-(step + 1) % season :: season])
        forecast.append(latest if value is None else value)
    return np.array(forecast, float)


def _first_known(values: np.ndarray) -> float | None:
    return next((float(value) for value in values if not np.isnan(value)), None)


def score_forecast_windows(windows: Sequence[Window], forecasts: np.ndarray) -> Rows:
    """Scores forecasts of shape (windows, steps, quantiles) against the series' true values.

    A window is a point in a series from which a forecast starts. The scores are the absolute errors
    of the median and of two naive baselines, and the coverage of the 80% prediction interval. For
    each score, returns one [sum, count] per window, taken over its known true values.
    """
    rows: Rows = {name: [] for name in (FORECAST_ERROR, *FORECAST_COMPANIONS)}
    horizon = forecasts.shape[1]
    seasons: dict[int, int] = {}
    for window, (low, median, high) in zip(windows, forecasts.swapaxes(1, 2), strict=True):
        series_id = id(window.values)  # The windows of one series share its array.
        if series_id not in seasons:
            seasons[series_id] = season_of(window.values)
        truth = window.values[window.start : window.start + horizon]
        step_scores = [
            np.abs(truth - median),
            np.abs(truth - seasonal_naive(window.past, horizon, 1)),
            np.abs(truth - seasonal_naive(window.past, horizon, seasons[series_id])),
            (low <= truth) & (truth <= high),
        ]
        known = int(np.isfinite(truth).sum())
        for name, scores in zip(rows, step_scores, strict=True):
            rows[name].append([float(np.nansum(scores)), known])
    return rows


def _training_digests(scan: Scan) -> list[int]:
    return np.unique(scan.digests(held_out=False)[:, 0]).tolist()


def remember_trained_windows(run: Run, scan: Scan) -> None:
    """Saves hashes of the time-series slices that a run is trained on, in the run's folder.

    A backtest needs them to warn if it scores values from training, even after the training file
    has grown or has been deleted.
    """
    if "series" in scan.formats:
        storage.write_text(run.path / TRAINED_WINDOWS, json.dumps(_training_digests(scan)))


def trained_windows(run: Run) -> set[int] | None:
    """Returns hashes of the time-series slices that a run was trained on, or None if unknown.

    A run of the first release did not save them, so they are computed from its data files, provided
    that those have not changed.
    """
    stored = run.read(TRAINED_WINDOWS)
    if stored is not None:
        return set(stored)
    with suppress(UserError):
        if not changed_files(run, run.recipe.data.train):
            return set(_training_digests(scan_data(run.recipe)))
    return None


def find_trained(
    values: np.ndarray, first: int, codec: SeriesCodec, trained: set[int]
) -> np.ndarray:
    """Returns for each of `values[first:]` whether it is known and the run saw it in training.

    `trained` holds hashes of the text of the training windows (slices of a series), so a window is
    recognised in any file.
    """
    width = codec.settings.history + codec.settings.horizon
    was_trained = np.zeros(len(values), bool)
    for start in range(max(0, first - width + 1), len(values) - width + 1):
        try:
            text = codec.text_of(values[start : start + width])
        except UserError:  # A window that cannot be scaled was not trained on.
            continue
        if row_digest(Row("", "series", text)) in trained:
            was_trained[start : start + width] = True
    return (was_trained & np.isfinite(values))[first:]
