"""Finds how two runs differ in their settings, their data and their scores, for `diff`."""

from pathlib import PurePath
from typing import Any

from runner.config.migrations import REVISION, revision_of
from runner.runs.folder import Run
from runner.runs.identity import SCORING
from runner.runs.summary import Lineage
from runner.scoring.comparison import Verdict, compare
from runner.scoring.metrics import Metric, metric_named
from runner.sweeps.data_caveats import trial_with_overlap
from runner.sweeps.trial_results import Trial, canonical

Json = dict[str, Any]
COUNTED_BY_CONTENT = ("data.train", "data.eval", "model.source", "data.template", "vocab.tokens",
                      "data.schema", "train.init_from")  # fmt: skip
_DIGITS_SHOWN = 12


def _differing(first: Json, second: Json) -> dict[str, list[Any]]:
    """Returns the two values of each key on which the mappings differ."""
    both = {key: [first.get(key), second.get(key)] for key in first | second}
    return {key: pair for key, pair in both.items() if canonical(pair[0]) != canonical(pair[1])}


def short_digest(digest: str | None) -> str | None:
    return digest and digest[:_DIGITS_SHOWN]


def _shown_settings(trial: Trial) -> Json:
    """Returns the settings that decide how a run is trained or scored."""
    scoring = {key: value for key, value in trial.settings.items() if key.startswith(SCORING)}
    return trial.deciding_settings | scoring


def _setting_differences(runs: list[Run], trials: list[Trial]) -> dict[str, list[Any]]:
    """Returns the recipe keys on which two runs differ, comparing files by content, not path."""
    first, second = map(_shown_settings, trials)
    differences = _differing(first, second)
    first_identity, second_identity = (run.identity for run in runs)
    if first_identity is None or second_identity is None:
        return differences

    in_id = _differing(first_identity, second_identity)
    for section in COUNTED_BY_CONTENT:
        keys = [key for key in differences if f"{key}.".startswith(f"{section}.")]
        if section not in in_id:
            for key in keys:
                del differences[key]
        elif not keys:
            edited = f"{second.get(section)}, with other contents"
            differences[section] = [first.get(section), edited]
    user_code = {
        key: list(map(short_digest, pair)) for key, pair in in_id.items() if "code of " in key
    }
    revisions = _differing(
        {REVISION: revision_of(first_identity)}, {REVISION: revision_of(second_identity)}
    )
    return differences | user_code | revisions


def _data_facts(trial: Trial, other: Trial) -> Json:
    """Returns a run's data files and row counts, without files that the other run also read."""
    summary = trial.summary
    lineage = summary.lineage or Lineage()
    shared = (other.summary.lineage or Lineage()).data_hashes.values()
    files = {
        f"file {PurePath(file).name}": short_digest(digest)
        for file, digest in lineage.data_hashes.items()
        if digest not in shared
    }
    counts = summary.data.model_dump(exclude={"formats", "parts_left_out"}) if summary.data else {}
    return {
        **files,
        **counts,
        "train_examples": summary.train_examples,
        "eval_examples": summary.eval_examples,
        **{f"overlap {name}".strip(): rows for name, rows in summary.overlap.items()},
        "held_out_hash": short_digest(lineage.held_out_hash),
        "tokenizer_hash": short_digest(lineage.tokenizer_hash),
    }


def _other_facts(trial: Trial) -> Json:
    lineage = trial.summary.lineage or Lineage()
    git = {"git_commit": short_digest(lineage.git_commit), "git_dirty": lineage.git_dirty}
    return trial.summary.model_dump(include={"status", "steps"}) | git | lineage.library_versions


def _score_difference(metric: Metric, first: Trial, second: Trial) -> Json:
    """Returns the two runs' values and intervals in one metric, with the verdict on their gap."""
    comparison = compare(metric, first.measurement(metric), second.measurement(metric))
    if comparison.verdict is Verdict.BETTER:
        verdict = f"{first.summary.id} is better"
    elif comparison.verdict is Verdict.WORSE:
        verdict = f"{second.summary.id} is better"
    elif comparison.verdict is Verdict.SEED_ONLY:
        verdict = "not compared: only the seed differs, so the gap is noise"
    elif comparison.verdict is Verdict.UNTESTED:
        verdict = "not compared: no scores by row; see `eval`"
    else:
        verdict = comparison.text
    return {
        "values": [trial.summary.scores.get(metric.name) for trial in (first, second)],
        "intervals": [trial.summary.intervals.get(metric.name) for trial in (first, second)],
        "p_value": comparison.p_value,
        "verdict": verdict,
    }


def difference(first: Run, second: Run) -> Json:
    """Returns how two runs differ, as `diff --json` prints it, with each value as a pair.

    It uses only what the runs have stored, and loads no model.
    """
    one, other = trial_with_overlap(first), trial_with_overlap(second)
    scorers = first.stored_recipe.scorers
    return {
        "runs": [first.id, second.id],
        "settings": _setting_differences([first, second], [one, other]),
        "data": _differing(_data_facts(one, other), _data_facts(other, one)),
        "other": _differing(_other_facts(one), _other_facts(other)),
        "scores": {
            name: _score_difference(metric_named(name, scorers), one, other)
            for name in one.summary.scores | other.summary.scores
        },
    }
