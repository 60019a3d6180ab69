"""Scores runs, their bases and other models on any data, and compares them by row, for `eval`.

Torch is imported only when a model is loaded here, so a model at an endpoint is scored without it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from runner.config.schema import Hardware
from runner.data.scan import trained_by
from runner.export.rebuild import make_loadable, merge
from runner.runs.folder import Run
from runner.runs.summary import Lineage, RowScores, Summary
from runner.scoring.comparison import (
    Comparison,
    Measurement,
    Obstacle,
    Verdict,
    compare,
    experiment_of,
)
from runner.scoring.eval_request import EvalRequest
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.intervals import Intervals, has_score, score, scores_of, set_intervals
from runner.scoring.metrics import LOSS, Metric, metric_named
from runner.scoring.prompted_scores import PromptedRequest
from runner.scoring.scored_length import ScoredLength
from runner.scoring.scored_model import Scored, answer_records
from runner.scoring.sets import trained_rows_in

if TYPE_CHECKING:
    from runner.scoring.finished_runs import ScoringJob

Case = EvalRequest | PromptedRequest


@dataclass
class Result:
    """The scores that `eval` took of one model: a run, a run's base or any other model."""

    case: Case
    """The run or the model, with the data and the metrics that it was scored on."""
    is_base: bool
    scored: Scored
    comparisons: dict[str, dict[str, Comparison]] = field(default_factory=dict)
    """The comparisons with the base model and with the first run given to `eval`.

    They are keyed by the other result's label, and then by the score's name.
    """

    @property
    def run(self) -> Run | None:
        """The run whose trained model was scored, or None for any other model."""
        return self.case.run if isinstance(self.case, EvalRequest) and not self.is_base else None

    @property
    def label(self) -> str:
        if isinstance(self.case, PromptedRequest):
            return self.case.model.label
        return "base" if self.is_base else self.case.run.id

    @property
    def _identity(self) -> dict[str, Any]:
        """The fields of a JSON row that say which model was scored."""
        if isinstance(self.case, PromptedRequest):
            return {"kind": "model", "id": None, "name": self.case.model.name}
        recipe = self.case.recipe
        if self.is_base:
            return {"kind": "base", "id": None, "name": (recipe.model.source or [""])[0]}
        return {"kind": "run", "id": self.case.run.id, "name": recipe.name}

    @cached_property
    def _grouping(self) -> RowScores:
        grouping = RowScores()
        for held_out in self.case.sets:
            held_out.describe_in(grouping)
        return grouping

    @property
    def p_values(self) -> dict[str, dict[str, float]]:
        """Returns the p-value of each tested comparison, by the other model's label and score name.

        A run that differs from this one only in its seed is left out, because the gap is noise.
        """
        return {
            label: {name: gap.p_value for name, gap in by_score.items() if gap.p_value is not None}
            for label, by_score in self.comparisons.items()
            if not _differ_only_in_seed(by_score)
        }

    def as_json(self) -> dict[str, Any]:
        """Returns this result as one row of `eval --json`."""
        recipe = self.case.recipe
        scores = scores_of(self.scored.rows, recipe.scorers)
        row = self._identity | {"examples": self.scored.examples}
        if LOSS.name in scores:
            # The two losses come first, so that the perplexity stands next to them.
            row |= {name: scores[name] for name in list(scores)[:2]}
            if self.case.sets[0].scan.kind == "answers":
                row["perplexity"] = math.exp(min(scores[LOSS.name], 700))
        intervals = Intervals.of(self.scored.rows, recipe.scorers, self._grouping)
        uncertainty = {
            "intervals": intervals.bounds,
            "no_interval_because": intervals.missing,
            "p_values": self.p_values,
        }
        return row | scores | uncertainty

    def compare_with(self, other: "Result") -> None:
        """Compares this model's scores with another's, and keeps the outcomes in `comparisons`."""
        by_score = {}
        for name in self.scored.rows:
            metric = metric_named(name, self.case.recipe.scorers)
            by_score[name] = compare(metric, self._measurement(metric), other._measurement(metric))
        self.comparisons[other.label] = by_score

    def verdicts_against(self, other: "Result") -> Iterator[str]:
        """Yields phrases such as "better in eval_loss" on how this model did against `other`."""
        by_score = self.comparisons[other.label]
        if _differ_only_in_seed(by_score):
            yield "they differ only in their seed, so the gap between them is noise"
            return
        tested: dict[Verdict, list[str]] = {}
        refused: dict[Obstacle, list[str]] = {}
        for name, comparison in by_score.items():
            if comparison.obstacle is None:
                tested.setdefault(comparison.verdict, []).append(name)
            elif comparison.obstacle not in (Obstacle.MISSING_SCORE, Obstacle.NO_DIRECTION):
                refused.setdefault(comparison.obstacle, []).append(name)

        of_data = {Obstacle.OTHER_ROWS, Obstacle.OTHER_TOKENS, Obstacle.OTHER_CONTEXT}
        if not tested and refused.keys() <= of_data:
            yield (
                "they were scored on different rows or tokens, or with different contexts; "
                "to score them alike, add a value for whichever of data.eval, data.loss_on, "
                "data.max_length, data.too_long and data.blocks differs"
            )
            return
        for verdict, names in tested.items():
            caveat = by_score[names[0]].caveat if list(tested) == [Verdict.TIED] else ""
            yield f"{verdict.value} in {', '.join(names)}{caveat}"
        for obstacle, names in refused.items():
            yield f"not compared in {', '.join(names)} ({obstacle})"

    def _scored_length(self, held_out: HeldOutSet) -> ScoredLength:
        data = self.case.recipe.data
        return ScoredLength.of(
            data.max_length,
            data.blocks,
            self.scored.counts.get(held_out.name),
            self.scored.rows.get(held_out.prefix + LOSS.name, []),
            has_pairs=held_out.scan.kind == "pairs",
        )

    def _measurement(self, metric: Metric) -> Measurement:
        rows = self.scored.rows.get(metric.name)
        if not rows or not has_score(metric, rows):
            return Measurement()
        held_out = {held_out.name: held_out for held_out in self.case.sets}[metric.held_out_set]
        run = self.run
        lineage = (run and run.summary.lineage) or Lineage()
        return Measurement(
            scores=[score(metric, rows)],
            rows=[rows],
            groups=self._grouping.groups_of(metric.name),
            set_digest=held_out.digest,
            has_pairs=held_out.scan.kind == "pairs",
            objective=self.case.recipe.objective.model_dump(),
            definition=self._grouping.definitions.get(metric.name, ""),
            tokenizer_hash=lineage.tokenizer_hash,
            length=self._scored_length(held_out),
            experiment=experiment_of(run.identity) if run else None,
            seed=self.case.recipe.seed,
        )


def _differ_only_in_seed(by_score: dict[str, Comparison]) -> bool:
    return any(comparison.verdict is Verdict.SEED_ONLY for comparison in by_score.values())


def _hardware_of(case: EvalRequest) -> Hardware:
    """Returns the hardware settings to score a run with on this machine.

    In 16 bits, the micro-batch size, padding and `hardware.threads` change a score slightly, so on
    the device that trained the run they are taken from training, unless the user overrides them.
    """
    from runner.model.loader import hardware_for

    recipe = case.run.recipe
    trained = recipe.hardware
    here = hardware_for(recipe, case.hardware)
    if here.precision == "fp32" or here.device != trained.device:
        return here
    summary = case.run.summary
    as_trained = {
        "padded": trained.padded,
        "threads": summary.threads or trained.threads,
        "tokens_per_pass": summary.tokens_per_pass,
    }
    return hardware_for(recipe, as_trained | case.hardware)


def _base_key(case: EvalRequest, hardware: Hardware) -> str:
    """Returns a key that is equal for two runs whose base models would get the same scores."""
    lineage = case.run.summary.lineage or Lineage()
    settings = case.recipe.model_dump_json(include={"model", "data", "metrics", "objective"})
    return f"{lineage.base_revision}{settings}{hardware.model_dump_json()}"


def _job_for(case: EvalRequest, wants_predictions: bool) -> "ScoringJob":
    import runner.system.preload  # noqa: F401
    from runner.scoring.finished_runs import ScoringJob

    make_loadable(case.run)
    recipe = case.recipe
    hardware = _hardware_of(case)
    if hardware.precision != "fp32" and recipe.merge and recipe.scorers:
        merge(case.run)  # The stored scores are of model/, which `clean` may have removed.
    return ScoringJob(case.run, recipe, case.sets, hardware, wants_predictions=wants_predictions)


def evaluate(
    cases: Sequence[Case], wants_predictions: bool, with_bases: bool = True
) -> Iterator[tuple[Result, list[Result]]]:
    """Scores the models and the runs' bases, and yields each result with those it is compared to.

    A model is compared with the first one given, and a run also with its base model. A base model
    that several runs share is scored once.
    """
    bases: dict[str, Result] = {}
    first: Result | None = None
    for case in cases:
        base = None
        if isinstance(case, PromptedRequest):
            scored = case.score(wants_predictions)
        else:
            job = _job_for(case, wants_predictions)
            key = _base_key(case, job.hardware)
            if with_bases and case.recipe.model.source and key not in bases:
                bases[key] = Result(case, True, job.score(of_base=True))
                yield bases[key], []
            base = bases.get(key)
            scored = job.score(of_base=False)
        result = Result(case, False, scored)
        others = [other for other in (base, first) if other]
        for other in others:
            result.compare_with(other)
        first = first or result
        yield result, others


def score_for_report(case: EvalRequest) -> tuple[Summary, RowScores, list[dict[str, Any]]]:
    """Scores a run and its base, and returns what the run would store if it held out these rows.

    That is its summary, its row scores and its answers. Nothing is saved.
    """
    run, recipe, main = case.run, case.recipe, case.sets[0]
    wants_predictions = main.is_main and main.has_answers
    *bases, trained = (result.scored for result, _ in evaluate([case], wants_predictions))
    base = bases[0] if bases else Scored()
    stored = RowScores(rows=trained.rows, initial_rows=base.rows)
    for held_out in case.sets:
        held_out.describe_in(stored)
    trained_hashes = trained_by(run)
    overlap = {held_out.name: trained_rows_in(held_out, trained_hashes) for held_out in case.sets}
    summary = run.summary.model_copy(
        update={
            "scores": scores_of(trained.rows, recipe.scorers),
            "initial_scores": scores_of(base.rows, recipe.scorers),
            "eval_examples": trained.examples,
            "overlap": {name: rows for name, rows in overlap.items() if rows},
        }
    )
    set_intervals(summary, stored, recipe.scorers)
    return summary, stored, answer_records(trained, base, recipe.private)
