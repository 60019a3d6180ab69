"""Plots series with their forecasts, for `forecast --plot`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from runner.runs import storage
from runner.series.timeline import NumberSeries
from runner.system.console import log

_MAX_SERIES = 12


def plot(path: Path, series: list[NumberSeries], forecasts: np.ndarray, history: int) -> None:
    """Saves a plot of each series' recent values, its forecast and the 80% prediction interval.

    `forecasts` has the shape (series, steps, quantiles). Each series has a panel, and only the
    first 12 are shown.
    """
    if len(series) > _MAX_SERIES:
        log.warning(f"The plot shows the first {_MAX_SERIES} of {len(series):,} series.")
    shown = series[:_MAX_SERIES]
    with rc_context({"text.parse_math": False}), storage.atomic_path(path) as scratch:
        figure = Figure(figsize=(9, 3.5 * len(shown)), layout="constrained")
        panels = figure.subplots(len(shown), squeeze=False)[:, 0]
        for axes, one_series, forecast in zip(panels, shown, forecasts, strict=False):
            _plot_panel(axes, one_series, forecast, history)
        figure.savefig(scratch, format=path.suffix[1:])


def _plot_panel(axes: Any, series: NumberSeries, forecast: np.ndarray, history: int) -> None:
    low, median, high = forecast.T
    end = len(series.values)
    past = range(max(0, end - max(history, 2 * len(median))), end)
    future = range(end, end + len(median))
    axes.plot(past, series.values[past.start :], label="history", color="#0072b2")
    axes.plot(future, median, marker=".", label="forecast", color="#d55e00")
    axes.fill_between(future, low, high, label="80% band", color="#d55e00", alpha=0.2, linewidth=0)
    axes.set(title=series.name[:80], xlim=(past.start, future.stop - 0.5))
    tick_label = series.date_at or (lambda index: str(index - end + 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(lambda index, _: tick_label(int(index)))
    axes.set_xlabel("" if series.date_at else "steps after the last value")
    axes.legend(loc="upper left", ncols=3, bbox_to_anchor=(0, -0.16), frameon=False)
