"""Simulates how often each kind of 95% interval holds the true score. Prints two tables.

    python benchmarks/interval_coverage.py --draws 2000

Each draw takes a new true value and a new held-out set, and calls the runner's own code. The second
table has the share of paired tests that call two equally good models different.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.special import betaincinv, ndtr, ndtri
from scipy.stats import binom, poisson

from runner.data.rows.row import Window
from runner.scoring.intervals import SIGNIFICANT, interval, p_value
from runner.scoring.metrics import metric_named
from runner.series.time_blocks import window_groups

SIZES = (10, 40, 100, 300, 1000)
HORIZON = 24
HISTORY = 64


@dataclass(frozen=True)
class Layout:
    """The groups of a held-out set, and the correlation between two rows of one group."""

    groups: np.ndarray
    correlation: float

    def normals(self, random: Generator) -> np.ndarray:
        """Returns a standard normal number for each row."""
        shared = random.normal(size=self.groups.max() + 1)[self.groups]
        own = random.normal(size=len(self.groups))
        return math.sqrt(self.correlation) * shared + math.sqrt(1 - self.correlation) * own


def equal_groups(members: int, random: Generator, size: int) -> Layout:
    return Layout(np.arange(size) // members, random.uniform(0.05, 0.9))


def unequal_groups(random: Generator, size: int) -> Layout:
    """Returns groups with lognormal sizes, of about five rows on average."""
    members = np.ceil(random.lognormal(1, 1, size)).astype(int)
    return Layout(np.repeat(np.arange(size), members)[:size], random.uniform(0.05, 0.9))


LAYOUTS: dict[str, Callable[[Generator, int], Layout]] = {
    "independent rows": partial(equal_groups, 1),
    "5 copies": lambda random, size: Layout(np.arange(size) // 5, 1),
    "groups of 20": partial(equal_groups, 20),
    "unequal groups": unequal_groups,
}
Rows = tuple[np.ndarray, float]
"""A simulated set's rows, and the true score of the population that they come from."""


def _unweighted(scores: np.ndarray) -> np.ndarray:
    return np.stack([scores, np.ones(len(scores))], 1)


def share(truth: Generator, random: Generator, layout: Layout) -> Rows:
    accuracy = truth.uniform(0.02, 0.98)
    return _unweighted(ndtr(layout.normals(random)) < accuracy), accuracy


def bounded_mean(truth: Generator, random: Generator, layout: Layout) -> Rows:
    """Draws scores from a beta distribution, between U-shaped and narrow."""
    mean = truth.uniform(0.05, 0.95)
    concentration = math.exp(truth.uniform(0, 3))
    shape = mean * concentration, (1 - mean) * concentration
    return _unweighted(betaincinv(*shape, ndtr(layout.normals(random)))), mean


def loss(truth: Generator, random: Generator, layout: Layout) -> Rows:
    """Draws rows of lognormal lengths, whose loss for each token may depend on their length."""
    level, spread = truth.uniform(0.5, 4), truth.uniform(0.1, 0.6)
    length_spread, slope = truth.uniform(0.5, 1.5), truth.uniform(-0.2, 0.1)
    log_lengths = length_spread * layout.normals(random)
    tokens = 50 * np.exp(log_lengths)
    per_token = level * np.exp(spread * layout.normals(random) + slope * log_lengths)
    expected = level * math.exp((spread**2 + ((1 + slope) ** 2 - 1) * length_spread**2) / 2)
    return np.stack([per_token * tokens, tokens], 1), expected


def skewed_mean(truth: Generator, random: Generator, layout: Layout) -> Rows:
    """Draws lognormal scores, as a user's metric for a cost or a length might give."""
    spread = truth.uniform(0.1, 1)
    return _unweighted(np.exp(spread * layout.normals(random))), math.exp(spread**2 / 2)


def pooled_f1(truth: Generator, random: Generator, layout: Layout) -> Rows:
    """Draws rows with few or no JSON fields. A row's difficulty decides how many of them match."""
    mean_fields, skill = truth.uniform(0.7, 6), truth.uniform(0.05, 0.95)
    spread, invented = truth.uniform(0, 2), truth.uniform(0, 0.5)
    expected = poisson.ppf(ndtr(layout.normals(random)), mean_fields)
    chance = ndtr(ndtri(skill) * math.hypot(1, spread) + spread * layout.normals(random))
    matched = binom.ppf(ndtr(layout.normals(random)), expected, chance)
    wrong = poisson.ppf(ndtr(layout.normals(random)), invented)
    score = 2 * skill * mean_fields / ((1 + skill) * mean_fields + invented)
    return np.stack([2 * matched, matched + wrong + expected], 1), score


def macro_f1(labels: int, truth: Generator, random: Generator, layout: Layout) -> Rows:
    """Draws labels of unequal frequency and recall. A mistake names any label, by its frequency."""
    frequency = np.arange(1, labels + 1) ** -truth.uniform(0, 1)
    frequency /= frequency.sum()
    knows = ndtr(ndtri(truth.uniform(0.2, 0.95)) + 0.4 * truth.normal(size=labels))
    true, guess = (frequency.cumsum().searchsorted(ndtr(layout.normals(random))) for _ in range(2))
    predicted = np.where(ndtr(layout.normals(random)) < knows[true], true, guess)
    hits = frequency * (knows + (1 - knows) * frequency)
    predictions = frequency * (knows + frequency @ (1 - knows))
    return np.stack([predicted, true], 1), float(np.mean(2 * hits / (frequency + predictions)))


KINDS: dict[str, tuple[str, Callable[[Generator, Generator, Layout], Rows]]] = {
    "share": ("exact_match", share),
    "bounded mean": ("token_f1", bounded_mean),
    "JSON F1": ("json_f1", pooled_f1),
    "loss": ("eval_loss", loss),
    "skewed mean": ("cost", skewed_mean),
    "macro F1, 3 labels": ("macro_f1", partial(macro_f1, 3)),
    "macro F1, 10 labels": ("macro_f1", partial(macro_f1, 10)),
    "macro F1, 77 labels": ("macro_f1", partial(macro_f1, 77)),
    "macro F1, 300 labels": ("macro_f1", partial(macro_f1, 300)),
}


def _autoregressive(random: Generator, length: int, memory: float) -> np.ndarray:
    """Returns a stationary AR(1) series of standard normal values."""
    shocks = random.normal(size=length)
    shocks[1:] *= math.sqrt(1 - memory**2)
    return lfilter([1], [1, -memory], shocks)


def series_rows(name: str, truth: Generator, random: Generator, size: int) -> Rows:
    """Scores the best forecast of an AR(1) series from `size` consecutive starts, at stride 1."""
    memory = truth.uniform(0, 0.95)
    width = HISTORY + HORIZON
    windows = np.lib.stride_tricks.sliding_window_view(
        _autoregressive(random, size + width - 1, memory), width
    )
    if name == "eval_loss":  # This loss ignores the past, so it is as autocorrelated as the values.
        return np.stack([(2 + windows**2 / 2).sum(1), np.full(size, width)], 1), 2.5
    decay = memory ** np.arange(1, HORIZON + 1)
    errors = np.abs(windows[:, HISTORY:] - windows[:, HISTORY - 1, None] * decay)
    deviations = np.sqrt(1 - decay**2)
    if name == "band_coverage":
        expected = truth.uniform(0.5, 0.95)
        scores = errors < ndtri((1 + expected) / 2) * deviations
    else:
        expected = math.sqrt(2 / math.pi) * deviations.mean()
        scores = errors
    return np.stack([scores.sum(1), np.full(size, HORIZON)], 1), expected


SERIES_SCORES = ("forecast_error", "band_coverage", "eval_loss")


def held_out_set(
    kind: str, layout: str, size: int, draw: int, models: int = 1
) -> tuple[list[np.ndarray], np.ndarray, float]:
    """Returns the rows of equally good models on one set, the rows' groups, and the true score."""
    random = np.random.default_rng([draw, size])
    truths = [np.random.default_rng(draw) for _ in range(models)]
    if layout == "series":
        values = np.zeros(size)
        width = HISTORY + HORIZON if kind == "eval_loss" else HORIZON
        groups = window_groups([Window(values, start) for start in range(size)], width)
        results = [series_rows(kind, truth, random, size) for truth in truths]
    else:
        shape = LAYOUTS[layout](random, size)
        groups = shape.groups
        results = [KINDS[kind][1](truth, random, shape) for truth in truths]
    return [rows for rows, _ in results], groups, results[0][1]


def coverage(kind: str, layout: str, size: int, draws: int) -> list[bool]:
    """Returns whether the interval held the true score, for each draw that has an interval."""
    metric = metric_named(KINDS[kind][0] if kind in KINDS else kind)
    held = []
    for draw in range(draws):
        (rows,), groups, expected = held_out_set(kind, layout, size, draw)
        if bounds := interval(metric, rows, groups):
            held.append(bounds[0] <= expected <= bounds[1])
    return held


def false_positives(kind: str, layout: str, size: int, draws: int) -> float:
    """Returns the share of paired tests that find a gap between two equally good models."""
    metric = metric_named(KINDS[kind][0] if kind in KINDS else kind)
    found = 0
    for draw in range(draws):
        (ours, theirs), groups, _ = held_out_set(kind, layout, size, draw, models=2)
        found += p_value(metric, [ours], [theirs], groups) < SIGNIFICANT
    return found / draws


def coverage_cell(kind: str, layout: str, size: int, draws: int) -> str:
    """Returns the coverage in percent, and the share of draws with an interval if it is low."""
    held = coverage(kind, layout, size, draws)
    given = len(held) / draws
    if given < 0.05:
        return "none"
    return f"{100 * np.mean(held):.1f}" + (f" ({given:.0%})" if given < 0.95 else "")


def false_positive_cell(kind: str, layout: str, size: int, draws: int) -> str:
    return f"{100 * false_positives(kind, layout, size, draws):.1f}"


def print_table(cases: list[tuple[str, str]], cell: Callable[..., str], draws: int) -> None:
    print("| Score | Layout |", " | ".join(f"{size:,}" for size in SIZES), "|")
    print("|---" * (2 + len(SIZES)) + "|")
    for kind, layout in cases:
        cells = [cell(kind, layout, size, draws) for size in SIZES]
        print("|", " | ".join([kind, layout, *cells]), "|", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2000, help="for each cell of coverage")
    parser.add_argument("--tests", type=int, default=500, help="for each cell of false positives")
    options = parser.parse_args()
    cases = [(kind, layout) for kind in KINDS for layout in LAYOUTS]
    print_table(cases + [(name, "series") for name in SERIES_SCORES], coverage_cell, options.draws)
    if options.tests:
        tested = [("share", "5 copies"), ("share", "groups of 20"), ("loss", "unequal groups")]
        tested += [("macro F1, 3 labels", "groups of 20"), ("forecast_error", "series")]
        tested += [("JSON F1", "independent rows")]
        print_table(tested, false_positive_cell, options.tests)


if __name__ == "__main__":
    main()
