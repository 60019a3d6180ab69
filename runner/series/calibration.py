"""Calibrates the 80% band of forecasts on held-out values, by split conformal prediction.

Both halves of each band are scaled around the median by one factor: the one with which the bands
would have held 80% of the held-out values.
"""

import hashlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, FiniteFloat

from runner.data.rows.row import Window
from runner.runs import storage
from runner.runs.folder import BAND_CALIBRATION, Run
from runner.series.backtests import QUANTILES

_MOST_WINDOWS = 500
_LEVEL = QUANTILES[-1] - QUANTILES[0]
# A value is recognised by itself and the ones before it, so that it is found again in any file.
_VALUES_IN_KEY = 12


def _value_keys(window: Window, horizon: int) -> list[int]:
    """Returns a hash of each value that the window forecasts."""
    ends = range(window.start + 1, window.start + horizon + 1)
    contexts = (window.values[max(0, end - _VALUES_IN_KEY) : end] for end in ends)
    digests = (hashlib.sha256(repr(values.tolist()).encode()).digest() for values in contexts)
    return [int.from_bytes(digest[:6]) for digest in digests]


class BandCalibration(BaseModel):
    """How far held-out values lay from their forecasts. Without any, bands stay as they are."""

    distances: list[tuple[int, FiniteFloat]] = []
    """A hash of each value, and its distance from the median in multiples of the band's reach."""

    @classmethod
    def of(cls, windows: Sequence[Window], forecasts: np.ndarray) -> Self:
        """Measures uncalibrated `forecasts`, of shape (windows, steps, quantiles)."""
        windows = windows[:_MOST_WINDOWS]
        low, median, high = np.moveaxis(forecasts[:_MOST_WINDOWS], -1, 0)
        horizon = median.shape[1]
        truth = np.array([window.values[window.start :][:horizon] for window in windows])
        keys = np.array([_value_keys(window, horizon) for window in windows])
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = (truth - median) / (np.where(truth > median, high, low) - median)
        # This leaves out missing values, and bands without width, which no factor would change.
        usable = np.isfinite(distances)
        return cls(
            distances=list(
                zip(keys[usable].tolist(), np.abs(distances[usable]).tolist(), strict=True)
            )
        )

    def save(self, run: Run) -> None:
        storage.write_text(run.path / BAND_CALIBRATION, self.model_dump_json())

    def apply(self, forecasts: np.ndarray) -> np.ndarray:
        """Returns forecasts of unknown values with calibrated bands."""
        _, distances = np.reshape(self.distances, (-1, 2)).T
        return _scaled(forecasts, _factor(distances))

    def apply_for_scoring(self, windows: Sequence[Window], forecasts: np.ndarray) -> np.ndarray:
        """Returns the windows' forecasts, each calibrated without the values that it forecasts.

        A band's coverage is thus never measured on a value that the band was calibrated on.
        """
        keys, distances = np.reshape(self.distances, (-1, 2)).T
        horizon = forecasts.shape[1]
        others = (~np.isin(keys, _value_keys(window, horizon)) for window in windows)
        factors = [_factor(distances[is_other]) for is_other in others]
        return _scaled(forecasts, np.reshape(factors, (-1, 1, 1)))


def _factor(distances: np.ndarray) -> float:
    return float(np.quantile(distances, _LEVEL)) if distances.size else 1


def _scaled(forecasts: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    median = forecasts[..., 1:2]
    return median + factor * (forecasts - median)
