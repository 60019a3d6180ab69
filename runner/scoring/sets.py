"""The rows that a run is scored on, and with what. All is checked without a model library."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from runner.config.objective_settings import Sft
from runner.config.schema import Recipe
from runner.config.scores import (
    BESIDE_FORECAST,
    FORECAST_ERROR,
    LOSSES,
    MOST_CHOICES,
    OF_LOG_PROBS,
    PREFERENCE_ACCURACY,
    REWARD,
)
from runner.config.sources import Source
from runner.data.rows.formats import OtherKind
from runner.data.rows.row import Message, Prompt, Row, Window
from runner.data.scan import HasBadRows, Scan, scan_data
from runner.errors import UserError
from runner.runs.cache import cache_of, digest_value
from runner.runs.folder import CHOICES, Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Summary
from runner.scoring.metrics import Metric, metrics_of
from runner.system.console import count, log

# Scores stand beside these in `summary.json` and in the rows of `eval --json` and `metrics.jsonl`.
_TAKEN_NAMES = {*Summary.model_fields, "auto", "kind", "examples", "perplexity", "p_values", "step",
                "loss", "samples", "learning_rate", "grad_norm", "tied_with_winner",
                *BESIDE_FORECAST, PREFERENCE_ACCURACY}  # fmt: skip
_FIGURES = {"train_accuracy", "margin", "kl", "answer_tokens", "answers_cut", "equal_groups"}


@dataclass(frozen=True)
class Question:
    number: int
    """Its row's, in the set."""
    prompt: Prompt
    answer: Message
    fields: dict[str, Any]

    @classmethod
    def of(cls, number: int, row: Row) -> "Question":
        """A conversation up to its last answer."""
        *asked, answer = (row.messages or [])[: row.answers[-1] + 1]
        return cls(number, Prompt(asked, row.tools, row.source), answer, row.fields or {})


def label_of(answer: Message) -> str:
    return answer["content"].rpartition("</think>")[2].strip()


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    """Empty for the run's own held-out rows."""
    scan: Scan
    metrics: Sequence[Metric] = ()
    """Those that score generated answers. The losses are always taken, except of prompts."""
    choices: Sequence[str] = ()
    forecasts: bool = False
    """Whether its series are scored by `forecast_error`."""

    @property
    def loss_names(self) -> list[str]:
        """Its scores that need no generated answer."""
        names = {"answers": LOSSES, "pairs": OF_LOG_PROBS, "prompts": ()}[self.scan.kind]
        return [self.prefix + name for name in names]

    @property
    def score_names(self) -> list[str]:
        return [
            *[self.prefix + REWARD] * any(each.weight is not None for each in self.metrics),
            *(each.name for each in self.metrics if each.name != self.prefix + REWARD),
            *[self.prefix + FORECAST_ERROR] * self.forecasts,
        ]

    @property
    def prefix(self) -> str:
        return f"{self.name}/" * bool(self.name)

    @property
    def is_split_off(self) -> bool:
        """Whether it shares its scan with the training rows."""
        return self.scan.held_out_hash is not None

    @cached_property
    def order(self) -> np.ndarray:
        """The rows by their digests, so that two runs pair up however their files are sorted."""
        return self.scan.digests(self.is_split_off)[:, 0].argsort(kind="stable")

    @property
    def digest(self) -> str:
        return digest_value(self.scan.digests(self.is_split_off)[self.order, 0].tolist())

    def rows(self) -> Iterator[Row]:
        return (
            row for _, row, side in self.scan.rows(every_field=True) if side == self.is_split_off
        )

    @cached_property
    def questions(self) -> list[Question]:
        """In the files' order."""
        return [Question.of(number, row) for number, row in enumerate(self.rows()) if row.messages]

    @cached_property
    def windows(self) -> list[Window]:
        """In the order of their rows' digests."""
        found = [row.window for row in self.rows()]
        return list(filter(None, (found[number] for number in self.order.tolist())))

    @property
    def has_answers(self) -> bool:
        """Of mixed data, the held-out rows may all be plain text."""
        return self.scan.has_conversations and (
            "text" not in self.scan.formats or bool(self.questions)
        )

    def overlap(self, training: Scan) -> int:
        """Its rows whose prompt, or whole text, is trained on too."""
        own, trained = self.scan.digests(self.is_split_off), training.digests(False)
        return int(np.isin(own[:, 1], trained[:, 1]).sum())


def choices_of(recipe: Recipe) -> list[str]:
    if recipe.data.choices != "auto":
        return recipe.data.choices or []
    scan = scan_data(recipe)

    def find() -> list[str]:
        found = set[str]()
        for _, row, held_out in scan.rows():
            if row.messages and not held_out:
                found |= {label_of(row.messages[row.answers[-1]])} - {""}
            if len(found) > MOST_CHOICES:
                raise UserError(
                    f"data.choices=auto: there are more than {MOST_CHOICES:,} different answers."
                )
        return sorted(found)

    if not (choices := cache_of(recipe).value("choices", scan.folder.name, find)):
        raise UserError("data.choices=auto: the training rows have no answers.")
    return choices


def stored_choices(run: Run) -> list[str]:
    """They are kept with the run, as its training files may be gone."""
    if stored := run.read(CHOICES):
        return stored
    if (recipe := run.recipe).data.choices == "auto" and changed_files(run, recipe.data.train):
        raise UserError(f"{run.path / CHOICES} is lost, and the training data has changed.")
    return choices_of(recipe)


def _for_plain_rows(recipe: Recipe) -> Recipe:
    return recipe.replace(objective=Sft())


def _scan_of(recipe: Recipe, sources: list[Source], key: str, **changes: Any) -> Scan:
    alone = {"eval": None, "holdout": 0.0, "group_by": None, "also_eval": {}, **changes}
    try:
        return scan_data(
            recipe.replace("data", train=sources, **alone).replace("vocab", tokens=None)
        )
    except UserError as error:
        if isinstance(error, OtherKind) and recipe.objective.kind != "sft":
            with suppress(UserError):  # Plain rows still have a loss, and answers to score.
                return _scan_of(_for_plain_rows(recipe), sources, key, **changes)
        raise type(error)(str(error).replace("data.train", key)) from None


def _for_losses(recipe: Recipe, name: str, **changes: Any) -> HeldOutSet:
    reading = _for_plain_rows(recipe) if recipe.rewards else recipe
    key = f"data.also_eval.{name}"
    return HeldOutSet(name, _scan_of(reading, recipe.data.also_eval[name], key, **changes))


def _further_set(
    recipe: Recipe, name: str, main: HeldOutSet | None, choices: list[str]
) -> HeldOutSet:
    """Only a set of the task's own kind is answered. Any other gives its losses."""
    sources, key = recipe.data.also_eval[name], f"data.also_eval.{name}"
    try:
        found = HeldOutSet(name, _scan_of(recipe, sources, key), choices=choices)
    except HasBadRows:
        raise
    except UserError as error:
        with suppress(UserError):  # The task's format and columns are not this set's.
            return _for_losses(recipe, name, format="auto", columns={})
        if isinstance(error, OtherKind):  # Its advice is on what to train.
            raise UserError(
                f"{key}: objective={recipe.objective.kind} cannot score these rows. Name their "
                "answers, as in {path: FILE, columns: {completion: chosen}}."
            ) from None
        raise
    scan = found.scan
    alike = not main or (
        (scan.formats.keys() <= main.scan.formats.keys() or main.scan.kind == "pairs")
        and {*main.scan.unused_fields} <= {*scan.unused_fields}
    )
    if not (metrics_of(recipe.scorers) and found.has_answers and alike) or (
        choices and not any(label_of(each.answer) in choices for each in found.questions)
    ):
        return _for_losses(recipe, name) if scan.kind == "prompts" else found
    return replace(found, metrics=metrics_of(recipe.scorers, found.prefix))


def _require_answers(recipe: Recipe, scan: Scan) -> None:
    """A row with only a prompt gives a built-in score nothing to compare with."""
    built_in = (each.name for each in metrics_of(recipe.scorers) if not each.target)
    name = next((each for each in built_in if each != "valid_json"), None)
    if name and scan.first_unanswered:
        raise UserError(
            f"{scan.first_unanswered}: {name} compares with the row's answer, and none was found. "
            "Name its field with data.columns.completion."
        )


def _with_forecasts(recipe: Recipe, sets: list[HeldOutSet]) -> list[HeldOutSet]:
    if FORECAST_ERROR not in recipe.metrics:
        return sets
    if not recipe.adds_series_tokens:
        raise UserError(f"metrics: {FORECAST_ERROR} is for numeric series; see data.format=series.")
    return [
        replace(each, forecasts="series" in each.scan.formats and bool(each.windows))
        for each in sets
    ]


def main_scan(recipe: Recipe) -> Scan | None:
    """For `data.eval`, the training files need not be here any more."""
    if recipe.data.eval:
        return _scan_of(recipe, recipe.data.eval, "data.eval")
    scan = scan_data(recipe)
    return scan if scan.held_out_hash else None


def held_out_sets(recipe: Recipe) -> list[HeldOutSet]:
    """The run's own set, if it has one, then those of `data.also_eval`."""
    metrics = metrics_of(recipe.scorers)
    taken = _TAKEN_NAMES | (set() if recipe.objective.kind == "sft" else _FIGURES)
    for each in metrics:
        is_the_sum = each.name == REWARD and each.weight is None and recipe.rewards
        if each.target and (each.name in taken or is_the_sum):
            key = "metrics" if each.weight is None else "objective.rewards"
            raise UserError(f"{key}: a run already has a `{each.name}`; give it another `name`.")
    scan, choices = main_scan(recipe), choices_of(recipe)
    main = HeldOutSet("", scan, metrics, choices) if scan else None
    if main and (main.metrics or choices) and not main.has_answers:
        raise UserError(
            f"{'metrics' if main.metrics else 'data.choices'}: the held-out rows are plain text, "
            "with no answers. Name their fields with data.columns.prompt=NAME "
            "data.columns.completion=NAME."
        )
    sets = [main] if main else []
    sets += [_further_set(recipe, name, main, choices) for name in recipe.data.also_eval]
    sets = _with_forecasts(recipe, sets)
    for answered in (each for each in sets if each.metrics):
        _require_answers(recipe, answered.scan)
    if metrics_of(recipe.metrics) and not any(each.metrics for each in sets):
        raise UserError(
            "metrics: no row with an answer is held out. Set data.eval or data.holdout."
        )
    scored = {name for each in sets for name in (*each.loss_names, *each.score_names)}
    for key, name in (
        ("train.best_by", recipe.train.best_by),
        ("sweep.metric", recipe.sweep.metric),
    ):
        if name not in (*scored, "auto", *OF_LOG_PROBS):
            cause = (
                "that set is not of the task's kind" if "/" in name else "no row for it is held out"
            )
            raise UserError(f"{key}: {name} is not scored, as {cause}.")
    return sets


def import_metrics(recipe: Recipe) -> None:
    for metric in metrics_of(recipe.scorers):
        _ = metric.target and metric.function


def check_sets(recipe: Recipe, import_functions: bool = True) -> list[HeldOutSet]:
    """No set, and no cost, for a recipe that asks for no more than its losses."""
    asks = recipe.scorers or recipe.data.also_eval or recipe.data.choices
    if recipe.rewards:
        _require_answers(recipe, scan_data(recipe))
    sets = held_out_sets(recipe) if asks else []
    if import_functions:
        import_metrics(recipe)
    return sets


def warn_about_sets(recipe: Recipe, sets: list[HeldOutSet], training: Scan | None = None) -> None:
    # No error, as the last run before a real forecast holds nothing out.
    if FORECAST_ERROR in recipe.metrics and not any(each.forecasts for each in sets):
        needed = recipe.data.series.history + 2 * recipe.data.series.horizon
        log.warning(
            f"{FORECAST_ERROR} is not scored, as no window is held out. That takes data.holdout "
            f"and a series of {needed:,} values."
        )
    if recipe.rewards and recipe.data.choices:
        log.warning("data.choices restricts only the held-out answers, and not GRPO's samples.")
    for each in sets:
        where = f"data.also_eval.{each.name}: " * bool(each.name)
        if each.name and training and (rows := each.overlap(training)):
            log.warning(f"{where}{count(rows, 'row')} with a prompt that is trained on too.")
        if not each.metrics and any(other.metrics for other in sets):
            kind = " and ".join(each.scan.formats)
            log.info(f"{where}its {kind} rows are not of the task's kind, so they get no metrics.")
        choices = {*each.choices, ""} if each.metrics and each.choices else None
        if choices and (out := [q for q in each.questions if label_of(q.answer) not in choices]):
            log.warning(
                f"{where}{count(len(out), 'held-out answer')} not among data.choices, and so never "
                f"given, as {label_of(out[0].answer)!r:.60} at {out[0].prompt.source}."
            )
