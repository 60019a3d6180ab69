"""The recipe sections whose keys depend on their `kind`: adapter, optimizer, tracker and sweep."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator

from runner.config.objective_settings import Objective
from runner.config.section import Count, Fraction, OneOrMore, Section, Seed, Switch, Word

MOST_TRIALS = 10_000
Rungs = Annotated[list[Annotated[float, Field(gt=0, lt=1)]], Field(min_length=1)]
Targets = Annotated[list[Word], Field(min_length=1), OneOrMore]


class _Adapter(Section):
    """The keys that all kinds of adapter share."""

    vision: Switch = False
    """Whether the vision tower and its projector are trained too: with an adapter on all their linear layers, or in full under `adapter=none`."""


class NoAdapter(_Adapter):
    """The `adapter` section for full fine-tuning."""

    kind: Literal["none"]
    """No adapter is added, and every weight of the model is trained."""


class _TargetedAdapter(_Adapter):
    """The keys that the LoRA and LoKr sections share."""

    targets: Targets = ["auto"]
    """The layers that get an adapter: a list of layer names, `all-linear` for every linear layer except the output head, or `auto` for PEFT's default choice for the architecture."""
    experts: Literal["auto"] | Switch = "auto"
    """Whether the experts of a mixture-of-experts model get an adapter too. With `auto`, they do when `adapter.targets` includes the MLP layers, as `all-linear` does."""
    modules_to_save: Annotated[list[Word], OneOrMore] = []
    """Modules whose own weights are all trained instead of getting an adapter, such as `lm_head` or `input_layernorm`. Their weights are saved with the adapter."""

    @field_validator("modules_to_save")
    @classmethod
    def _sort_modules(cls, names: list[str]) -> list[str]:
        return sorted(set(names))

    @field_validator("targets")
    @classmethod
    def _sort_targets(cls, targets: list[str]) -> list[str]:
        if len(set(targets)) > 1 and {"auto", "all-linear"} & set(targets):
            raise ValueError("auto and all-linear cannot be combined with other targets")
        return sorted(set(targets))


class Lora(_TargetedAdapter):
    """The `adapter` section for LoRA and its variants."""

    kind: Literal["lora"]
    """LoRA trains a low-rank update for each target layer."""
    rank: Count = 16
    """The rank of LoRA's update matrices."""
    alpha: float = Field(32.0, gt=0)
    """LoRA's scaling parameter: the update is multiplied by alpha / rank."""
    dropout: Fraction = 0.0
    """The dropout probability on the adapter's input."""
    dora: Switch = False
    """Whether to use DoRA, which also trains the magnitude of each adapted weight."""
    rslora: Switch = False
    """Whether to use rsLoRA, which multiplies the update by alpha / sqrt(rank) instead of alpha / rank."""
    loraplus_lr_ratio: float = Field(1.0, gt=0)
    """The learning rate of LoRA's B matrices, as a multiple of `train.learning_rate` (LoRA+)."""


class Lokr(_TargetedAdapter):
    """The `adapter` section for LoKr."""

    kind: Literal["lokr"]
    """LoKr trains an update for each target layer that is the Kronecker product of two full matrices."""
    factor: Count = 16
    """The number of rows and columns of the smaller of the two matrices whose Kronecker product is LoKr's update, where that number divides the layer's size."""
    scale: float = Field(1.0, gt=0)
    """The number by which the LoKr update is multiplied."""


class _Optimizer(Section):
    """The keys that all optimizers share."""

    weight_decay: float = Field(0.0, ge=0)
    """The strength of decoupled weight decay. Biases and normalization weights are not decayed."""
    betas: list[Fraction] = Field([0.9, 0.999], min_length=2, max_length=2)
    """The decay rates of the optimizer's first and second moment estimates."""
    epsilon: float = Field(1e-8, gt=0)
    """A small number that is added to the denominator of the optimizer's update, for numerical stability."""


class AdamW(_Optimizer):
    """The `optimizer` section for AdamW."""

    kind: Literal["adamw", "adamw_8bit"]
    """The AdamW optimizer keeps its state in 32 bits with `adamw`, and in 8 bits with `adamw_8bit`."""


class Prodigy(_Optimizer):
    """The `optimizer` section for Prodigy."""

    kind: Literal["prodigy"]
    """The Prodigy optimizer estimates a suitable learning rate by itself during training. `train.learning_rate` is a multiplier on that estimate, so it is usually set near 1."""
    bias_correction: Switch = True
    """Whether Prodigy applies Adam's bias correction."""
    decouple: Switch = True
    """Whether Prodigy decouples weight decay from the gradient, as AdamW does."""
    initial_step: float = Field(1e-6, gt=0)
    """The starting value of Prodigy's own estimate of the learning rate, which Prodigy calls `d0`."""


class Tracker(Section):
    """The `tracker` section: the experiment tracker that a run logs to."""

    kind: Literal["trackio", "wandb", "tensorboard", "mlflow", "none"] = "trackio"
    """The experiment tracker that receives the run's metrics. They are always written to `metrics.jsonl` too."""
    project: Word = Field("recipe-runner", pattern=r"^[\w.-]+$")
    """The name of the project under which the tracker lists the runs."""


class _Sweep(Section):
    """The keys that all kinds of sweep share."""

    over: dict[str, Any] = {}
    """The keys to sweep over, each mapped to a list of values or to a Hydra sweep expression."""
    metric: str = "auto"
    """The name of the score that ranks a sweep's trials. `auto` uses the held-out loss, or bits per byte if the trials have different tokenizers. For preference training whose losses cannot be compared, for example because the trials differ in their `objective` settings or tokenizers, it uses `preference_accuracy`, and under GRPO it uses `reward`."""
    workers: Count | None = None
    """The number of trials that run at the same time. The default is one for each GPU, or on a CPU one for each core as far as memory allows."""
    confirm: int = Field(0, ge=0, le=100)
    """The number of further seeds with which a sweep trains its three best combinations of values, to test whether the winner's settings are really better. With one seed, a sweep can only name its best model."""


class Grid(_Sweep):
    """The `sweep` section for a grid search."""

    kind: Literal["grid"]
    """A grid search trains every combination of the swept values to the end."""


class Halving(_Sweep):
    """The `sweep` section for successive halving."""

    kind: Literal["halving"]
    """Successive halving pauses all trials at each fraction of their steps that `sweep.rungs` lists, and continues only the best of them."""
    rungs: Rungs = [0.1, 0.25]
    """The points at which trials pause and are compared, as fractions of a trial's total steps."""
    reduction: float = Field(4.0, gt=1)
    """The factor by which successive halving shrinks the number of trials whenever it pauses and compares them. With 4, the best quarter of the trials continues."""
    try_higher_rate: Switch = True
    """Whether successive halving also trains to the end the trial that has the best trial's hyperparameters but the next higher learning rate, because high learning rates look worse early in training than they end up."""


class Tpe(_Sweep):
    """The `sweep` section for a search with Optuna's TPE sampler."""

    kind: Literal["tpe"]
    """Optuna's TPE sampler proposes values from the swept ranges, and a trial is stopped if it scores worse than the median trial at one of the fractions of its steps that `sweep.rungs` lists."""
    rungs: Rungs = [0.15, 0.35]
    """The points at which trials pause and are compared, as fractions of a trial's total steps."""
    trials: Count = Field(20, le=MOST_TRIALS)
    """The number of trials that a TPE sweep starts."""
    seed: Seed = 0
    """The random seed of Optuna's TPE sampler, which proposes the trials' hyperparameters."""


class Auto(_Sweep):
    """The `sweep` section for the automatic search of the learning rate and the LoRA rank."""

    kind: Literal["auto"]
    """The sweep searches for the best learning rate and LoRA rank by itself, starting from the recipe's values."""
    budget: float = Field(4.0, ge=1, le=100)
    """The most training that the automatic search of the learning rate and LoRA rank may use, counted in full runs. With 4, all trials together take at most as many steps as four complete runs."""
    max_rank: Count = 64
    """The highest LoRA rank to which the automatic sweep (`sweep=auto`) raises `adapter.rank`."""


Sweep = Grid | Halving | Tpe | Auto

KINDS: dict[str, tuple[type[Section], ...]] = {
    "objective": get_args(Objective),
    "adapter": (NoAdapter, Lora, Lokr),
    "optimizer": (AdamW, Prodigy),
    "sweep": get_args(Sweep),
}
"""For each recipe section that has a choice of `kind`, the schema classes to choose among."""
