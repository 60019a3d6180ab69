"""The groups whose keys depend on the option: adapter, optimizer, tracker and sweep."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from runner.config.objective_settings import Objective
from runner.config.section import Count, OneOrMore, Section, Switch, Word

MOST_TRIALS = 10_000
Fraction = Annotated[float, Field(ge=0, lt=1)]
Rungs = Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)]
Targets = Annotated[list[Word], Field(min_length=1), OneOrMore]


class NoAdapter(Section):
    kind: Literal["none"]
    """Every weight is trained."""


class _TargetedAdapter(Section):
    targets: Targets = ["auto"]
    """Layer names, `all-linear` (every linear layer but the head), or `auto` (PEFT's choice for the architecture)."""
    experts: Literal["auto"] | Switch = "auto"
    """Adapt the stacked experts of a mixture of experts. `auto` does when the targets take in the MLP, as `all-linear` does."""
    modules_to_save: Annotated[list[Word], OneOrMore] = []
    """Modules to train whole, and not to adapt, such as `lm_head` or `input_layernorm`. They are saved with the adapter."""

    @field_validator("modules_to_save")
    @classmethod
    def _sorted(cls, names: list[str]) -> list[str]:
        return sorted(set(names))

    @field_validator("targets")
    @classmethod
    def _in_one_order(cls, targets: list[str]) -> list[str]:
        if len(set(targets)) > 1 and {"auto", "all-linear"} & set(targets):
            raise ValueError("auto and all-linear cannot be combined with other targets")
        return sorted(set(targets))


class Lora(_TargetedAdapter):
    kind: Literal["lora"]
    """A low-rank update of each target."""
    rank: Count = 16
    """The rank of the update."""
    alpha: float = Field(32.0, gt=0)
    """The update is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    dora: Switch = False
    """Also train each weight's magnitude (DoRA)."""
    rslora: Switch = False
    """Scale by alpha / sqrt(rank) instead (rsLoRA)."""
    loraplus_lr_ratio: float = Field(1.0, gt=0)
    """The learning rate of B, as a multiple of `train.learning_rate` (LoRA+)."""


class Lokr(_TargetedAdapter):
    kind: Literal["lokr"]
    """The Kronecker product of two full matrices."""
    factor: Count = 16
    """The size of the smaller matrix."""
    scale: float = Field(1.0, gt=0)
    """The update is multiplied by this."""


class _Optimizer(Section):
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay; biases and norms are exempt."""
    betas: list[Fraction] = Field([0.9, 0.999], min_length=2, max_length=2)
    """Decay rates of the two moment estimates."""
    epsilon: float = Field(1e-8, gt=0)
    """Added to the denominator."""


class AdamW(_Optimizer):
    kind: Literal["adamw", "adamw_8bit"]
    """AdamW, with 32-bit or 8-bit state."""


class Prodigy(_Optimizer):
    kind: Literal["prodigy"]
    """Finds its own step size; `train.learning_rate` multiplies it and is usually near 1."""
    bias_correction: Switch = True
    """Apply Adam's bias correction."""
    decouple: Switch = True
    """Decouple weight decay, as AdamW does."""
    initial_step: float = Field(1e-6, gt=0)
    """The step size it starts from (`d0`)."""


class Tracker(Section):
    kind: Literal["trackio", "wandb", "tensorboard", "mlflow", "none"] = "trackio"
    """Where metrics go, beside `metrics.jsonl`."""
    project: Word = Field("recipe-runner", pattern=r"^[\w.-]+$")
    """The tracker's project."""


class _Sweep(Section):
    over: dict[str, Any] = {}
    """Keys to sweep, each with a list of values or a Hydra sweep expression."""
    metric: str = "auto"
    """The name of the score that ranks the trials. `auto` is the loss, or bits per byte when tokenizers differ. On pairs whose losses cannot be compared it is `preference_accuracy`, and under GRPO `reward`."""
    workers: Count | None = None
    """Trials that run side by side. By default: one per GPU, or one per core as far as memory allows."""


class Grid(_Sweep):
    kind: Literal["grid"]
    """Train every combination to the end."""


class Halving(_Sweep):
    kind: Literal["halving"]
    """Continue only the best trials from each rung."""
    rungs: Rungs = [0.1, 0.25]
    """Shares of the schedule at which trials pause and are compared."""
    reduction: float = Field(4.0, gt=1)
    """One in this many trials goes on from a rung."""
    try_higher_rate: Switch = True
    """Also finish the leader's twin at the next higher learning rate, as high rates look bad early."""


class Tpe(_Sweep):
    kind: Literal["tpe"]
    """Search ranges with Optuna, and stop trials that are below the median at a rung."""
    rungs: Rungs = [0.15, 0.35]
    """Shares of the schedule at which trials pause and are compared."""
    trials: Count = Field(20, le=MOST_TRIALS)
    """How many trials to start."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the search."""


class Auto(_Sweep):
    kind: Literal["auto"]
    """Find the learning rate and LoRA's rank, starting from the recipe's own."""
    budget: float = Field(4.0, ge=1, le=100)
    """The most steps that the search may take, in full runs."""
    max_rank: Count = 64
    """The search raises the rank no further than this."""


KINDS: dict[str, tuple[type[Section], ...]] = {
    "objective": get_args(Objective),
    "adapter": (NoAdapter, Lora, Lokr),
    "optimizer": (AdamW, Prodigy),
    "sweep": (Grid, Halving, Tpe, Auto),
}
