"""What `diff` shows: how two runs differ in their settings, their data and their scores."""

from pathlib import PurePath
from typing import Any

from runner.config.migrations import REVISION, revision_of
from runner.config.objective_settings import scores_that_differ
from runner.runs.folder import Run
from runner.runs.identity import SCORING
from runner.runs.summary import Lineage
from runner.scoring.intervals import SIGNIFICANT, covers_the_same, p_value, too_few
from runner.scoring.metrics import metric_named
from runner.sweeps.trial_results import Trial, apart_from_seed, canonical, trial_of

Json = dict[str, Any]
_BY_CONTENT = ("data.train", "data.eval", "model.source", "data.template", "vocab.tokens",
               "train.init_from")  # fmt: skip


def _pairs(one: Json, other: Json) -> dict[str, list[Any]]:
    both = {key: [one.get(key), other.get(key)] for key in one | other}
    return {key: pair for key, pair in both.items() if canonical(pair[0]) != canonical(pair[1])}


def _settings(runs: list[Run], trials: list[Trial]) -> dict[str, list[Any]]:
    """A file counts by what it holds, as it does in the id."""
    first, second = (
        each.deciding_settings | {k: x for k, x in each.settings.items() if k.startswith(SCORING)}
        for each in trials
    )
    found, hashed = _pairs(first, second), [run.identity for run in runs]
    if hashed[0] is None or hashed[1] is None:
        return found
    in_id = _pairs(hashed[0], hashed[1])
    for key in _BY_CONTENT:
        if key not in in_id:
            found = {k: pair for k, pair in found.items() if not f"{k}.".startswith(f"{key}.")}
        elif not any(f"{k}.".startswith(f"{key}.") for k in found):
            found[key] = [first.get(key), f"{second.get(key)}, with other contents"]
    own_code = {k: [x and x[:12] for x in pair] for k, pair in in_id.items() if "code of " in k}
    revisions = _pairs(*({REVISION: revision_of(each or {})} for each in hashed))
    return found | own_code | revisions


def _data(trial: Trial, other: Trial) -> Json:
    """A file that the other run has too, under any name, is left out."""
    summary, lineage = trial.summary, trial.summary.lineage or Lineage()
    shared = (other.summary.lineage or Lineage()).data_hashes.values()
    files = {PurePath(f).name: x[:12] for f, x in lineage.data_hashes.items() if x not in shared}
    counts = summary.data.model_dump(exclude={"formats", "parts_left_out"}) if summary.data else {}
    return {
        **{f"file {name}": digest for name, digest in files.items()},
        **counts,
        "train_examples": summary.train_examples,
        "eval_examples": summary.eval_examples,
        "held_out_hash": lineage.held_out_hash and lineage.held_out_hash[:12],
        "tokenizer_hash": lineage.tokenizer_hash and lineage.tokenizer_hash[:12],
    }


def _why_not_compared(name: str, runs: list[Run], trials: list[Trial]) -> str | None:
    recipes, (held_out, _, kind) = [run.stored_recipe for run in runs], name.rpartition("/")
    metric, stored = metric_named(name, recipes[0].scorers), [each.row_scores for each in trials]
    rows = [each.rows.get(name) for each in stored]
    lineages = [each.summary.lineage or Lineage() for each in trials]
    sets = [each.sets.get(held_out) for each in stored]
    if not all(sets):
        sets = [each.held_out_hash for each in lineages]
    if any(name not in each.summary.scores for each in trials):
        return "only one has it"
    if sets[0] != sets[1]:
        return "on different rows"
    if kind in scores_that_differ(each.objective.model_dump() for each in recipes):
        return "under different objectives"
    if not (rows[0] and rows[1]):
        return "no scores by row; see `eval`"
    if len(rows[0]) != len(rows[1]) or not covers_the_same(metric, rows[0], rows[1]):
        return "over different tokens"
    if not metric.ranks_runs:
        return "not one to rank by"
    seeds_only = runs[0] != runs[1] and apart_from_seed(trials[0]) == apart_from_seed(trials[1])
    return "only the seed differs, so the gap is noise" if seeds_only else None


def _score(name: str, runs: list[Run], trials: list[Trial]) -> Json:
    values = [each.summary.scores.get(name) for each in trials]
    found: Json = {
        "values": values,
        "intervals": [each.summary.intervals.get(name) for each in trials],
        "p_value": None,
    }
    if reason := _why_not_compared(name, runs, trials):
        return found | {"verdict": f"not compared: {reason}"}
    metric = metric_named(name, runs[0].stored_recipe.scorers)
    first, second = ([each.row_scores.rows[name]] for each in trials)
    better = min(trials, key=lambda each: metric.cost(each.summary.scores[name])).summary.id
    chance = p_value(metric, first, second)
    tie = "cannot be told apart" + too_few(len(first[0]))
    verdict = f"{better} is better" if chance < SIGNIFICANT else tie
    return found | {"p_value": chance, "verdict": verdict}


def difference(first: Run, second: Run) -> Json:
    """From what the runs have stored; no model is loaded. Each value is a pair."""
    runs = [first, second]
    trials = list(map(trial_of, runs))
    names = dict.fromkeys(name for each in trials for name in each.summary.scores)
    one, other = (
        each.summary.model_dump(include={"status", "steps"})
        | (each.summary.lineage or Lineage()).library_versions
        for each in trials
    )
    return {
        "runs": [first.id, second.id],
        "settings": _settings(runs, trials),
        "data": _pairs(_data(*trials), _data(*reversed(trials))),
        "other": _pairs(one, other),
        "scores": {name: _score(name, runs, trials) for name in names},
    }
