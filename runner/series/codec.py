"""Turns numeric series into tokens and training rows, as ChatTime does (arXiv 2412.11376).

A row is a sliding window: a history, which sets the scale, followed by a horizon to forecast.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.config.sources import Series, Source
from runner.data.files.records import BadRow
from runner.data.rows.row import Row, Window
from runner.errors import UserError
from runner.series.reader import read_series
from runner.series.timeline import NumberSeries
from runner.system.console import count

_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True, slots=True)
class Scale:
    """The min-max scaling of a time series: `minimum` maps to -0.5, and `minimum + span` to 0.5."""

    minimum: float
    span: float


class SeriesCodec:
    """Converts between numbers and tokens, by scaling each number and giving it its bin's token."""

    def __init__(self, settings: Series) -> None:
        self.settings = settings
        self.tokens = settings.tokens()
        """The token of each bin in rising order, followed by the token for a missing value."""
        self._midpoints = np.array([*settings.midpoints(), math.nan])

    @staticmethod
    def scale(history: ArrayLike) -> Scale:
        """Returns the minimum and the range of a series' past values, for min-max scaling.

        Missing values are ignored, and a constant series gets a range of 1.
        """
        values = _require_no_infinity(history)
        known = values[~np.isnan(values)]
        if not known.size:
            raise UserError("The history holds only gaps, so it has no scale.")
        minimum = float(known.min())
        span = float(known.max()) - minimum
        if math.isinf(span):
            raise UserError("The history's range is too large for a floating-point number.")
        return Scale(minimum, span or 1.0)

    def to_tokens(self, values: ArrayLike, scale: Scale) -> list[str]:
        """Scales each value and returns its bin's token, or the outermost bin's if out of range."""
        low, high, bins = self.settings.low, self.settings.high, self.settings.bins
        with np.errstate(over="ignore"):
            scaled = (_require_no_infinity(values) - scale.minimum) / scale.span - 0.5
        # A bin includes its upper edge. Rounding keeps float error from pushing a value past it.
        position = np.round((scaled.clip(low, high) - low) / (high - low) * bins, 8)
        indices = np.nan_to_num((np.ceil(position) - 1).clip(0, bins - 1), nan=bins)
        return [self.tokens[index] for index in indices.astype(int).tolist()]

    def text_of(self, window: NDArray[np.float64]) -> str:
        """Returns a slice of a series as training text, with one token for each value.

        The values are min-max scaled by the first `data.series.history` of them.
        """
        scale = self.scale(window[: self.settings.history])
        return self.settings.separator.join(self.to_tokens(window, scale))

    def to_values(self, bins: ArrayLike, scale: Scale) -> list[float]:
        """Converts bin indices back to numbers: each bin's midpoint, in the series' own units."""
        return ((self._midpoints[np.asarray(bins)] + 0.5) * scale.span + scale.minimum).tolist()


def _require_no_infinity(values: ArrayLike) -> NDArray[np.float64]:
    """Returns the values as a float array, and raises `UserError` if one of them is infinite."""
    array = np.asarray(values, dtype=np.float64)
    if np.isinf(array).any():
        raise UserError("The series holds an infinite value; write a gap as NaN.")
    return array


def series_rows(
    source: Source, settings: Series, holdout: float, ignore: Sequence[str] = ()
) -> Iterator[tuple[Row | BadRow, bool]]:
    """Yields each sliding window of a source's series as a text row, with whether it is held out.

    The held-out windows forecast the last `holdout` share of each series.
    """
    codec = SeriesCodec(settings)
    all_series: Iterable[NumberSeries | BadRow] = read_series(source, ignore)
    keep_held_out: Iterator[bool] = repeat(True)
    if settings.most_held_out:
        all_series = list(all_series)
        total = 0
        for series in all_series:
            if isinstance(series, NumberSeries):
                _, held_out = _window_starts(len(series.values), settings, holdout)
                total += len(held_out)
        keep_held_out = _spread_selection(total, settings.most_held_out)
    for series in all_series:
        if isinstance(series, BadRow):
            yield series, False
            continue
        trained, held_out = _window_starts(len(series.values), settings, holdout)
        selected = [start for start in held_out if next(keep_held_out)]
        yield from _window_rows(series, codec, trained, selected)


def _window_starts(length: int, settings: Series, holdout: float) -> tuple[range, range]:
    """Returns the start indices of a series' training windows, and those of its held-out windows.

    The series is split at one point in time. Training windows end by that point, and the horizons
    of held-out windows begin at or after it.
    """
    width = settings.history + settings.horizon
    stride = settings.stride
    if not holdout or length < width + settings.horizon:
        return range(0, length - width + 1, stride), range(0)
    held_out_values = max(round(length * holdout), settings.horizon)
    split = max(length - held_out_values, width)
    # Held-out windows are counted back from the end, so that the newest values are evaluated.
    held_out = range(length - width, split - settings.history - 1, -stride)[::-1]
    return range(0, split - width + 1, stride), held_out


def _spread_selection(total: int, wanted: int) -> Iterator[bool]:
    """Selects `wanted` of `total` items, and yields for each item whether it is selected.

    One item is taken from each of `wanted` equal ranges, and the last item is always among them.
    The offset within a range varies, because a fixed stride could always hit the same phase of a
    seasonal series.
    """
    edges = np.linspace(0, total, min(wanted, total) + 1).round().astype(int).tolist()
    selected_from_end = {
        low + int(number * _GOLDEN_RATIO % 1 * (high - low))
        for number, (low, high) in enumerate(pairwise(edges))
    }
    return (total - 1 - index in selected_from_end for index in range(total))


def _window_rows(
    series: NumberSeries, codec: SeriesCodec, trained: Sequence[int], held_out: Sequence[int]
) -> Iterator[tuple[Row | BadRow, bool]]:
    """Yields a text row for each sliding window of a series, with whether it is held out.

    `trained` and `held_out` are the windows' start indices. A window whose history, the part before
    the values to forecast, has only missing values is skipped. If all are, one `BadRow` says so.
    """
    values = np.array(series.values)
    history = codec.settings.history
    width = history + codec.settings.horizon
    if len(values) < width:
        yield _too_short(series, width), False
        return
    known_before = np.concatenate([[0], (~np.isnan(values)).cumsum()])
    windows = [(start, False) for start in trained] + [(start, True) for start in held_out]
    usable = [
        (start, is_held_out)
        for start, is_held_out in windows
        if known_before[start + history] > known_before[start]
    ]
    notes = tuple(series.notes)
    skipped = len(windows) - len(usable)
    if usable and skipped:
        notes += (f"{series.source}: {count(skipped, 'window')} left out in a long gap.",)
    for start, is_held_out in usable or windows[:1]:
        place = series.places[start] if series.places else series.source
        try:
            text = codec.text_of(values[start : start + width])
        except UserError as error:
            yield BadRow(place, f"the window from value {start + 1:,}: {error}"), is_held_out
            continue
        window = Window(values, start + history)
        yield Row(place, "series", text, window=window, notes=notes), is_held_out


def _too_short(series: NumberSeries, width: int) -> BadRow:
    subject = f"the series {series.name!r:.40}" if series.name else "the series"
    return BadRow(
        series.source,
        f"{subject} has {len(series.values):,} values, and a window needs {width:,}; "
        "lower data.series.history or data.series.horizon",
    )
