"""Numeric series as tokens, by the method of ChatTime (arXiv 2412.11376)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.config.sources import Series, Source
from runner.data.rows.row import BadRow, Row, Window
from runner.errors import UserError
from runner.series.reader import read_series
from runner.series.timeline import NumberSeries
from runner.system.console import count

_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True, slots=True)
class Scale:
    """Maps `minimum` to -0.5 and `minimum + span` to 0.5."""

    minimum: float
    span: float


class SeriesCodec:
    def __init__(self, settings: Series) -> None:
        self.settings = settings
        self.tokens = settings.tokens()
        """One for each bin, and last the gap's."""
        self._midpoints = np.array([*settings.midpoints(), math.nan])

    @staticmethod
    def scale(history: ArrayLike) -> Scale:
        values = _without_infinity(history)
        known = values[~np.isnan(values)]
        if not known.size:
            raise UserError("The history holds only gaps, so it has no scale.")
        minimum = float(known.min())
        if math.isinf(span := float(known.max()) - minimum):
            raise UserError("The history's range is too large for a floating-point number.")
        return Scale(minimum, span or 1.0)

    def to_tokens(self, values: ArrayLike, scale: Scale) -> list[str]:
        low, high, bins = self.settings.low, self.settings.high, self.settings.bins
        with np.errstate(over="ignore"):
            scaled = (_without_infinity(values) - scale.minimum) / scale.span - 0.5
        # Bins are closed on the right. Rounding keeps a value on an edge from slipping over it.
        position = np.round((scaled.clip(low, high) - low) / (high - low) * bins, 8)
        indices = np.nan_to_num((np.ceil(position) - 1).clip(0, bins - 1), nan=bins)
        return [self.tokens[index] for index in indices.astype(int).tolist()]

    def text_of(self, window: NDArray[np.float64]) -> str:
        """A window as it is trained."""
        scale = self.scale(window[: self.settings.history])
        return self.settings.separator.join(self.to_tokens(window, scale))

    def to_values(self, bins: ArrayLike, scale: Scale) -> list[float]:
        """The midpoints of bins, on the series' own scale."""
        return ((self._midpoints[np.asarray(bins)] + 0.5) * scale.span + scale.minimum).tolist()


def _without_infinity(values: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if np.isinf(array).any():
        raise UserError("The series holds an infinite value; write a gap as NaN.")
    return array


def series_rows(
    source: Source, settings: Series, holdout: float, ignore: Sequence[str] = ()
) -> Iterator[tuple[Row | BadRow, bool]]:
    """Sliding windows as text rows, each with whether it is held out."""
    codec, found = SeriesCodec(settings), read_series(source, ignore)
    kept: Iterator[bool] = repeat(True)
    if settings.most_held_out:
        found = iter(every := list(found))
        lengths = (len(each.values) for each in every if isinstance(each, NumberSeries))
        total = sum(len(_starts(length, settings, holdout)[1]) for length in lengths)
        kept = _spread(total, settings.most_held_out)
    for series in found:
        if isinstance(series, BadRow):
            yield series, False
        else:
            trained, held_out = _starts(len(series.values), settings, holdout)
            yield from _windows(series, codec, trained, [n for n in held_out if next(kept)])


def _spread(total: int, wanted: int) -> Iterator[bool]:
    """The last, and one from each equal stretch. Even steps could always meet one phase."""
    edges = np.linspace(0, total, min(wanted, total) + 1).round().astype(int).tolist()
    chosen = {
        low + int(n * _GOLDEN_RATIO % 1 * (high - low))
        for n, (low, high) in enumerate(pairwise(edges))
    }
    return (total - 1 - index in chosen for index in range(total))


def _windows(
    series: NumberSeries, codec: SeriesCodec, trained: Sequence[int], held_out: Sequence[int]
) -> Iterator[tuple[Row | BadRow, bool]]:
    settings, values = codec.settings, np.array(series.values)
    history, width = settings.history, settings.history + settings.horizon
    notes = tuple(series.notes)
    if len(values) < width:
        reason = (
            f"the series {f'{series.name!r:.40} ' * bool(series.name)}has {len(values):,} values, "
            f"and a window needs {width:,}; lower data.series.history or data.series.horizon"
        )
        yield BadRow(series.source, reason), False
        return
    known = np.concatenate([[0], (~np.isnan(values)).cumsum()])
    starts = [*zip(trained, repeat(False)), *zip(held_out, repeat(True))]
    usable = [(start, side) for start, side in starts if known[start + history] > known[start]]
    if usable and (skipped := len(starts) - len(usable)):
        notes += (f"{series.source}: {count(skipped, 'window')} left out in a long gap.",)
    for start, side in usable or starts[:1]:
        place = series.places[start] if series.places else series.source
        try:
            text = codec.text_of(values[start : start + width])
        except UserError as error:
            yield BadRow(place, f"the window from value {start + 1:,}: {error}"), side
            continue
        row = Row(place, "series", text, notes=notes)
        row.window = Window(values, start + history)
        yield row, side


def _starts(length: int, settings: Series, holdout: float) -> tuple[range, range]:
    """Training windows end at or before a cut, and held-out horizons begin at or after it."""
    width, stride = settings.history + settings.horizon, settings.stride
    if not holdout or length < width + settings.horizon:
        return range(0, length - width + 1, stride), range(0)
    cut = max(length - max(round(length * holdout), settings.horizon), width)
    # Counted back from the end, so that the newest values are always evaluated.
    held_out = range(length - width, cut - settings.history - 1, -stride)[::-1]
    return range(0, cut - width + 1, stride), held_out
