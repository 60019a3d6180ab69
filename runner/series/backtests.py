"""Scores forecasts against what followed, beside two rules that need no model."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from runner.config.scores import BESIDE_FORECAST, FORECAST_ERROR
from runner.data.rows.row import Row, Window
from runner.data.scan import Scan, row_digest, scan_data
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import TRAINED_WINDOWS, Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Rows
from runner.series.codec import SeriesCodec

QUANTILES = (0.1, 0.5, 0.9)
_LONGEST_SEASON, _VALUES_FOR_SEASON = 400, 10_000


def season_of(values: np.ndarray) -> int:
    """The shortest lag at which the series comes back about as near as at any, or else 1."""
    values = values[-_VALUES_FOR_SEASON:]
    lags = range(1, min(len(values) // 2, _LONGEST_SEASON + 1) + 1)
    gaps = np.array([0, *(_spread(values[lag:] - values[:-lag]) for lag in lags)])
    tops = np.fmax.accumulate(gaps)
    dips = [
        n for n in lags[1:-1] if gaps[n - 1] > gaps[n] <= gaps[n + 1] and gaps[n] < 0.8 * tops[n]
    ]
    best = min(gaps[dips], default=0)
    return next((lag for lag in dips if gaps[lag] <= best + (tops[lag] - best) / 8), 1)


def _spread(changes: np.ndarray) -> float:
    """About their mean, so that a trend shifts no lag."""
    known = changes[np.isfinite(changes)]
    return float(np.abs(known - known.mean()).mean()) if known.size else np.nan


def repeat(past: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """Each step gets the latest known value of its phase, or else the latest of all."""

    def latest(values: np.ndarray) -> float | None:
        return next((float(value) for value in values if not np.isnan(value)), None)

    backwards, last = past[::-1], latest(past[::-1])
    found = (latest(backwards[-(step + 1) % season :: season]) for step in range(horizon))
    return np.array([last if value is None else value for value in found], float)


def forecast_rows(windows: Sequence[Window], forecasts: np.ndarray) -> Rows:
    """For each window and score: a sum over the known values that followed, and their number."""
    rows: Rows = {name: [] for name in (FORECAST_ERROR, *BESIDE_FORECAST)}
    seasons, horizon = dict[int, int](), forecasts.shape[1]
    for window, (low, median, high) in zip(windows, forecasts.swapaxes(1, 2), strict=True):
        if (key := id(window.values)) not in seasons:
            seasons[key] = season_of(window.values)
        past, truth = window.past, window.values[window.start : window.start + horizon]
        guesses = (median, repeat(past, horizon, 1), repeat(past, horizon, seasons[key]))
        figures = [*(np.abs(truth - each) for each in guesses), (low <= truth) & (truth <= high)]
        for own, figure in zip(rows.values(), figures, strict=True):
            own.append([float(np.nansum(figure)), int(np.isfinite(truth).sum())])
    return rows


def _digests(scan: Scan) -> list[int]:
    return np.unique(scan.digests(held_out=False)[:, 0]).tolist()


def remember_trained_windows(run: Run, scan: Scan) -> None:
    """The training file may later grow or go, and a backtest still has to know them."""
    if "series" in scan.formats:
        storage.write_text(run.path / TRAINED_WINDOWS, json.dumps(_digests(scan)))


def trained_windows(run: Run) -> set[int] | None:
    """None for a run of the first release whose files have changed."""
    if (stored := run.read(TRAINED_WINDOWS)) is not None:
        return set(stored)
    with suppress(UserError):
        if not changed_files(run, run.recipe.data.train):
            return set(_digests(scan_data(run.recipe)))
    return None


def count_trained(values: np.ndarray, first: int, codec: SeriesCodec, trained: set[int]) -> int:
    """The known values from `first` on that lie in a training window, whatever file they are in."""
    settings, seen = codec.settings, np.zeros(len(values), bool)
    width = settings.history + settings.horizon
    for start in range(max(0, first - width + 1), len(values) - width + 1):
        with suppress(UserError):  # It has no scale, so it was not trained on.
            text = codec.text_of(values[start : start + width])
            seen[start : start + width] |= row_digest(Row("", "series", text)) in trained
    return int((seen & np.isfinite(values))[first:].sum())
