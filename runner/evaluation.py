"""What `eval` reports: runs and their bases on any data, compared row by row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import runner.system.preload  # noqa: F401
from runner.config.objective_settings import scores_that_differ
from runner.config.schema import Hardware
from runner.export.rebuild import make_loadable, merge
from runner.model.loader import hardware_for
from runner.scoring.eval_request import EvalRequest
from runner.scoring.finished_runs import Job, Scored
from runner.scoring.intervals import (
    SIGNIFICANT,
    covers_the_same,
    intervals_of,
    p_value,
    scores_of,
    too_few,
)
from runner.scoring.metrics import LOSS, metric_named


@dataclass
class Result:
    case: EvalRequest
    is_base: bool
    scored: Scored
    p_values: dict[str, dict[str, float]] = field(default_factory=dict)
    """Against `base` and the first run, by score."""

    @property
    def label(self) -> str:
        return "base" if self.is_base else self.case.run.id

    def as_json(self) -> dict[str, Any]:
        recipe, rows = self.case.recipe, self.scored.rows
        scores = scores_of(rows, recipe.scorers)
        losses = {name: scores[name] for name in list(scores)[:2] if LOSS.name in scores}
        per_token = losses and self.case.sets[0].scan.kind == "answers"
        return {
            "kind": "base" if self.is_base else "run",
            "id": None if self.is_base else self.case.run.id,
            "name": (recipe.model.source or [""])[0] if self.is_base else recipe.name,
            "examples": self.scored.examples,
            **losses,
            **({"perplexity": math.exp(min(scores[LOSS.name], 700))} if per_token else {}),
            **scores,
            "intervals": intervals_of(rows, recipe.scorers),
            "p_values": self.p_values,
        }

    def differs_only_in_seed(self, other: "Result") -> bool:
        ours, theirs = (each.case.run.identity for each in (self, other))
        return bool(
            ours and theirs and not other.is_base and ours | {"seed": 0} == theirs | {"seed": 0}
        )

    def verdicts_against(self, other: "Result") -> Iterator[str]:
        if self.differs_only_in_seed(other):
            yield "they differ only in their seed, so the gap between them is noise"
            return
        ours, theirs, names = self.as_json(), other.as_json(), dict[str, list[str]]()
        for name, chance in self.p_values[other.label].items():
            metric = metric_named(name, self.case.recipe.scorers)
            verdict = "better" if metric.cost(ours[name] - theirs[name]) < 0 else "worse"
            verdict = verdict if chance < SIGNIFICANT else "cannot be told apart"
            names.setdefault(verdict, []).append(name)
        few = too_few(self.scored.examples) * (list(names) == ["cannot be told apart"])
        yield from (f"{verdict} in {', '.join(each)}{few}" for verdict, each in names.items())
        if not names:
            yield "they were scored on different rows or tokens; see data.eval and data.loss_on"

    def compare_with(self, other: "Result") -> None:
        """On the sets that have the same rows. Seeds are not tested, as their gap is noise."""
        if self.differs_only_in_seed(other):
            return
        digests = {each.name: each.digest for each in other.case.sets}
        same = {each.name for each in self.case.sets if each.digest == digests.get(each.name)}
        unlike = scores_that_differ(
            [each.case.recipe.objective.model_dump() for each in (self, other)]
        )
        plain = {each.name for each in self.case.sets if each.scan.kind == "answers"}
        found = self.p_values[other.label] = {}
        for name, rows in self.scored.rows.items():
            metric = metric_named(name, self.case.recipe.scorers)
            theirs = other.scored.rows.get(name) if name.rpartition("/")[0] in same else None
            if name.rpartition("/")[2] in unlike and name.rpartition("/")[0] not in plain:
                continue
            if theirs and metric.ranks_runs and covers_the_same(metric, rows, theirs):
                found[name] = p_value(metric, [rows], [theirs])


def _hardware_of(case: EvalRequest) -> Hardware:
    """In 16 bits, the micro-batches and the threads move a score, so they are those of training."""
    recipe = case.run.recipe
    trained, here = recipe.hardware, hardware_for(recipe, case.hardware)
    if here.precision == "fp32" or here.device != trained.device:
        return here
    as_trained = trained.model_dump(include={"threads", "padded"})
    as_trained["tokens_per_pass"] = case.run.summary.tokens_per_pass
    return hardware_for(recipe, as_trained | case.hardware)


def evaluate(
    cases: list[EvalRequest], wants_predictions: bool
) -> Iterator[tuple[Result, list[Result]]]:
    """Each result, with those that it is compared with. A base that runs share is scored once."""
    bases: dict[str, Result] = {}
    first: list[Result] = []
    for case in cases:
        make_loadable(case.run)
        recipe, hardware = case.recipe, _hardware_of(case)
        if hardware.precision != "fp32" and recipe.merge and recipe.scorers:
            merge(case.run)  # Its stored scores are of model/, which `clean` may have removed.
        job = Job(case.run, recipe, case.sets, hardware, wants_predictions=wants_predictions)
        key = str(case.run.summary.lineage and case.run.summary.lineage.base_revision)
        key += recipe.model_dump_json(include={"model", "data", "metrics", "objective"})
        key += hardware.model_dump_json()
        if recipe.model.source and key not in bases:
            bases[key] = Result(case, True, job.score(of_base=True))
            yield bases[key], []
        result, others = (
            Result(case, False, job.score(of_base=False)),
            [*filter(None, [bases.get(key)]), *first],
        )
        for other in others:
            result.compare_with(other)
        first = first or [result]
        yield result, others
