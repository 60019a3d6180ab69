"""Draws the score against each numeric axis of a sweep, such as a learning curve over sizes."""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

from matplotlib.axes import Axes

from runner.report import charts
from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import MAX_ROWS, Group, canonical, is_number
from runner.system.console import count

_MARKERS = "osD^vP"
_MOST_VALUES_AS_TICKS = 6
_MOST_CURVES_NAMED = 12


class _Point(NamedTuple):
    position: float
    group: Group


def _position(group: Group, key: str) -> float | None:
    """Returns where a setting lies on a numeric axis, or None if its value there is no number."""
    trial = group.best
    value = trial.train_rows if key == MAX_ROWS else trial.value(key)
    return value if is_number(value) else None


def _curves(ranking: Ranking, key: str, others: list[str]) -> list[list[_Point]]:
    """Returns the finished settings along an axis, as one curve for each value of the others."""
    curves: dict[str, list[_Point]] = {}
    for group in ranking.in_order_of(others):
        position = _position(group, key)
        if group.place and position is not None:
            rest = canonical([group.best.value(other) for other in others])
            curves.setdefault(rest, []).append(_Point(position, group))
    return [sorted(points, key=lambda point: point.position) for points in curves.values()]


def _draw(axes: Axes, curves: list[list[_Point]], others: list[str]) -> None:
    is_named = bool(others) and len(curves) <= _MOST_CURVES_NAMED
    for number, (points, marker) in enumerate(zip(curves, cycle(_MARKERS))):
        lap, colour = divmod(number if is_named else 0, len(charts.COLOURS))
        axes.errorbar(
            [point.position for point in points],
            [point.group.mean for point in points],
            yerr=[point.group.spread or float("nan") for point in points],
            label=formatting.shortened(formatting.label(points[0].group.best, others), 36),
            color=charts.COLOURS[colour],
            linestyle="--" if lap else "-",
            marker=marker if is_named else "o",
            markersize=4.5,
            linewidth=1.5,
            elinewidth=1,
            capsize=3,
        )
    if is_named:
        columns = 2 if len(curves) > 3 else len(curves)
        axes.figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5)


def _caption(
    ranking: Ranking, key: str, curves: list[list[_Point]], others: list[str]
) -> Iterator[str]:
    yield f"{'Lower' if ranking.metric.lower_is_better else 'Higher'} is better."
    if any(point.group.spread is not None for points in curves for point in points):
        yield "Points are means over seeds, and bars reach one standard deviation to each side."
    if key == MAX_ROWS and any(trial.has_idle_max_rows for trial in ranking.trials):
        yield "A limit above the number of training rows is drawn at that number."
    if len(curves) > _MOST_CURVES_NAMED:
        yield f"The settings also differ in {', '.join(others)}."
    drawn = sum(len(point.group.trials) for points in curves for point in points)
    if left_out := len(ranking.trials) - drawn:
        yield f"Left out, for want of a final score or of a number: {count(left_out, 'run')}."


def _chart(ranking: Ranking, key: str) -> charts.Chart | None:
    others = [other for other in ranking.label_keys if other != key]
    curves = _curves(ranking, key, others)
    positions = sorted({point.position for points in curves for point in points})
    if len(positions) < 2:
        return None
    axes = charts.new_axes(height=3.4 + 0.1 * min(len(curves), _MOST_CURVES_NAMED))
    axes.figure.set_layout_engine("constrained")  # The legend holds the user's values.
    _draw(axes, curves, others)
    charts.scale_x_axis(axes, positions)
    if len(positions) <= _MOST_VALUES_AS_TICKS:
        axes.set_xticks(positions, map(formatting.value_text, positions))
    axes.set(xlabel=formatting.shortened(formatting.value_text(key), 40))
    axes.set(ylabel=ranking.metric.title)
    axes.grid()
    caption = " ".join(_caption(ranking, key, curves, others))
    return charts.Chart(f"{ranking.metric.heading} against {key}", caption, charts.as_image(axes))


def axis_curves(ranking: Ranking) -> list[charts.Chart]:
    """Returns a chart for each axis on which finished, ranked settings have different numbers."""
    return [chart for key in ranking.label_keys if (chart := _chart(ranking, key))]
