"""The calibration of the forecast band, on forecasts whose right band is known."""

import numpy as np
import pytest
from scipy.stats import norm

from runner.data.rows.row import Window
from runner.series.calibration import BandCalibration

BAND = norm.ppf([0.1, 0.5, 0.9])


def windows_of(values, horizon=4):
    return [Window(values, start) for start in range(20, len(values) - horizon + 1)]


def forecasts_for(windows, band=BAND, horizon=4):
    return np.tile(band, (len(windows), horizon, 1))


@pytest.mark.parametrize("error", [0.3, 1, 3])
def test_a_band_of_any_width_is_scaled_to_the_true_one(error):
    values = np.random.default_rng(0).normal(size=520)
    values[::50] = np.nan
    windows = windows_of(values)
    forecasts = forecasts_for(windows, BAND * error)
    future = Window(values, len(values))
    calibrated = BandCalibration.of(windows, forecasts).apply(forecasts[0], future)
    assert calibrated[0] == pytest.approx(BAND, rel=0.1)


def test_a_value_is_never_scored_by_a_band_that_it_calibrated_even_in_another_file():
    values = np.random.default_rng(0).normal(size=32)
    wild = np.append(values[:-4], [50, -60, 70, -80])
    bands = []
    for series in (values, wild):
        windows = windows_of(series)
        calibration = BandCalibration.of(windows, forecasts_for(windows))
        shortened = Window(series[5:].copy(), windows[-1].start - 5)
        bands.append(calibration.apply(forecasts_for(windows)[0], shortened))
    assert np.array_equal(*bands)
    assert not np.array_equal(bands[0][0], BAND)


def test_bands_stay_as_they_are_where_nothing_can_calibrate_them():
    windows = windows_of(np.arange(24.0))
    forecasts = forecasts_for(windows)
    alone = BandCalibration.of(windows, forecasts)
    assert np.array_equal(alone.apply(forecasts[0], windows[0]), forecasts[0])
    without_width = BandCalibration.of(windows, forecasts * 0)
    assert np.array_equal(without_width.apply(forecasts[0], Window(np.ones(9), 9)), forecasts[0])
