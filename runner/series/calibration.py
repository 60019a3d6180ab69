"""Calibrates the 80% band of forecasts on held-out values, by split conformal prediction.

Both halves of each band are scaled around the median by one factor: the one with which the bands
would have held 80% of the held-out values.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from runner.data.rows.row import Window
from runner.series.backtests import QUANTILES

MOST_WINDOWS = 500
_LEVEL = QUANTILES[-1] - QUANTILES[0]
# A value is recognised by itself and the ones before it, so that it is found again in any file.
_VALUES_IN_KEY = 12


def _value_keys(window: Window, horizon: int) -> list[int]:
    """Returns a hash of each value that the window forecasts."""
    ends = range(window.start + 1, window.start + horizon + 1)
    contexts = (window.values[max(0, end - _VALUES_IN_KEY) : end] for end in ends)
    digests = (hashlib.sha256(repr(values.tolist()).encode()).digest() for values in contexts)
    return [int.from_bytes(digest[:6]) for digest in digests]


@dataclass(frozen=True)
class BandCalibration:
    """How far held-out values lay from their forecasts. Without any, bands stay as they are."""

    distances: list[float] = field(default_factory=list)
    """Each value's distance from the median, as a multiple of the band's reach on that side."""
    keys: list[int] = field(default_factory=list)
    """A hash of the value that each distance belongs to."""

    @classmethod
    def of(cls, windows: Sequence[Window], forecasts: np.ndarray) -> Self:
        """Measures uncalibrated `forecasts`, of shape (windows, steps, quantiles)."""
        windows = windows[:MOST_WINDOWS]
        low, median, high = np.moveaxis(forecasts[:MOST_WINDOWS], -1, 0)
        horizon = median.shape[1]
        truth = np.array([window.values[window.start :][:horizon] for window in windows])
        keys = np.array([_value_keys(window, horizon) for window in windows])
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = (truth - median) / (np.where(truth > median, high, low) - median)
        # This leaves out missing values, and bands without width, which no factor would change.
        usable = np.isfinite(distances)
        return cls(np.abs(distances[usable]).round(6).tolist(), keys[usable].tolist())

    def apply(self, forecasts: np.ndarray) -> np.ndarray:
        """Returns forecasts of unknown values with calibrated bands."""
        return _scaled(forecasts, _factor(np.array(self.distances)))

    def apply_for_scoring(self, windows: Sequence[Window], forecasts: np.ndarray) -> np.ndarray:
        """Returns the windows' forecasts, each calibrated without the values that it forecasts.

        A band's coverage is thus never measured on a value that the band was calibrated on.
        """
        distances, keys = np.array(self.distances), np.array(self.keys)
        horizon = forecasts.shape[1]
        others = (~np.isin(keys, _value_keys(window, horizon)) for window in windows)
        factors = [_factor(distances[is_other]) for is_other in others]
        return _scaled(forecasts, np.reshape(factors, (-1, 1, 1)))


def _factor(distances: np.ndarray) -> float:
    return float(np.quantile(distances, _LEVEL)) if distances.size else 1


def _scaled(forecasts: np.ndarray, factor: Any) -> np.ndarray:
    median = forecasts[..., 1:2]
    return median + factor * (forecasts - median)
