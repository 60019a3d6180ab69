"""Chooses the metric that ranks a set of trials, and explains why they cannot be ranked by one."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.config.overrides import spell_for
from runner.config.scores import REWARD, Entry, ScoreName, name_of
from runner.errors import UserError
from runner.scoring.comparison import Measurement, Obstacle, obstacle_among
from runner.scoring.metrics import (
    ACCURACY,
    BITS_PER_BYTE,
    LOSS,
    LOSS_METRICS,
    Metric,
    metric_named,
)
from runner.sweeps.trial_results import Trial

_MOST_ALTERNATIVES = 3
_MOST_RUNS_IN_A_COMMAND = 8


def has_many_tokenizers(trials: Sequence[Trial]) -> bool:
    """Returns whether the finished and paused trials with scores use more than one tokenizer."""
    hashes = {
        summary.lineage.tokenizer_hash
        for summary in (trial.summary for trial in trials)
        if summary.status in ("finished", "paused") and summary.scores and summary.lineage
    }
    return len(hashes) > 1


def default_metric(trials: Sequence[Trial]) -> Metric:
    """Returns the metric that `sweep.metric=auto` stands for among these trials.

    That is the reward under GRPO, and otherwise the loss. Where tokenizers or the objectives'
    settings differ, it is preference accuracy on pairs and bits per byte on other rows.
    """
    objectives = [objective for trial in trials if (objective := trial.objective)]
    kinds = {objective["kind"] for objective in objectives}
    if kinds == {"grpo"}:
        return metric_named(REWARD)
    many_tokenizers = has_many_tokenizers(trials)
    if kinds and not kinds & {"sft", "grpo"}:
        losses = [Measurement(has_pairs=True, objective=objective) for objective in objectives]
        if many_tokenizers or obstacle_among(LOSS, losses):
            return ACCURACY
    return BITS_PER_BYTE if many_tokenizers else LOSS


def choose_metric(trials: Sequence[Trial], name: str) -> Metric:
    """Returns the metric of that name, or the default for `auto`. Refuses a name no trial knows."""
    if name == "auto":
        return default_metric(trials)
    entries: list[Entry] = []
    for trial in trials:
        entries += trial.settings.get("objective.rewards") or []
        entries += trial.settings.get("metrics") or []
    known = dict.fromkeys([*LOSS_METRICS, *map(name_of, entries), *_score_names(trials)])
    if name not in known and ScoreName.parse(name).metric not in known:
        raise UserError(f"Cannot rank by {name}; choose auto, {' or '.join(known)}.")
    return metric_named(name, entries)


def _score_names(trials: Sequence[Trial]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.summary.scores))


def _scored(trials: Sequence[Trial], metric: Metric) -> list[Trial]:
    return [trial for trial in trials if trial.score(metric) is not None]


def obstacle_to_ranking(trials: Sequence[Trial], metric: Metric) -> Obstacle | None:
    """Returns why the trials that have a score in this metric cannot be ranked by it, or None."""
    return obstacle_among(metric, [trial.measurement(metric) for trial in _scored(trials, metric)])


def why_not_ranked(trials: Sequence[Trial], metric: Metric) -> str | None:
    """Returns None if the metric can rank the trials, or else a message on why not and what can."""
    obstacle = obstacle_to_ranking(trials, metric)
    if obstacle is None:
        return None
    scored = _scored(trials, metric)
    alternatives = []
    for name in _score_names(scored):
        other = choose_metric(scored, name)
        if len(_scored(scored, other)) == len(scored) and not obstacle_to_ranking(scored, other):
            alternatives.append(other)
    alternatives.sort(key=lambda other: other.kind in LOSS_METRICS)
    names = [other.name for other in alternatives[:_MOST_ALTERNATIVES]]
    has_answers = any(trial.summary.data and trial.summary.data.template for trial in scored)
    may_have_answers = has_answers or not all(trial.summary.data for trial in scored)
    reason = explain(obstacle, metric, names, has_many_tokenizers(scored), may_have_answers)
    if obstacle in (Obstacle.OTHER_TOKENS, Obstacle.OTHER_CONTEXT):
        return " ".join([reason, *_advice_to_score_alike(scored, metric)])
    return reason


def _common_data_settings(trials: Sequence[Trial], metric: Metric) -> list[str]:
    """Returns the overrides under which `eval` scores these runs on the same tokens."""
    overrides = []
    limits = {trial.summary.data.max_length for trial in trials if trial.summary.data}
    lengths = [trial.measurement(metric).length for trial in trials]
    drops_rows = any(
        trial.summary.data and trial.summary.data.rows_dropped_too_long for trial in trials
    )
    is_limited = drops_rows or any(length and length.has_effect for length in lengths)
    limits_differ = len(limits) > 1 or len({length and length.limit for length in lengths}) > 1
    if limits and limits_differ and is_limited:
        bases = {str(trial.settings.get("model.source")) for trial in trials}
        # The largest limit keeps the most text, but another model's context may be shorter.
        is_one_model = len(bases) == 1 and trials[0].settings.get("model.source")
        overrides.append(f"data.max_length={max(limits) if is_one_model else min(limits)}")
    for key in ("data.blocks", "data.too_long", "data.loss_on"):
        values = [trial.settings.get(key) for trial in trials]
        if len(set(values)) > 1:
            value = {"data.blocks": False, "data.too_long": "split"}.get(key, values[0])
            overrides.append(f"{key}={spell_for(key, value)}")
    return overrides


def _advice_to_score_alike(trials: Sequence[Trial], metric: Metric) -> Iterator[str]:
    """Yields the `eval` command that compares the runs, if their data settings keep them apart."""
    overrides = _common_data_settings(trials, metric)
    if not overrides:
        return
    if any(trial.summary.status != "finished" for trial in trials):
        command = shlex.join(["eval", "RUN", "RUN", *overrides])
        yield f"Once sweep=grid has finished the runs, `{command}` scores them alike."
        return
    shown = trials[:_MOST_RUNS_IN_A_COMMAND]
    command = shlex.join(["python", "-m", "runner", "eval", *map(_reference, shown), *overrides])
    runs = "them" if len(shown) == len(trials) else f"the first {len(shown)}"
    yield f"To score {runs} alike, type `{command}`."


def _reference(trial: Trial) -> str:
    """Returns the run's id if a command finds it by that, and otherwise its folder."""
    folder = Path(trial.summary.path or "")
    is_found_by_id = folder.parent.parent == Path("outputs").absolute()
    return str(trial.summary.id if is_found_by_id else folder)


def explain(
    obstacle: Obstacle,
    metric: Metric,
    alternatives: Sequence[str],
    many_tokenizers: bool = False,
    may_have_answers: bool = True,
) -> str:
    """Returns a message on what keeps runs from being ranked by a metric, and what to do instead.

    `alternatives` are the names of scores that the same runs can be ranked by.
    """
    if obstacle is Obstacle.OTHER_ROWS:
        reason = (
            "The runs were scored on different held-out data, so their scores cannot be compared. "
            "Give them the same data.eval, and the same data.columns and data.transform."
        )
    elif obstacle is Obstacle.OTHER_OBJECTIVE:
        reason = f"The runs' objectives give {metric.name} different meanings."
    elif obstacle is Obstacle.OTHER_DEFINITION:
        reason = (
            f"The runs' {metric.name} was computed with different args, or by releases that define "
            "it differently. Training a finished run again, with recipe=RUN, scores it anew."
        )
    elif obstacle is Obstacle.NO_DIRECTION:
        reason = f"No run is better or worse than another in {metric.name}."
    elif obstacle is Obstacle.OTHER_CONTEXT:
        reason = (
            "The runs split the held-out text at different places, so their tokens have different "
            f"contexts, which by itself changes {metric.name}. data.max_length and data.blocks "
            "decide that."
        )
    elif many_tokenizers and metric.kind == LOSS.name:
        reason = "The runs use different tokenizers, so their losses per token cannot be compared."
    else:
        reason = (
            f"The runs' {metric.name} is taken over different tokens of the held-out rows, so it "
            "cannot be compared. data.max_length, data.loss_on and the template decide which "
            "tokens count."
        )
    if alternatives:
        choices = " or ".join(alternatives)
        return f"{reason} Rank them by {choices}, with sweep.metric or report --metric."
    if obstacle in (Obstacle.OTHER_ROWS, Obstacle.OTHER_DEFINITION) or not may_have_answers:
        return reason
    advice = "If the rows have answers, rank them by a metric such as sweep.metric=token_f1."
    return f"{reason} {advice}"
