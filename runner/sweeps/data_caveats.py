"""Finds what a ranking's settings do not show about its runs' data and base models."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from runner.config.private import hide
from runner.data.scan import scan_data
from runner.errors import RunnerError
from runner.runs.cache import digest_value
from runner.runs.folder import TRAINED_ROWS, Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Lineage
from runner.runs.trust import require_for_transforms
from runner.scoring.sets import held_out_sets, trained_rows_in
from runner.sweeps.trial_results import MAX_ROWS, Trial, trial_of
from runner.system.console import count

_MOST_FILES_NAMED = 3
_Input = tuple[str, str]
"""The name of a run's data or base model, and a digest of its contents."""


def _count_overlap(run: Run) -> dict[str, int] | None:
    """Returns `Summary.overlap` from the run's data, or None if that is not here as it was."""
    recipe = run.recipe
    data = recipe.data
    further = [source for sources in data.also_eval.values() for source in sources]
    read = [*data.train, *(data.eval or [])]
    try:
        require_for_transforms(run, data.transforms)
        if any(source.on_hub for source in [*read, *further]) or changed_files(run, read):
            return None
        trained = scan_data(recipe).trained_hashes
        sets = held_out_sets(recipe)
    except RunnerError:
        return None
    if any(run.row_scores.sets.get(each.name, each.digest) != each.digest for each in sets):
        return None
    return {each.name: rows for each in sets if (rows := trained_rows_in(each, trained))}


def trial_with_overlap(run: Run) -> Trial:
    """Returns the run as a trial, and counts its overlap if an earlier release did not."""
    trial = trial_of(run)
    was_counted = not trial.is_of_earlier_release or (run.path / TRAINED_ROWS).exists()
    if trial.summary.scores and not was_counted:
        overlap = _count_overlap(run)
        trial.is_overlap_known = overlap is not None
        trial.summary.overlap = overlap or {}
    return trial


def _data_of(lineage: Lineage) -> _Input:
    names = [PurePath(file).name for file in lineage.data_hashes]
    if len(names) > _MOST_FILES_NAMED:
        names[_MOST_FILES_NAMED:] = [f"and {len(names) - _MOST_FILES_NAMED} more"]
    return ", ".join(names), digest_value(sorted(lineage.data_hashes.values()))


def _base_of(lineage: Lineage) -> _Input:
    name = lineage.base_run or lineage.base_model or "none"
    return name, digest_value(lineage.base_revision)


_INPUTS: dict[str, tuple[str, Callable[[Lineage], _Input]]] = {
    "data": ("data.train", _data_of),
    "base model": ("model.source", _base_of),
}


def unlabelled_inputs(trials: Sequence[Trial], keys: Sequence[str]) -> dict[str, list[str]]:
    """Returns each trial's `data` and `base model`, if they differ and `keys` do not show that.

    A name that stands for different contents is followed by their digest.
    """
    found = {}
    for title, (key, describe) in _INPUTS.items():
        inputs = [describe(trial.summary.lineage or Lineage()) for trial in trials]
        labels = [str(trial.value(key)) if key in keys else "" for trial in trials]
        labelled = {(label, digest) for label, (_, digest) in zip(labels, inputs, strict=True)}
        if len(labelled) == len(set(labels)):
            continue
        names_suffice = len(set(inputs)) == len({name for name, _ in inputs})
        found[title] = [
            hide(trial.private, name if names_suffice else f"{name} ({digest[:6]})")
            for trial, (name, digest) in zip(trials, inputs, strict=True)
        ]
    return found


def overlap_notes(trials: Sequence[Trial]) -> Iterator[str]:
    """Yields a note for each held-out set that has rows whose prompts some run trained on."""
    overlaps = [trial.summary.overlap for trial in trials]
    for name in dict.fromkeys(name for overlap in overlaps for name in overlap):
        counts = [overlap.get(name, 0) for overlap in overlaps]
        if max(counts):
            rows = ("" if min(counts) == max(counts) else "Up to ") + count(max(counts), "row")
            held_out = f"the set {name}" if name else "the held-out set"
            yield f"{rows} of {held_out} had a prompt that was trained on, which flatters scores."
    if unknown := sum(not trial.is_overlap_known for trial in trials):
        yield (
            f"For {count(unknown, 'run')} of an earlier release, it is not known whether held-out "
            "prompts were trained on, as the data is not here as it was."
        )


def max_rows_notes(trials: Sequence[Trial]) -> Iterator[str]:
    """Yields a note if `data.max_rows` is above the number of rows, which looks like a plateau."""
    if idle := [trial for trial in trials if trial.has_idle_max_rows]:
        limits = ",".join(map(str, sorted({trial.settings[MAX_ROWS] for trial in idle})))
        rows = " or ".join(f"{rows:,}" for rows in sorted({each.train_rows or 0 for each in idle}))
        yield (
            f"{MAX_ROWS}={limits} is more than the data's training rows, of which there are "
            f"{rows}, so the scores say nothing about more rows than that."
        )
