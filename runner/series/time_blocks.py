"""Groups the overlapping windows of numeric series into blocks that are nearly independent."""

import math
from collections.abc import Sequence

import numpy as np

from runner.data.rows.row import Window

_SERIES_AS_GROUPS = 10


def window_groups(windows: Sequence[Window], width: int) -> np.ndarray:
    """Returns a group for each window, of which `width` consecutive values are scored.

    With ten series or more, each series is a group. Fewer series are cut into blocks of time,
    counted back from their ends, and each block holds that time's windows of all the series.
    """
    numbers: dict[int, int] = {}  # The windows of one series share its array.
    series = [numbers.setdefault(id(window.values), len(numbers)) for window in windows]
    if len(numbers) >= _SERIES_AS_GROUPS:
        return np.array(series)
    ages = np.array([len(window.values) - window.start for window in windows])
    ages -= ages.min()
    span = int(ages.max()) + 1
    return ages * _block_count(span, width) // span


def _block_count(span: int, width: int) -> int:
    """Returns how many blocks to make of windows that start within `span` time steps.

    Neighbouring blocks are correlated at their edges. That matters more as the blocks become many,
    so their length grows with their number. The first bound allows for the overlap of the windows,
    and the second for errors that stay high or low for longer than one window.
    """
    return max(1, int(min(math.sqrt(2 * span / width), span**0.25)))
