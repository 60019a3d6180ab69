"""Numeric series as tokens, by the method of ChatTime (arXiv 2412.11376)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.config.sources import Series, Source
from runner.data.reading import NumberSeries, read_series
from runner.data.rows import BadRow, Row
from runner.errors import UserError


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

    def scale(self, history: ArrayLike) -> Scale:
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

    def to_values(self, bins: list[int], scale: Scale) -> list[float]:
        """The midpoints of bins, on the series' own scale."""
        return ((self._midpoints[bins] + 0.5) * scale.span + scale.minimum).tolist()


def _without_infinity(values: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if np.isinf(array).any():
        raise UserError("The series holds an infinite value; write a gap as NaN.")
    return array


def series_rows(
    source: Source, settings: Series, holdout: float
) -> Iterator[tuple[Row | BadRow, bool]]:
    """Sliding windows as text rows, each with whether it is held out."""
    codec = SeriesCodec(settings)
    for series in read_series(source):
        if isinstance(series, BadRow):
            yield series, False
        else:
            yield from _windows(series, codec, holdout)


def _windows(
    series: NumberSeries, codec: SeriesCodec, holdout: float
) -> Iterator[tuple[Row | BadRow, bool]]:
    settings, values = codec.settings, np.array(series.values)
    width = settings.history + settings.horizon
    if len(values) < width:
        reason = (
            f"the series has {len(values):,} values, and a window needs {width:,} "
            "(data.series.history plus data.series.horizon)"
        )
        yield BadRow(series.source, reason), False
        return
    for held_out, starts in zip(
        (False, True), _starts(len(values), settings, holdout), strict=True
    ):
        for start in starts:
            place = series.places[start] if series.places else series.source
            window = values[start : start + width]
            try:
                tokens = codec.to_tokens(window, codec.scale(window[: settings.history]))
            except UserError as error:
                yield BadRow(place, f"the window from value {start + 1:,}: {error}"), held_out
            else:
                yield Row(place, "series", text=settings.separator.join(tokens)), held_out


def _starts(length: int, settings: Series, holdout: float) -> tuple[range, range]:
    """Training windows end at or before a cut, and held-out horizons begin at or after it."""
    width, stride = settings.history + settings.horizon, settings.stride
    if not holdout or length < width + settings.horizon:
        return range(0, length - width + 1, stride), range(0)
    cut = max(length - max(round(length * holdout), settings.horizon), width)
    # Counted back from the end, so that the newest values are always evaluated.
    held_out = range(length - width, cut - settings.history - 1, -stride)[::-1]
    return range(0, cut - width + 1, stride), held_out
