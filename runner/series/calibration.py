"""Calibrates the 80% band of forecasts on held-out values, by split conformal prediction.

Both halves of each band are scaled around the median by one factor: the one with which the bands
would have held 80% of the held-out values.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from runner.data.rows.row import Window
from runner.runs import storage
from runner.runs.folder import BAND_CALIBRATION, Run
from runner.series.backtests import QUANTILES

_MOST_WINDOWS = 500
_LEVEL = QUANTILES[-1] - QUANTILES[0]
# A value is recognised by itself and the ones before it, so that it is found again in any file.
_VALUES_IN_KEY = 12
_Distance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _value_keys(window: Window, horizon: int) -> list[int]:
    """Returns a hash of each value that the window forecasts, as far as its series reaches."""
    ends = range(window.start + 1, min(window.start + horizon, len(window.values)) + 1)
    contexts = (window.values[max(0, end - _VALUES_IN_KEY) : end] for end in ends)
    digests = (hashlib.sha256(repr(values.tolist()).encode()).digest() for values in contexts)
    return [int.from_bytes(digest[:6]) for digest in digests]


def scale_band(forecasts: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    """Moves both ends of each band to `factor` times their distance from the median."""
    median = forecasts[..., 1:2]
    return median + factor * (forecasts - median)


class BandCalibration(BaseModel):
    """How far held-out values lay from their forecasts. Without any, bands stay as they are."""

    horizon: PositiveInt
    """The number of values in each of the forecasts."""
    distances: list[tuple[int, _Distance]] = []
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
        pairs = zip(keys[usable].tolist(), np.abs(distances[usable]).tolist(), strict=True)
        return cls(horizon=horizon, distances=list(pairs))

    def save(self, run: Run) -> None:
        storage.write_text(run.path / BAND_CALIBRATION, self.model_dump_json())

    @cached_property
    def _table(self) -> np.ndarray:
        return np.reshape(self.distances, (-1, 2))

    def has_all_values(self, window: Window) -> bool:
        """Returns whether all the values that the window forecasts are among the calibration's."""
        return bool(np.isin(_value_keys(window, self.horizon), self._table[:, 0]).all())

    def apply(
        self, forecast: np.ndarray, window: Window, further: Sequence[Self] = ()
    ) -> np.ndarray:
        """Returns one window's forecast with its band calibrated, also on the values in `further`.

        The values that the window forecasts are left out, so a band's coverage is never measured
        on a value that the band was calibrated on.
        """
        keys, distances = np.concatenate([each._table for each in (self, *further)]).T
        is_other = ~np.isin(keys, _value_keys(window, len(forecast)))
        return scale_band(forecast, self._factor(keys[is_other], distances[is_other]))

    def _factor(self, keys: np.ndarray, distances: np.ndarray) -> float:
        if not keys.size:
            return 1
        # Overlapping windows forecast a value several times, and it still counts once.
        _, value_numbers, repeats = np.unique(keys, return_inverse=True, return_counts=True)
        weights = 1 / repeats[value_numbers]
        factor = np.quantile(distances, _LEVEL, weights=weights, method="inverted_cdf")
        # The errors of one forecast rise and fall together, so a few horizons say little. The
        # model's own band therefore counts too, as half a horizon with a factor of 1.
        return float(factor) ** (len(repeats) / (len(repeats) + self.horizon / 2))
