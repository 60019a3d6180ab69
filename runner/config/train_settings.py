"""The recipe's sections on the training loop: `trainer`, `train`, `alerts`, `backup`, `samples`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.config.scores import has_target
from runner.config.section import Count, OneOrMore, Section, Switch, Word
from runner.config.trainer_args import refusal


class Trainer(Section):
    """The `trainer` section: which library's trainer class runs the training loop."""

    kind: Literal["hf", "sft"] = "hf"
    """The trainer class: `hf` is the Trainer of transformers, and `sft` is TRL's SFTTrainer. Both train the same weights, and `sft` also logs TRL's `mean_token_accuracy`, `entropy` and `num_tokens`."""


class Train(Section):
    """The `train` section: the schedule, the batch size, and when to log, evaluate and save."""

    learning_rate: float = Field(2e-4, gt=0)
    """The peak learning rate of the schedule."""
    batch_size: Count = 8
    """The number of rows in one optimizer step, in total over all devices and micro-batches. A preference pair counts as one row, and so does a GRPO prompt with all its sampled answers."""
    max_steps: Count | None = None
    """The length of training in optimizer steps. Setting it clears a `train.epochs` that comes from a lower-priority config, such as a recipe that this one extends."""
    epochs: float | None = Field(None, gt=0)
    """The length of training in epochs. If neither this key nor `train.max_steps` is set, training lasts one epoch. Setting it clears a `train.max_steps` that comes from a lower-priority config, such as a recipe that this one extends."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate decays after the warm-up."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The fraction of all steps during which the learning rate rises to its peak."""
    floor_ratio: float = Field(0.0, ge=0, le=1)
    """The learning rate at the end of the schedule, as a fraction of the peak learning rate."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The norm to which gradients are clipped. A value of 0 turns clipping off."""
    neftune_alpha: float = Field(0.0, ge=0)
    """The strength of the NEFTune noise that is added to the embeddings during training. A value of 0 adds no noise."""
    log_every: Count = 10
    """The number of steps between two logs of the training loss."""
    eval_every: Count | Literal["auto"] = "auto"
    """The number of steps between two evaluations. `auto` is 100, or more for a large held-out set or a long epoch, so that evaluating stays a small share of the work. The model is also always evaluated before the first step and after the last."""
    save_every: Count = 100
    """The number of steps between two checkpoints. A checkpoint is also always saved after the last step."""
    keep_checkpoints: Count = 2
    """The number of most recent checkpoints that are kept on disk."""
    keep_best: Switch = False
    """Whether the run's result is the weights that scored best on `train.best_by`, instead of the weights after the last step."""
    patience: Count | None = None
    """Training stops early after this many evaluations in a row that do not improve the `train.best_by` score."""
    best_by: str = "eval_loss"
    """The name of the score by which `train.keep_best` picks the best weights and `train.patience` stops training early. That score is computed at every evaluation. Under GRPO, the default `eval_loss` is read as `reward`."""
    init_from: Word | None = None
    """An existing run or a checkpoint folder whose weights this run starts from, with a new optimizer."""
    args: dict[str, Any] = {}
    """Further fields to set in transformers' `TrainingArguments`. A field that would have no effect on the run is refused."""
    callbacks: Annotated[list[dict[str, Any]], OneOrMore] = []
    """Your own transformers `TrainerCallback` classes, each written as `{_target_: module.Class, argument: value}`. Their code is hashed into the run's id, so editing it starts a new run."""

    @field_validator("callbacks")
    @classmethod
    def _require_targets(cls, callbacks: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(map(has_target, callbacks)):
            raise ValueError("write each as {_target_: module.Class}, without a folder or .py")
        return callbacks

    @field_validator("args")
    @classmethod
    def _refuse_managed_arguments(cls, args: dict[str, Any]) -> dict[str, Any]:
        reasons = list(filter(None, map(refusal, args)))
        if reasons:
            raise ValueError("; ".join(reasons))
        return args

    @model_validator(mode="after")
    def _require_steps_or_epochs(self) -> Self:
        if self.max_steps and self.epochs:
            raise ValueError("set max_steps or epochs, not both")
        return self


class Alerts(Section):
    """The `alerts` section: when a high training loss raises an alert."""

    loss_above: float | None = None
    """An alert is raised when a logged training loss is above this value."""
    after_step: int = Field(0, ge=0)
    """The first step at which the loss is checked against `alerts.loss_above`."""


class Backup(Section):
    """The `backup` section: where archived copies of the checkpoints are kept."""

    dir: Word | None = None
    """A folder under which a copy of each checkpoint is written as a `.tar.gz` archive."""
    keep: Count = 3
    """The number of most recent backup archives that are kept."""


class Samples(Section):
    """The `samples` section: prompts whose answers show how the model changes during training."""

    prompts: Annotated[list[Word], OneOrMore] = []
    """Prompts that the model answers at each evaluation, so that you can watch its answers change."""
    max_new_tokens: Count = 64
    """The most tokens that are generated for an answer to one of `samples.prompts`."""
