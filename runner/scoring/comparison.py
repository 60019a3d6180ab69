"""Decides whether two sets of scores can be compared, and what the gap between them means.

Sweeps, `report`, `diff` and `eval` all ask `compare`, so they agree about two runs. For the best of
many, `selection.py` adds a correction.
"""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Any

import numpy as np

from runner.config.objective_settings import scores_that_differ
from runner.config.scores import ScoreName
from runner.scoring.intervals import SIGNIFICANT, p_value
from runner.scoring.metrics import ACCURACY, BITS_PER_BYTE, LOSS, LOSS_METRICS, Metric
from runner.scoring.noise import combined_margin, is_too_few, numbered_groups, row_noise, seed_noise
from runner.scoring.scored_length import ScoredLength

# Tokenizers differ in the spaces that they spell, so one text can give slightly different counts.
_BYTE_COUNT_TOLERANCE = 0.02
# Without a start token, a tokenizer leaves each row's first token unscored. When tokenizers differ,
# this many bytes for each row allow for that token.
_FIRST_TOKEN_BYTES = 8
# Equal scores that were summed in another order may differ by this much.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Measurement:
    """One side of a comparison: a model's scores in one metric, and how they were taken.

    Any field may be left out if it is not known, as before training or for a run that an early
    release of the runner made. A fact that is not known never stands in the way of a comparison.
    """

    scores: Sequence[float] = ()
    """The score of each seed. A single run has one."""
    rows: Sequence[list[list[float]]] = ()
    """For each seed, each held-out row's sum and weight, or its two classes for `macro_f1`."""
    groups: Sequence[int] | None = None
    """A number for each held-out row, which is equal for rows that are not independent."""
    set_digest: str | None = None
    """A digest of the rows of the held-out set."""
    held_out_hash: str | None = None
    """The run's stored hash of its held-out rows and `data.loss_on`, used without `set_digest`."""
    has_pairs: bool = False
    """Whether the held-out rows are preference pairs, whose loss the objective defines."""
    objective: dict[str, Any] | None = None
    """The recipe's settings under `objective`."""
    definition: str | None = None
    """The metric's `definition` when the score was taken, which may be an empty text."""
    tokenizer_hash: str | None = None
    loss_on: str | None = None
    """The recipe's `data.loss_on`, or None if the data has no conversations for it to apply to."""
    length: ScoredLength | None = None
    experiment: str | None = None
    """A text that is equal for runs that were trained in the same way, apart from their seed."""
    seed: int | None = None


class Obstacle(StrEnum):
    """Why two scores cannot be compared. Each value completes the phrase "not compared: ..."."""

    MISSING_SCORE = "only one has it"
    OTHER_ROWS = "on different rows"
    OTHER_OBJECTIVE = "under different objectives"
    OTHER_DEFINITION = "under different definitions or args of the metric"
    OTHER_TOKENS = "over different tokens"
    OTHER_CONTEXT = "with different contexts"
    NO_DIRECTION = "not one to rank by"


class Verdict(Enum):
    """What the gap between two scores says about the first of them.

    With one seed on each side, it speaks of the two models only, and not of their settings.
    """

    BETTER = "better"
    WORSE = "worse"
    TIED = "cannot be told apart"
    SEED_ONLY = "only the seed differs"
    UNTESTED = "not tested"
    """The scores can be ranked, but no test was asked for or the rows' scores are not stored."""
    NOT_COMPARABLE = "not compared"


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two models' scores: a verdict, with its reason or statistics."""

    verdict: Verdict
    obstacle: Obstacle | None = None
    """Why the scores cannot be compared. It is set only with `Verdict.NOT_COMPARABLE`."""
    p_value: float | None = None
    """The p-value of the paired test over the held-out rows, if the verdict rests on that test."""
    row_count: int = 0
    """The number of independent held-out rows that `p_value` rests on. A group counts as one."""

    @property
    def caveat(self) -> str:
        """Returns a remark to append to a tie if too few rows were held out to show any gap."""
        if self.verdict is Verdict.TIED and self.row_count and is_too_few(self.row_count):
            return f" (too few rows: {self.row_count})"
        return ""

    @property
    def text(self) -> str:
        """Returns the verdict for users, with why it was not compared or that rows were too few."""
        if self.obstacle:
            return f"{self.verdict.value}: {self.obstacle}"
        return self.verdict.value + self.caveat


def compare(
    metric: Metric,
    ours: Measurement,
    theirs: Measurement,
    *,
    test_gap: bool = True,
    peers: Sequence[Measurement] = (),
) -> Comparison:
    """Returns whether `ours` can be compared with `theirs` in a metric, and which is better.

    Two models get the paired test over the rows. With several seeds, the gap must exceed the noise
    of rows and seeds together, and a side with one seed is taken to vary as `peers` do, or else as
    the other side does. With `test_gap=False`, only comparability is decided.
    """
    if obstacle := _find_obstacle(metric, ours, theirs):
        return Comparison(Verdict.NOT_COMPARABLE, obstacle)
    if ours.experiment and ours.experiment == theirs.experiment and ours.seed != theirs.seed:
        return Comparison(Verdict.SEED_ONLY)
    if not (test_gap and ours.scores):
        return Comparison(Verdict.UNTESTED)

    fewer_seeds, more_seeds = sorted([len(ours.scores), len(theirs.scores)])
    if more_seeds > 1:
        pool = peers if peers and fewer_seeds == 1 else [ours, theirs]
        return Comparison(verdict_by_noise(metric, ours, theirs, pool, SIGNIFICANT))
    gap = _gap(ours, theirs)
    if not (ours.rows and theirs.rows):
        return Comparison(Verdict.UNTESTED if gap else Verdict.TIED)

    groups = shared_groups([ours, theirs])
    chance = p_value(metric, ours.rows, theirs.rows, groups) if gap else 1.0
    verdict = _direction(metric, gap) if chance < SIGNIFICANT else Verdict.TIED
    return Comparison(verdict, p_value=chance, row_count=int(groups.max()) + 1)


def verdict_by_noise(
    metric: Metric,
    ours: Measurement,
    theirs: Measurement,
    pool: Sequence[Measurement],
    significance: float,
) -> Verdict:
    """Returns the verdict of a t-test on the gap, which allows for other seeds and other rows.

    The variance between seeds is estimated from the recipes in `pool`.
    """
    has_rows = ours.rows and theirs.rows
    sources = [seed_noise(ours.scores, theirs.scores, [side.scores for side in pool])]
    if has_rows:
        sources.append(row_noise(metric, ours.rows, theirs.rows, shared_groups([ours, theirs])))
    gap = _gap(ours, theirs)
    if abs(gap) <= combined_margin(sources, significance) + _ROUNDING:
        return Verdict.TIED
    return _direction(metric, gap) if has_rows else Verdict.UNTESTED


def _direction(metric: Metric, gap: float) -> Verdict:
    return Verdict.BETTER if metric.cost(gap) < 0 else Verdict.WORSE


def shared_groups(sides: Sequence[Measurement]) -> np.ndarray:
    """Returns each row's group, from the side that knows of the most dependence between rows."""
    row_count = len(sides[0].rows[0])
    known = [side.groups for side in sides if side.groups and len(side.groups) == row_count]
    fewest = min(known, key=lambda groups: len(set(groups)), default=None)
    return numbered_groups(fewest, row_count)


def _gap(ours: Measurement, theirs: Measurement) -> float:
    return statistics.fmean(ours.scores) - statistics.fmean(theirs.scores)


def obstacle_among(metric: Metric, measurements: Sequence[Measurement]) -> Obstacle | None:
    """Returns why some two of these models' scores cannot be compared, or None if all can.

    To take linear time, each is compared with only a few of the others: one that has per-row
    scores, one that has none, and one whose length limit changed the rows. The first is the one
    whose rows count the fewest tokens, bytes or pairs, so that the tolerance on byte counts cannot
    add up.
    """
    with_rows = [side for side in measurements if side.rows]
    references = [side for side in measurements if not side.rows][:1]
    if with_rows:
        references.insert(0, min(with_rows, key=lambda side: sum(_row_weights(side))))
    limited = [side for side in measurements if side.length and side.length.has_effect]
    references += limited[:1]
    for reference in references:
        for side in measurements:
            if side is reference:
                continue
            if obstacle := compare(metric, reference, side, test_gap=False).obstacle:
                return obstacle
    return None


def experiment_of(identity: dict[str, Any] | None) -> str | None:
    """Returns a text that is equal for runs whose settings differ only in the seed.

    `identity` holds the settings that the run's id is the hash of.
    """
    return json.dumps(identity | {"seed": None}, sort_keys=True) if identity else None


def _find_obstacle(metric: Metric, ours: Measurement, theirs: Measurement) -> Obstacle | None:
    if bool(ours.scores) != bool(theirs.scores):
        return Obstacle.MISSING_SCORE
    if _have_other_rows(ours, theirs):
        return Obstacle.OTHER_ROWS
    if _have_other_objectives(metric, ours, theirs):
        return Obstacle.OTHER_OBJECTIVE
    if None not in (ours.definition, theirs.definition) and ours.definition != theirs.definition:
        return Obstacle.OTHER_DEFINITION
    if _cover_other_tokens(metric, ours, theirs):
        return Obstacle.OTHER_TOKENS
    if _have_other_contexts(metric, ours, theirs):
        return Obstacle.OTHER_CONTEXT
    if not metric.ranks_runs:
        return Obstacle.NO_DIRECTION
    return None


def _known_to_differ(ours: str | None, theirs: str | None) -> bool:
    return bool(ours and theirs and ours != theirs)


def _have_other_rows(ours: Measurement, theirs: Measurement) -> bool:
    if ours.rows and theirs.rows and len(ours.rows[0]) != len(theirs.rows[0]):
        return True
    if ours.set_digest and theirs.set_digest:
        return ours.set_digest != theirs.set_digest
    if _known_to_differ(ours.loss_on, theirs.loss_on):
        return False  # The hashes differ in any case, so they say nothing about the rows.
    return _known_to_differ(ours.held_out_hash, theirs.held_out_hash)


def _have_other_objectives(metric: Metric, ours: Measurement, theirs: Measurement) -> bool:
    """Returns whether the two objectives' settings give the metric different meanings."""
    if not (ours.objective and theirs.objective):
        return False
    if metric.kind == LOSS.name and not ours.has_pairs:
        return False  # On plain rows, the loss is the cross-entropy under every objective.
    affected = scores_that_differ([ours.objective, theirs.objective])
    return ScoreName.parse(metric.name).metric in affected


def _cover_other_tokens(metric: Metric, ours: Measurement, theirs: Measurement) -> bool:
    """Returns whether two models' log-probability scores were taken over different tokens.

    The tokenizer, the chat template, `data.loss_on` and `data.max_length` can each cause that. The
    token or byte count of each held-out row shows it, where those counts are stored. Otherwise only
    a different tokenizer or `data.loss_on` can be detected.
    """
    if metric.kind not in (*LOSS_METRICS, ACCURACY.name):
        return False
    has_rows = ours.rows and theirs.rows
    # A pair has the weight 1 however many tokens it has, which hides truncation and the tokenizer.
    is_by_pair = ours.has_pairs and metric.kind != BITS_PER_BYTE.name
    if (
        is_by_pair
        and ours.length
        and theirs.length
        and ours.length.truncates_otherwise(theirs.length)
    ):
        return True
    weights_count_tokens = has_rows and not ours.has_pairs
    other_tokenizer = _known_to_differ(ours.tokenizer_hash, theirs.tokenizer_hash)
    if metric.kind == LOSS.name and other_tokenizer and not weights_count_tokens:
        return True
    if not has_rows:
        return metric.kind in LOSS_METRICS and _known_to_differ(ours.loss_on, theirs.loss_on)
    our_weights, their_weights = _row_weights(ours), _row_weights(theirs)
    if metric.kind == BITS_PER_BYTE.name:
        slack = _FIRST_TOKEN_BYTES * len(our_weights) if other_tokenizer else 0
        totals = sum(our_weights), sum(their_weights)
        return not math.isclose(*totals, rel_tol=_BYTE_COUNT_TOLERANCE, abs_tol=slack)
    return our_weights != their_weights


def _have_other_contexts(metric: Metric, ours: Measurement, theirs: Measurement) -> bool:
    """Returns whether two losses on plain text predict their tokens from different contexts.

    A text that is split loses no token, so the counts of tokens do not show it.
    """
    if metric.kind not in LOSS_METRICS or not (ours.length and theirs.length):
        return False
    return ours.length.gives_other_context(theirs.length)


def _row_weights(side: Measurement) -> list[float]:
    """Returns what each held-out row counts for in the score: its tokens, bytes or pairs."""
    return [weight for _, weight in side.rows[0]]
