"""Draws series with their forecasts, for `forecast --plot`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runner.runs import storage
from runner.series.timeline import NumberSeries
from runner.system.console import log

_MOST_SERIES = 12


def _draw(axes: Any, series: NumberSeries, forecast: np.ndarray, history: int) -> None:
    end, (low, median, high) = len(series.values), forecast.T
    shown = range(max(0, end - max(history, 2 * len(median))), end)
    ahead = range(end, end + len(median))
    axes.plot(shown, series.values[shown.start :], label="history", color="#0072b2")
    axes.plot(ahead, median, marker=".", label="forecast", color="#d55e00")
    axes.fill_between(ahead, low, high, label="80% band", color="#d55e00", alpha=0.2, linewidth=0)
    axes.set(title=series.name[:80], xlim=(shown.start, ahead.stop - 0.5))
    date_at = series.date_at or (lambda index: str(index - end + 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(lambda index, _: date_at(int(index)))
    axes.set_xlabel("" if series.date_at else "steps after the last value")
    axes.legend(loc="upper left", ncols=3, bbox_to_anchor=(0, -0.16), frameon=False)


def plot(path: Path, series: list[NumberSeries], forecasts: np.ndarray, history: int) -> None:
    if len(series) > _MOST_SERIES:
        log.warning(f"The plot shows the first {_MOST_SERIES} of {len(series):,} series.")
    series = series[:_MOST_SERIES]
    with rc_context({"text.parse_math": False}), storage.atomic_path(path) as scratch:
        figure = Figure(figsize=(9, 3.5 * len(series)), layout="constrained")
        for axes, each, forecast in zip(
            figure.subplots(len(series), squeeze=False)[:, 0], series, forecasts, strict=False
        ):
            _draw(axes, each, forecast, history)
        figure.savefig(scratch, format=path.suffix[1:])
