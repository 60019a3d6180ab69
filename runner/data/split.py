"""Decides which rows are held out, and which rows must stay on one side of that split."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from runner.config.schema import Data
from runner.data.files.records import Note
from runner.data.row_hashes import Wordings, as_held_out, combined, text_digest
from runner.data.survey import (
    HELD_OUT,
    LEFT_OUT,
    TRAINED,
    UNDECIDED,
    Survey,
    windows_trained_before,
)
from runner.errors import UserError
from runner.system.console import count

# `data.max_held_out=auto` allows this many rows and this much text. It always leaves room for
# enough independent groups of rows to give a score an interval.
_AUTO_ROWS = 1000
_AUTO_CHARACTERS = 1_000_000
_AUTO_GROUPS = 20
_NEARLY_ALL = 0.8
"""A prompt that more than this share of the rows have cannot be kept on one side."""
_FREQUENT = 0.15
"""A prompt with more than this share of the rows is far too large for a held-out tenth."""
_FEW_HELD_OUT_PROMPTS = 5


def is_common(hashes: np.ndarray) -> np.ndarray:
    """Returns whether each hash is one that nearly all of the rows have."""
    if len(hashes) < 2:
        return np.zeros(len(hashes), bool)
    middle = len(hashes) // 2
    is_median = hashes == np.partition(hashes, middle)[middle]  # A majority has the median.
    return is_median & (is_median.mean() > _NEARLY_ALL)


def is_one_of_few(hashes: np.ndarray) -> np.ndarray:
    """Returns whether each hash is one of a few frequent ones that nearly all of the rows have.

    No split by such prompts is possible: holding one out would take far too many rows, and holding
    none out would score the model on an untypical remainder.
    """
    is_frequent = np.zeros(len(hashes), bool)
    if len(hashes) < 2:
        return is_frequent
    too_few = max(1, int(_FREQUENT * len(hashes)))
    # In sorted order, a hash that more rows than that have must stand at one of these places.
    places = np.arange(0, len(hashes), too_few)
    for candidate in np.unique(np.partition(hashes, places)[places]):
        is_candidate = hashes == candidate
        if is_candidate.sum() > too_few:
            is_frequent |= is_candidate
    return is_frequent & (is_frequent.mean() > _NEARLY_ALL)


def prompt_hashes(
    wordings: Wordings, is_shared: Callable[[np.ndarray], np.ndarray] = is_one_of_few
) -> np.ndarray:
    """Returns a hash for each row, which is equal for rows that open with the same prompt.

    Rows for which `is_shared` finds too few prompts are told apart by their whole prompts, and if
    these are too few as well, by their answers.
    """
    hashes = wordings.opening
    for finer in (wordings.prompt, wordings.example):
        shared = is_shared(hashes)
        if not shared.any():
            break
        hashes = np.where(shared, finer, hashes)
    return hashes


def related_rows(
    prompts: np.ndarray, groups: np.ndarray, note: Note = lambda text: None
) -> np.ndarray:
    """Returns a label for each row, which is equal for rows that prompts or groups connect.

    `groups` has the hash of each row's group, or 0. If shared prompts connect nearly all groups
    with each other, the groups alone count.
    """
    has_group = groups != 0
    if not has_group.any():
        return prompts
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups = np.where(has_group, groups, prompts)
    nodes, ends = np.unique(np.concatenate([prompts, groups]), return_inverse=True)
    edges = np.ones(len(prompts), bool), tuple(ends.reshape(2, -1))
    _, components = connected_components(coo_array(edges, (len(nodes),) * 2), directed=False)
    labels = components[ends[: len(prompts)]]
    if is_common(labels).any() and not is_common(groups).any():
        note(
            "Shared prompts connect nearly all groups of data.group_by or data.transform, so the "
            "rows are split by group alone."
        )
        return groups
    return labels


def _seeded(hashes: np.ndarray, seed: int) -> np.ndarray:
    keys = (text_digest(f"{seed} {value}") for value in hashes.data)
    return np.fromiter(keys, np.uint64, len(hashes))


@dataclass
class Split:
    """The side of each usable row, with what the user should know about how it was decided."""

    sides: np.ndarray
    notes: list[str] = field(default_factory=list)
    stages_trained_all: bool = False
    """Whether nothing is held out because earlier stages have trained on all that could be."""


@dataclass(frozen=True)
class _Candidates:
    """The rows that `data.holdout` chooses from, with a value for each of them in every array."""

    labels: np.ndarray
    """Rows with equal labels stay on one side."""
    places: np.ndarray
    """The hash from which the row's place in the split follows."""
    was_trained: np.ndarray
    """Whether an earlier stage has trained on the row's prompt."""
    was_held_out: np.ndarray
    """Whether an earlier stage has held the row's prompt out."""


def _by_row(survey: Survey, rows: np.ndarray, data: Data) -> _Candidates:
    """Keeps only copies together, and the pairs or GRPO rows of one prompt, or else each group."""
    places = survey["group" if data.group_by else "place"][rows]
    never = np.zeros(len(places), bool)
    return _Candidates(places, places, never, never)


def _by_prompt(
    survey: Survey, rows: np.ndarray, data: Data, trained_before: np.ndarray, notes: list[str]
) -> _Candidates:
    """Keeps the rows of one opening prompt together, and adds to `notes` where it cannot."""
    wordings = survey.wordings()
    if not rows.all():
        wordings = wordings[rows]
    prompts = prompt_hashes(wordings)
    was_trained = np.isin(prompts, trained_before)
    was_held_out = np.isin(as_held_out(prompts), trained_before)
    is_split_by_row = is_one_of_few(wordings.opening)
    few_prompts = len(np.unique(wordings.opening[is_split_by_row]))
    del wordings
    if data.group_by:
        places = survey["group"][rows]
        labels = related_rows(prompts, places, notes.append)
        return _Candidates(labels, places, was_trained, was_held_out)
    places = survey["place"][rows]
    if is_split_by_row.any():
        places[is_split_by_row] = survey["content"][rows][is_split_by_row]
        opening = "the same prompt" if few_prompts == 1 else f"one of only {few_prompts} prompts"
        notes.append(
            f"{is_split_by_row.sum():,} of {len(places):,} rows open with {opening}, so they "
            "cannot be split by prompt, and are split by row."
        )
    labels = related_rows(prompts, survey["group"][rows], notes.append)
    return _Candidates(labels, places, was_trained, was_held_out)


def _most_held_out(characters: np.ndarray, groups: int, data: Data) -> float:
    """Returns the most rows that may be held out, of rows that form this many groups."""
    if data.max_held_out != "auto":
        return data.max_held_out or math.inf
    by_text = _AUTO_CHARACTERS // max(characters.mean(), 1)
    return max(min(_AUTO_ROWS, by_text), _AUTO_GROUPS * len(characters) / groups)


def _choose_groups(
    sizes: np.ndarray, is_free: np.ndarray, target: float, most: float
) -> np.ndarray:
    """Returns the indices of the first groups that are free and add up to about `target` rows.

    The groups are in the order of preference. At least one is left for training.
    """
    chosen = np.flatnonzero(is_free & (sizes <= most))[: len(sizes) - 1]
    totals = sizes[chosen].cumsum()
    totals = totals[totals <= most]
    return chosen[: np.abs(totals - target).argmin() + 1] if len(totals) else chosen


def _largest_group_needed(sizes: np.ndarray, target: float) -> float:
    """Returns the size of the largest group to choose from, for a held-out set of `target` rows.

    That is `target`, unless the smaller groups cannot fill even half of the set.
    """
    if sizes[sizes <= target].sum() >= target / 2:
        return max(target, 1)
    return sizes[sizes > target].min(initial=sizes.sum())


def _held_out(candidates: _Candidates, characters: np.ndarray, data: Data) -> np.ndarray:
    """Returns whether each of the candidates is held out.

    Groups are taken in the order of a seeded hash of their content, so reordering the file moves
    no row to the other side.
    """
    order = np.lexsort([candidates.places, candidates.labels])
    labels = candidates.labels[order]
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    del labels
    sizes = np.diff(starts, append=len(order)).astype(np.int32)
    is_free = ~np.logical_or.reduceat(candidates.was_trained[order], starts)
    is_new = is_free & ~np.logical_or.reduceat(candidates.was_held_out[order], starts)
    # Rows that earlier stages held out come first, so that most of the new rows are trained on.
    available = sizes[is_free & ~is_new].sum() + data.holdout * sizes[is_new].sum()
    most = _most_held_out(characters, len(sizes), data)
    target = min(data.holdout * len(order), available, most)
    if data.split_by == "prompt":
        # One very common prompt would make up the whole held-out set, or take most of the rows.
        largest = _largest_group_needed(sizes[is_free], target)
        is_free &= sizes <= min(largest, max(target, len(order) / 2))
    keys = candidates.places[order[starts]]
    del starts
    if not data.group_by:  # A group's hash is seeded already.
        keys = _seeded(keys, data.split_seed)
    by_key = np.lexsort([keys, is_new])
    is_chosen = np.zeros(len(sizes), bool)
    is_chosen[by_key[_choose_groups(sizes[by_key], is_free[by_key], target, most)]] = True
    is_held_out = np.empty(len(order), bool)
    is_held_out[order] = is_chosen.repeat(sizes)
    return is_held_out


def _few_prompts_warnings(labels: np.ndarray, answers: np.ndarray, all_rows: int) -> Iterator[str]:
    """Yields a warning if the held-out rows, given by two hashes each, have very few prompts.

    Mere copies get none, because a split by row would keep them together too.
    """
    rows = len(labels)
    prompts = len(np.unique(labels))
    examples = len(np.unique(combined(labels, answers)))
    if 0 < prompts < _FEW_HELD_OUT_PROMPTS and examples > 2 * prompts:
        yield (
            f"Rows with one prompt stay together, so the held-out set has {rows:,} of the "
            f"{all_rows:,} rows but only {count(prompts, 'prompt')}, and its scores are uncertain. "
            "To score the model on prompts that it is trained on, type data.split_by=row."
        )


def split_rows(survey: Survey, data: Data, trained_before: np.ndarray) -> Split:
    """Decides which of the usable rows are trained on and which are held out.

    `trained_before` has the hashes of what earlier stages have trained on, which is not held out.
    """
    split = Split(survey["side"])
    sides = split.sides
    was_trained = 0
    windows = np.flatnonzero(sides == HELD_OUT)  # Only a series is split already.
    if len(trained_before) and len(windows):
        seen = windows_trained_before(data, trained_before)
        was_trained = seen.sum()
        # Training on a window would give away values that the next ones forecast.
        sides[windows[seen]] = TRAINED if seen.all() else LEFT_OUT
    undecided = sides == UNDECIDED
    sides[undecided] = TRAINED
    if data.holdout and undecided.any():
        if data.split_by == "row":
            candidates = _by_row(survey, undecided, data)
        else:
            candidates = _by_prompt(survey, undecided, data, trained_before, split.notes)
        is_held_out = _held_out(candidates, survey["characters"][undecided], data)
        sides[undecided] = is_held_out
        if data.split_by == "prompt" and not data.group_by:
            labels = candidates.labels[is_held_out]
            answers = survey["answer"][undecided][is_held_out]
            split.notes += _few_prompts_warnings(labels, answers, len(is_held_out))
        was_trained += candidates.was_trained.sum()
    held_out = int((sides == HELD_OUT).sum())
    if was_trained and not held_out:
        split.stages_trained_all = True
    elif was_trained:
        split.notes.append(
            f"An earlier stage has trained on {count(int(was_trained), 'row')} or their prompts, "
            f"so the held-out set has {count(held_out, 'row')} from among the others."
        )
    elif data.holdout and not held_out and isinstance(data.max_held_out, int):
        split.notes.append("data.max_held_out may be too low for rows that must stay together.")
    split.notes += _untrained_source_warnings(data, survey["source"], sides)
    return split


def _untrained_source_warnings(
    data: Data, source_numbers: np.ndarray, sides: np.ndarray
) -> Iterator[str]:
    """Yields a warning for each training source whose rows were all held out.

    That can happen to a small source, as the split ignores which source a row is from. If the
    source has a sampling weight, `UserError` is raised instead.
    """
    for number in np.setdiff1d(source_numbers, source_numbers[sides == TRAINED]).tolist():
        if number < len(data.train) and (sides == TRAINED).any():
            text = (
                f"{data.train[number].path}: the held-out split took all its rows, so none is "
                "trained. Type another data.split_seed, data.holdout=0, or data.eval=FILE."
            )
            if data.train[number].weight:
                raise UserError(text)
            yield text
