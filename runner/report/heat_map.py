"""Scores over the two settings that were swept."""

import math
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from runner.report.drawing import INK, MUTED, Chart, as_image, new_axes, score_ceiling
from runner.sweeps import wording
from runner.sweeps.comparison import Group, canonical, is_number
from runner.sweeps.ranking import Ranking

_USUAL_KEYS = ("adapter.rank", "train.learning_rate")
_SHADES = LinearSegmentedColormap.from_list("scores", ["#08467d", "#3f92c7", "#cfe6f5"])
# Beyond these, a cell is too small for its text.
_MOST_COLUMNS, _MOST_ROWS = 6, 10


def _axis_keys(ranking: Ranking) -> list[str]:
    """The rows' key, if two vary, and the columns'."""
    usual = [key for key in _USUAL_KEYS if key in ranking.differing]
    keys = usual if len(usual) == 2 else ranking.label_keys[:2]
    return sorted(keys, key=lambda key: key == "train.learning_rate")


def _values(groups: list[Group], key: str) -> dict[str, Any]:
    values = [group.best.settings.get(key) for group in groups]
    values.sort(key=lambda value: (value if is_number(value) else math.inf, canonical(value)))
    return {canonical(value): value for value in values}


def heat_map(ranking: Ranking) -> Chart | None:
    keys = _axis_keys(ranking)
    if not keys or not any(group.place for group in ranking.groups):
        return None
    row_key, column_key = keys if len(keys) == 2 else ("", keys[0])
    groups = [group for group in ranking.groups if group.place or column_key in group.best.settings]
    rows, columns = _values(groups, row_key), _values(groups, column_key)
    cells: dict[tuple[int, int], Group] = {}
    for group in groups:
        column = list(columns).index(canonical(group.best.settings.get(column_key)))
        row = list(rows).index(canonical(group.best.settings.get(row_key)))
        cells.setdefault((column, row), group)

    axes = new_axes(height=min(1.1 + 0.58 * len(rows), 5))
    axes.figure.set_layout_engine("constrained")  # Tick labels are the user's values, of any width.
    cost = ranking.metric.cost
    finals = [
        cost(each.mean) for each in cells.values() if each.place and each.status == "finished"
    ]
    scale = Normalize(min(finals), score_ceiling(finals)) if finals else Normalize(0, 1)
    with_text = len(columns) <= _MOST_COLUMNS and len(rows) <= _MOST_ROWS
    for (column, row), group in cells.items():
        shade = float(scale(cost(group.mean))) if cost(group.mean) <= scale.vmax else 1.0
        _draw_cell(axes, column, row, group, shade, with_text)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5), frame_on=False)
    _name_axis(axes.xaxis, column_key, list(columns.values()), _MOST_COLUMNS if with_text else 4)
    _name_axis(axes.yaxis, row_key, list(rows.values()) if row_key else [], _MOST_ROWS)
    if finals and not with_text:
        scores = FuncFormatter(lambda value, _: f"{cost(value):g}")
        bar = axes.figure.colorbar(ScalarMappable(scale, _SHADES), ax=axes, format=scores)
        bar.outline.set_visible(False)
    title = f"{ranking.metric.title.capitalize()} by {' and '.join(keys)}"
    return Chart(title, " ".join(_caption(ranking, keys, list(cells.values()))), as_image(axes))


def _draw_cell(
    axes: Axes, column: int, row: int, group: Group, shade: float, with_text: bool
) -> None:
    score, remark, ink = wording.score_text(group.mean), "", MUTED
    if not group.place:
        failed = group.status == "failed"
        look: dict[str, Any] = {"facecolor": "#fbe4e1" if failed else "#f1f3f6"}
        score, remark = "", "no score" if group.status == "finished" else group.status
    elif group.status == "paused":
        # Kept off the colour scale: an earlier step's score says little about the final one.
        look = {"facecolor": "#f7f8fa", "hatch": "////"}
        remark = f"at step {group.best.summary.steps}"
    else:
        look, ink = {"facecolor": _SHADES(shade)}, "white" if shade < 0.5 else INK
        remark = "best" if group.place == 1 else ""
    axes.add_patch(Rectangle((column - 0.48, row - 0.47), 0.96, 0.94, linewidth=0, **look))
    if with_text:
        shift = 0.15 if score and remark else 0
        centred = {"ha": "center", "va": "center", "color": ink, "in_layout": False}
        axes.text(column, row + shift, score, weight="bold" if ink != MUTED else None, **centred)
        axes.text(column, row - 1.3 * shift, remark, size=8.5, **centred)


def _name_axis(axis: Axis, key: str, values: list[Any], most: int) -> None:
    ticks = range(0, len(values), math.ceil(len(values) / most) or 1)
    width = 14 if most == _MOST_ROWS else max(9, 44 // len(ticks))
    axis.set_ticks(
        ticks, [wording.shortened(wording.value_text(values[at]), width) for at in ticks]
    )
    axis.set_tick_params(length=0)
    axis.set_label_text(wording.shortened(wording.value_text(key), 40))


def _caption(ranking: Ranking, keys: list[str], shown: list[Group]) -> Iterator[str]:
    yield "Darker is better."
    if any(group.status == "paused" for group in shown):
        yield "Hatched cells were paused and scored at an earlier step, so they get no colour."
    if any(group.spread is not None for group in shown):
        yield "Scores are means over seeds."
    if others := [key for key in ranking.label_keys if key not in keys]:
        yield f"Each cell shows its best run over {', '.join(others)}."
