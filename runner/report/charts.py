"""Loss curves, and quality against what it cost."""

import statistics
from collections.abc import Iterator

from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from runner.console import count
from runner.report.drawing import FAINT, Chart, as_image, new_axes, score_ceiling
from runner.sweeps.comparison import Group, Trial, is_number
from runner.sweeps.ranking import Ranking

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def colour_of(position: int) -> str:
    """Only the leading groups get a colour; more could not be told apart."""
    return COLOURS[position] if position < len(COLOURS) else FAINT


def _worst_first(ranking: Ranking) -> Iterator[tuple[int, Group]]:
    """The order to draw in, so that the best lies on top."""
    return reversed(list(enumerate(ranking.groups)))


def _series(trial: Trial, name: str) -> tuple[list[int], list[float]]:
    rows = [row for row in trial.metrics if is_number(row.get(name))]
    return [row["step"] for row in rows], [row[name] for row in rows]


def loss_curves(ranking: Ranking, name: str, quantity: str) -> Chart | None:
    curves = [
        (position, group.status, *series)
        for position, group in _worst_first(ranking)
        for trial in group.trials
        if (series := _series(trial, name))[0]
    ]
    if not curves:
        return None
    axes = new_axes()
    for position, status, steps, values in curves:
        axes.plot(
            steps,
            values,
            color=colour_of(position),
            linewidth=2 if position == 0 else 1.1,
            marker="x" if status == "failed" else "o",
            markevery=[-1],
            markersize=4.5,
            markerfacecolor=colour_of(position) if status == "finished" else "white",
        )
    axes.set(xlabel="step", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid()

    # The scale holds the best run's curve and the start of each leading one.
    losses = [value for *_, values in curves for value in values]
    starts = [values[0] for position, *_, values in curves if position < len(COLOURS)]
    low, high = min(losses), max(curves[-1][-1] + starts)
    caption = ""
    if low < high and max(losses) > (top := high + 0.3 * (high - low)):
        axes.set_ylim(low - 0.05 * (top - low), top)
        beyond = sum(max(values) > top for *_, values in curves)
        caption = f"Off the top of the scale: {count(beyond, 'run')}."
    return Chart(quantity.capitalize(), caption, as_image(axes))


def quality_against(ranking: Ranking, name: str, cost: str) -> Chart | None:
    """One point for each ranked group, against the field `name` of its summaries."""
    points = [
        (position, group, statistics.fmean(costs))
        for position, group in _worst_first(ranking)
        if group.place and all(costs := [getattr(each.summary, name) for each in group.trials])
    ]
    if len(points) < 2:
        return None
    axes = new_axes()
    means = [group.mean for _, group, _ in points]
    lowest, ceiling = (
        min(means),
        score_ceiling(means) if ranking.metric.lower_is_better else max(means),
    )
    top = ceiling + 0.1 * (ceiling - lowest or ceiling)
    for position, group, spent in points:
        colour, beyond = colour_of(position), group.mean > top
        axes.errorbar(
            spent,
            min(group.mean, top),
            yerr=None if beyond else group.spread,
            color=colour,
            marker="^" if beyond else "o",
            markersize=7,
            markeredgewidth=1.4,
            markerfacecolor=colour if group.status == "finished" else "white",
        )
    spending = [spent for *_, spent in points]
    if (span := max(spending) / min(spending)) >= 8:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 200 else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if max(spending) >= 1000 else "{x:g}")
    axes.set(xlabel=cost, ylabel=ranking.metric.title)
    axes.tick_params(which="minor", length=0)
    axes.grid()
    caption = (
        f"{'Lower' if ranking.metric.lower_is_better else 'Higher'} and further left is better."
    )
    if any(group.mean > top for _, group, _ in points):
        caption += " A triangle's score is off the top of the scale."
    return Chart(f"Quality against {cost}", caption, as_image(axes))
