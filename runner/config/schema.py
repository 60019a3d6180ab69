"""The recipe as a whole: its top-level keys, its sections, and the rules that span sections.

To change the default of any key, increment `TRAINING_REVISION`, the version of how the runner
trains, and add a migration for the runs that are already stored.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from runner.config import groups
from runner.config.data_settings import Data
from runner.config.judge_entries import is_judge
from runner.config.model_settings import NO_SHARDED_4_BITS, Hardware, Model, Vocab
from runner.config.objective_settings import Grpo, Objective, Sft
from runner.config.scores import (
    LOSSES,
    PREFERENCE_ACCURACY,
    Entry,
    Metrics,
    ScoreName,
    args_of,
    name_of,
    targets_of,
    unknown_score,
)
from runner.config.section import OneOrMore, Section, Seed, Switch, Word
from runner.config.train_settings import Alerts, Backup, Samples, Train, Trainer
from runner.config.trainer_args import has_effect, no_effect_message

__all__ = ["STAGE_PREFIX", "TRAINING_REVISION", "Data", "Hardware", "Model", "Recipe", "Train"]

TRAINING_REVISION = 3
"""The runner's own version number of how it trains, which is hashed into every run's id.

Increment it whenever a fix or a new default changes what a recipe trains.
"""
STAGE_PREFIX = "recipe:"
"""Marks a `model.source` that names another recipe, which is trained first to be the base model."""
Conflict = tuple[str, str]
"""A key, and the reason why its value does not fit the rest of the recipe."""


def _as_license(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.+-]*", text):
        raise ValueError("should be an identifier without spaces, such as apache-2.0 or mit")
    return text.lower()


License = Annotated[Word, AfterValidator(_as_license)]


class Recipe(Section):
    """All the settings of one run or sweep, validated and immutable."""

    training_revision: int = Field(TRAINING_REVISION, ge=1, le=TRAINING_REVISION)
    """The runner's own version number of how it trains, which rises when a release changes what a recipe trains. With a number below the current one, the recipe gets that version's defaults, and resumes or reuses the runs that were stored under it."""
    name: Word = Field("run", min_length=1)
    """The name under which the recipe's runs are grouped in `output_dir`. If a recipe file sets none, the file's name is used."""
    seed: Seed = 42
    """The random seed for newly initialized weights, the order of the training rows and dropout."""
    output_dir: Word = Field("outputs", min_length=1)
    """The folder in which runs, sweeps and the cache of tokenized data are stored."""
    merge: Switch = True
    """Whether to merge the adapter into the base model after training, and save the result in the run's `model/` folder. A sweep merges only its best trial."""
    private: Annotated[list[Annotated[Word, Field(min_length=1)]], OneOrMore] = []
    """Secret strings that are masked in model cards, reports, summaries, logs and trackers. Every value that the recipe reads with `${oc.env:NAME}` is masked too."""
    license: License | None = None
    """The licence of the trained model, as one of the Hub's identifiers, such as `apache-2.0` or `mit`. It goes into the model card."""
    model: Model
    data: Data
    metrics: Metrics = []
    """The metrics that score the answers generated for held-out rows. The built-in ones are `exact_match`, `macro_f1`, `token_f1`, `rouge_l`, `chrf`, `number_match`, `valid_json`, `json_f1` and, for a numeric series, `forecast_error`. Write your own function as `{_target_: module.function}`, optionally with `name`, `lower_is_better` and `args`, the keyword arguments for the function. A built-in metric takes its own as in `{name: json_f1, args: {ignore_null: true}}`. With `{name: judge, rubric: TEXT, model: MODEL}`, and optionally an `endpoint`, a language model scores each answer from 0 to 1."""
    objective: Objective = Field(Sft.model_construct(), discriminator="kind")
    adapter: groups.NoAdapter | groups.Lora | groups.Lokr = Field(discriminator="kind")
    vocab: Vocab = Vocab.model_construct()
    hardware: Hardware = Hardware.model_construct()
    trainer: Trainer = Trainer.model_construct()
    optimizer: groups.AdamW | groups.Prodigy = Field(discriminator="kind")
    train: Train = Train.model_construct()
    tracker: groups.Tracker = groups.Tracker.model_construct()
    alerts: Alerts = Alerts.model_construct()
    backup: Backup = Backup.model_construct()
    samples: Samples = Samples.model_construct()
    sweep: groups.Grid | groups.Halving | groups.Tpe | groups.Auto = Field(
        groups.Grid.model_construct(kind="grid"), discriminator="kind"
    )

    def replace(self, section: str | None = None, /, **changes: Any) -> Self:
        """Returns a copy with the given keys changed, at the top level or in the named section."""
        if section:
            changes = {section: getattr(self, section).model_copy(update=changes)}
        return self.model_copy(update=changes)

    def conflicts(self) -> list[Conflict]:
        """Returns the keys whose values are valid alone but not together, each with the reason."""
        return [
            *self._weight_conflicts(),
            *self._sharding_conflicts(),
            *self._held_out_conflicts(),
            *self._restriction_conflicts(),
            *self._objective_conflicts(),
            *self._series_conflicts(),
            *self._unknown_scores(),
            *self._arguments_without_effect(),
        ]

    def _weight_conflicts(self) -> Iterator[Conflict]:
        """Yields the conflicts over which weights are trained, on which backend, at which rates."""
        adapter, hardware, vocab = self.adapter, self.hardware, self.vocab
        quantized = hardware.quantization != "none"
        unsloth = hardware.backend == "unsloth"
        prodigy = self.optimizer.kind == "prodigy"
        if quantized and adapter.kind == "none":
            reason = "4-bit weights cannot be trained; add an adapter, as in adapter=all_linear"
            yield "hardware.quantization", reason
        if quantized and adapter.kind == "lokr":
            reason = "PEFT's LoKr cannot adapt 4-bit weights; use adapter=all_linear"
            yield "hardware.quantization", reason
        if self.model.architecture is not None and adapter.kind != "none":
            yield "adapter", "a model from scratch has no weights to adapt; use adapter=none"
        if unsloth and adapter.kind != "lora":
            yield "hardware.backend", "Unsloth runs LoRA adapters only; use hardware=auto"
        if unsloth and hardware.devices * hardware.nodes > 1:
            yield "hardware.devices", "Unsloth runs on one device only; use hardware=auto"
        if unsloth and self.adds_tokens and vocab.train == "new":
            yield "vocab.train", "Unsloth cannot train only the new rows; use vocab.train=all"
        if vocab.init == "values" and not self.adds_series_tokens:
            yield "vocab.init", "values is for the tokens of a series; use vocab.init=spelling"
        if prodigy and vocab.rate_ratio != 1:
            yield "vocab.rate_ratio", "Prodigy has one rate for all weights; use vocab.rate_ratio=1"
        if prodigy and getattr(adapter, "loraplus_lr_ratio", 1) != 1:
            yield "adapter.loraplus_lr_ratio", "Prodigy has one rate for all weights; use 1"
        if unsloth and getattr(adapter, "modules_to_save", None):
            reason = "Unsloth trains only the embeddings and the head whole; use vocab.train=all"
            yield "adapter.modules_to_save", reason

    def _sharding_conflicts(self) -> Iterator[Conflict]:
        """Yields the settings that cannot work on a model of which each rank holds only a part."""
        if self.hardware.sharding == "none":
            return
        if self.hardware.quantization != "none":
            yield "hardware.quantization", NO_SHARDED_4_BITS
        if self.hardware.backend == "unsloth":
            yield "hardware.backend", "Unsloth runs on one device only; use transformers"
        # Prodigy sums over all weights, and the blocks of 8-bit state fit one number of ranks only.
        if self.adapter.kind == "none" and self.optimizer.kind != "adamw":
            reason = f"the state of {self.optimizer.kind} cannot be sharded; use optimizer=adamw"
            yield "optimizer", f"{reason}, or an adapter"

    def _held_out_conflicts(self) -> Iterator[Conflict]:
        """Reports `train.keep_best` and `train.patience` if they are set without held-out data."""
        if self.data.eval or self.data.holdout or ScoreName.parse(self.train.best_by).held_out_set:
            return
        if self.train.keep_best:
            yield "train.keep_best", "needs held-out data"
        if self.train.patience:
            yield "train.patience", "needs held-out data"

    def _restriction_conflicts(self) -> Iterator[Conflict]:
        if self.data.schema and self.data.choices:
            yield "data.schema", "data.choices restricts the answers too; set one of them to null"

    def _objective_conflicts(self) -> Iterator[Conflict]:
        """Yields the conflicts between the objective and the recipe's rewards, metrics and data."""
        kind = self.objective.kind
        rewards = {name_of(reward): reward for reward in self.rewards}
        if kind == "grpo" and not any(reward["weight"] for reward in rewards.values()):
            reason = (
                "GRPO needs a reward, as in objective.rewards=[exact_match] or "
                "'objective.rewards=[{_target_: module.function}]'"
            )
            yield "objective.rewards", reason
        if PREFERENCE_ACCURACY in self.metrics and self.objective.reads != "pairs":
            yield "metrics", f"{PREFERENCE_ACCURACY} is a score of pairs, as under objective=dpo"
        for metric in self.metrics:
            name = name_of(metric)
            if name in rewards and (
                targets_of([metric]) != targets_of([rewards[name]])
                or (is_judge(metric) and metric | {"weight": 0} != rewards[name] | {"weight": 0})
            ):
                yield "metrics", f"a reward is called {name} too; give it a `name`"
                break
            if name in rewards and args_of(metric) != args_of(rewards[name]):
                yield "metrics", f"{name} is a reward too, with other args; list it only there"
                break
        if kind == "sft":
            return
        if self.data.loss_on == "all":
            reason = f"objective={kind} trains only answers; use data.loss_on=responses"
            yield "data.loss_on", reason
        if self.data.blocks:
            yield "data.blocks", f"objective={kind} cannot join rows; use data.blocks=false"
        if self.data.has_series:
            yield "objective", "a series needs objective=sft"

    def _series_conflicts(self) -> Iterator[Conflict]:
        if self.data.has_series and self.data.transforms:
            yield "data.transform", "does not apply to a numeric series"

    def _unknown_scores(self) -> Iterator[Conflict]:
        """Yields `train.best_by` and `sweep.metric` if they name a score that does not exist."""
        names = {"train.best_by": self.best_by}
        if self.sweep.metric != "auto":
            names["sweep.metric"] = self.sweep.metric
        for key, name in names.items():
            if reason := unknown_score(name, self._score_names(), self.data.also_eval):
                yield key, reason

    def _arguments_without_effect(self) -> Iterator[Conflict]:
        for name in self.train.args:
            if not self.can_use_argument(name):
                yield f"train.args.{name}", no_effect_message(name)

    def _score_names(self) -> list[str]:
        """Returns the names of the objective's scores, the rewards and the metrics."""
        return [*self.objective.scores, *map(name_of, self.scorers)]

    def can_use_argument(self, name: str) -> bool:
        """Returns whether this field of `TrainingArguments` would have an effect on the run."""
        return has_effect(
            name,
            checkpointing=self.hardware.gradient_checkpointing,
            callbacks=bool(self.train.callbacks),
            backend=self.hardware.backend,
        )

    def with_implied_metrics(self) -> Self:
        """Returns a copy whose `metrics` include any that `train.best_by` or `sweep.metric` names.

        `preference_accuracy` is removed from `metrics`, because preference pairs are always scored
        by it.
        """
        metrics = [metric for metric in self.metrics if metric != PREFERENCE_ACCURACY]
        known = {"auto", *LOSSES, *self._score_names()}
        for score in (self.train.best_by, self.sweep.metric):
            name = ScoreName.parse(score).metric
            if name not in known:
                metrics.append(name)
                known.add(name)
        return self.replace(metrics=metrics)

    @property
    def rewards(self) -> list[dict[str, Any]]:
        """The reward functions in `objective.rewards`. The list is empty except under GRPO."""
        return getattr(self.objective, "rewards", [])

    @property
    def scorers(self) -> list[Entry]:
        """The functions that score generated answers: GRPO's rewards, then the other `metrics`."""
        reward_names = set(map(name_of, self.rewards))
        others = [metric for metric in self.metrics if name_of(metric) not in reward_names]
        return [*self.rewards, *others]

    @property
    def judges(self) -> list[dict[str, Any]]:
        """The rewards and metrics that are judges."""
        return list(filter(is_judge, self.scorers))

    @property
    def best_by(self) -> str:
        """The name of the score that picks the best weights.

        This is `train.best_by`, except that under GRPO its default `eval_loss` is read as `reward`.
        """
        return self.objective.scores[0] if self.train.best_by == LOSSES[0] else self.train.best_by

    @property
    def longest_answer(self) -> int | None:
        """The most tokens to generate for a held-out row, or None if the recipe sets no limit."""
        grpo_limit = self.objective.max_new_tokens if isinstance(self.objective, Grpo) else None
        return self.data.max_new_tokens or grpo_limit

    @property
    def starts_as_base(self) -> bool:
        """Whether the model gives exactly its base model's outputs before the first step."""
        return bool(self.model.source and not (self.adds_tokens or self.train.init_from))

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep.over) or self.sweep.kind == "auto"

    @property
    def adds_tokens(self) -> bool:
        return bool(self.vocab.tokens) or self.data.has_series

    @property
    def adds_series_tokens(self) -> bool:
        return self.vocab.tokens == "series" or self.data.has_series
