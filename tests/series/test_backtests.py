"""The baselines that forecasts are compared with."""

from math import nan

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.series.backtests import season_of, seasonal_naive


@given(st.integers(2, 60), st.floats(-0.02, 0.02), st.integers(0, 99))
def test_the_season_is_found_despite_noise_gaps_and_a_trend(season, trend, seed):
    random, steps = np.random.default_rng(seed), np.arange(12 * season + 100)
    values = np.cos(2 * np.pi * steps / season) + trend * steps / season
    values += random.normal(0, 0.03, len(steps))
    values[random.choice(steps, 5)] = nan
    assert season_of(values) == season
    assert season_of(random.normal(size=500)) == season_of(steps * 1.0) == 1


def test_a_seasonal_naive_forecast_reaches_back_over_gaps():
    past = np.array([1, nan, 3, 4, nan, nan])
    assert seasonal_naive(past, 4, 3).tolist() == [4, 4, 3, 4]
    assert seasonal_naive(past, 2, 1).tolist() == [4, 4]
