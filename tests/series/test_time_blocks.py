"""Which windows of numeric series count as one observation."""

import numpy as np

from runner.data.rows.row import Window
from runner.series.time_blocks import window_groups


def last_windows(length, number):
    values = np.zeros(length)
    return [Window(values, start) for start in range(length - number, length)]


def test_a_few_series_share_their_blocks_of_time():
    groups = window_groups(last_windows(900, 300) + last_windows(200, 100), 24).tolist()
    assert groups[:300] == [3] * 75 + [2] * 75 + [1] * 75 + [0] * 75
    assert groups[300:] == groups[200:300]


def test_each_of_many_series_is_a_group():
    windows = [window for _ in range(10) for window in last_windows(100, 3)]
    assert window_groups(windows, 24).tolist() == np.repeat(range(10), 3).tolist()
