"""Every key of a recipe. To change a default, raise `TRAINING_REVISION` and add a migration."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.config import groups
from runner.config.objective_settings import Grpo, Objective, Sft
from runner.config.scores import (
    LOSSES,
    PREFERENCE_ACCURACY,
    Choices,
    Entry,
    Metrics,
    SetName,
    has_target,
    name_of,
    targets_of,
    unknown_score,
)
from runner.config.section import Count, OneOrMore, Section, Switch, Word
from runner.config.sources import Column, Format, Series, Source
from runner.config.trainer_args import has_effect, no_effect, refusal

TRAINING_REVISION = 2
"""Part of every run's id. It rises whenever a fix or a default changes what a recipe trains."""
STAGE_PREFIX = "recipe:"
Sources = Annotated[list[Source], Field(min_length=1), OneOrMore]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Tokenizer(Section):
    vocab_size: int | None = Field(None, ge=257)
    """Train a byte-level BPE tokenizer of this size on the training rows."""
    source: Word | None = None
    """Take the tokenizer from this folder or Hub id instead."""


class Model(Section):
    source: Annotated[list[Word], Field(min_length=1), OneOrMore] | None = None
    """A Hub id, a folder, a run, `recipe:NAME`, or a list of these to try in order."""
    revision: Word | None = None
    """The branch, tag or commit of a Hub model."""
    trust_remote_code: Switch = False
    """Run Python code that comes with the model."""
    allow_pickle: Switch = False
    """Load `.bin` weights when there are no safetensors."""
    architecture: dict[str, Any] | None = None
    """To train from scratch: `model_type` and other fields of a transformers config."""
    tokenizer: Tokenizer | None = None
    """To train from scratch: the tokenizer."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.source is None) == (self.architecture is None):
            raise ValueError("set either source or architecture")
        if self.architecture is None:
            if self.tokenizer:
                raise ValueError("tokenizer only applies with architecture")
        elif "model_type" not in self.architecture:
            raise ValueError("architecture needs a model_type, such as gpt2 or llama")
        elif not self.tokenizer or not (self.tokenizer.source or self.tokenizer.vocab_size):
            raise ValueError("architecture needs tokenizer.vocab_size or tokenizer.source")
        return self


class Data(Section):
    train: Sources
    """One source or a list of them."""
    eval: Sources | None = None
    """Held-out sources. Without them, `holdout` applies."""
    holdout: groups.Fraction = 0.1
    """The share of rows to hold out; 0 for none."""
    split_seed: Seed = 0
    """Seeds the held-out split, which `seed` does not move."""
    group_by: Word | None = None
    """Rows that share this field stay on one side of the split."""
    format: Format = "auto"
    """The rows' format; `auto` detects it from the fields."""
    columns: dict[Column, Word] = {}
    """Maps our field names to the file's, as in `{prompt: ticket, completion: reply}`."""
    ignore: Annotated[list[Word], OneOrMore] = []
    """Fields to leave unread, such as a `context` or a `label` that means something else."""
    template: str = "auto"
    """`auto` (the model's, or else `alpaca`), `model`, `alpaca`, `chatml`, `plain`, a Jinja file, or a template itself."""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}` or `{date: 2025-01-31}`. They are saved with the model."""
    system: Word | None = Field(None, min_length=1)
    """A system prompt for conversations that have none. It is saved with the model."""
    reasoning: Literal["auto", "inline", "drop"] = "inline"
    """Reasoning is trained in the template's own form. If it has none, `inline` puts it before the answer in `<think>` tags, and `auto` leaves it out. `drop` never trains it."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The longest row, in tokens. By default a conversation may fill the model's context, and so may a row of text up to 2,048."""
    blocks: Switch = False
    """Join text rows and cut them into blocks of `max_length`."""
    loss_on: Literal["responses", "last", "all"] = "responses"
    """What is trained of a conversation: every answer, the last one, or all its text. Plain text is always trained whole."""
    too_long: Literal["auto", "cut", "split", "drop", "stop"] = "auto"
    """What happens to a longer row. `auto` and `split` continue text in further rows. Under `auto`, a conversation is cut only to a `max_length` that you set, and otherwise stops the run, as a window of a series always does."""
    bad_rows: Literal["stop", "drop"] = "stop"
    """What happens to a row that cannot be read."""
    series: Series = Series.model_construct()
    """How numeric series become tokens."""
    choices: Choices = None
    """Answers are restricted to these: a list, or `auto` for the training rows' answers."""
    max_new_tokens: Count | None = None
    """The longest answer that is generated for `metrics`. By default, the longest held-out answer, plus half of it or 16 if that is more; under GRPO, `objective.max_new_tokens`."""
    also_eval: dict[SetName, Sources] = {}
    """Further held-out sets by name, as in `{general: FILE}`, which is scored as `general/eval_loss`."""

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: list[Source]) -> list[Source]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("give every source a weight, or none")
        return sources

    def complete(self, source: Source) -> Source:
        """The source with this section's format and columns where it has none of its own."""
        columns = self.columns if source.columns is None else source.columns
        return source.model_copy(
            update={"format": source.format or self.format, "columns": columns}
        )

    @property
    def local_sources(self) -> list[Source]:
        return [source for source in [*self.train, *(self.eval or [])] if not source.on_hub]

    @property
    def has_series(self) -> bool:
        return any(self.complete(source).format == "series" for source in self.train)


class Hardware(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes CUDA, then Apple's MPS, then the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a CUDA GPU that has it, fp16 on an older one unless the model overflows in it, and fp32 elsewhere."""
    quantization: Literal["none", "nf4"] = "none"
    """Keep the frozen base in 4 bits."""
    backend: Literal["transformers", "unsloth"] = "transformers"
    """Who loads the model and adds the adapter."""
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    """The precision of float32 matrix products on a CUDA GPU."""
    devices: Count = 1
    """Processes on each machine: one per GPU, or a share of the cores each."""
    nodes: Count = 1
    """Machines."""
    threads: Count | None = None
    """CPU threads for each process. By default, the cores that it may use."""
    tokens_per_pass: Count | None = None
    """Tokens in one forward pass; a longer row goes alone. By default, chosen from the model's size and the device's memory."""
    gradient_checkpointing: Switch = False
    """Recompute activations, to save memory."""
    padded: Switch = False
    """Use the model's stock forward pass on padded rows."""

    @field_validator("tokens_per_pass", "threads", mode="before")
    @classmethod
    def _auto_is_unset(cls, value: Any) -> Any:
        return None if value == "auto" else value


class Trainer(Section):
    kind: Literal["hf", "sft"] = "hf"
    """The Trainer of transformers, or the SFTTrainer of TRL."""


class Train(Section):
    learning_rate: float = Field(2e-4, gt=0)
    """The peak learning rate."""
    batch_size: Count = 8
    """Rows in one optimizer step, on any hardware. A pair is one row, as is a prompt with all its samples."""
    max_steps: Count | None = None
    """Optimizer steps. Setting it clears `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the data; 1 if neither is set. Setting it clears `max_steps`."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the rate falls after the warm-up."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The share of steps over which the rate rises."""
    floor_ratio: float = Field(0.0, ge=0, le=1)
    """The rate at the end, as a share of the peak."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip gradients to this norm; 0 for no clipping."""
    neftune_alpha: float = Field(0.0, ge=0)
    """The strength of noise on the embeddings (NEFTune)."""
    log_every: Count = 10
    """Steps between logged losses."""
    eval_every: Count = 100
    """Steps between evaluations. There is always one before the first step and one after the last."""
    save_every: Count = 100
    """Steps between checkpoints. There is always one after the last step."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep."""
    keep_best: Switch = False
    """Return the weights with the best `best_by` instead of the last."""
    patience: Count | None = None
    """Stop after this many evaluations without a better `best_by`."""
    best_by: str = "eval_loss"
    """The score that `keep_best` and `patience` go by. It is taken at every evaluation. Under GRPO, the default stands for `reward`."""
    init_from: Word | None = None
    """Start from the weights of this run or checkpoint."""
    args: dict[str, Any] = {}
    """Other fields of `TrainingArguments`. One that would have no effect is refused."""
    callbacks: Annotated[list[dict[str, Any]], OneOrMore] = []
    """`TrainerCallback`s, each as `{_target_: module.Class, argument: value}`. Their code counts in the id."""

    @field_validator("callbacks")
    @classmethod
    def _name_classes(cls, callbacks: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(map(has_target, callbacks)):
            raise ValueError("write each as {_target_: module.Class}, without a folder or .py")
        return callbacks

    @field_validator("args")
    @classmethod
    def _not_owned(cls, args: dict[str, Any]) -> dict[str, Any]:
        if reasons := [reason for name in args if (reason := refusal(name))]:
            raise ValueError("; ".join(reasons))
        return args

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.max_steps and self.epochs:
            raise ValueError("set max_steps or epochs, not both")
        return self


class Vocab(Section):
    tokens: list[Annotated[Word, Field(min_length=1)]] | str | None = None
    """Tokens to add, or to train if they exist: a list, a file with one on each line, or `series`, which series data implies."""
    train: Literal["new", "all"] = "new"
    """With an adapter: train only the new tokens' rows, or all of the embeddings and the head."""
    untrained: Literal["train", "freeze"] = "train"
    """With an adapter: whether to train the rows of chat tokens that the base never learnt."""
    init: Literal["spelling", "values"] = "spelling"
    """A new token starts near the tokens that spelt it. With `values`, those of a series start on a smooth curve, so that near values are alike."""
    rate_ratio: float = Field(1.0, gt=0)
    """The learning rate of the embeddings and the head, as a share of `train.learning_rate`."""


class Alerts(Section):
    loss_above: float | None = None
    """Raise an alert when a logged loss is above this."""
    after_step: int = Field(0, ge=0)
    """The first step at which `loss_above` applies."""


class Backup(Section):
    dir: Word | None = None
    """Write each checkpoint as a `.tar.gz` under this folder."""
    keep: Count = 3
    """How many of the newest backups to keep."""


class Samples(Section):
    prompts: Annotated[list[Word], OneOrMore] = []
    """Prompts to answer at each evaluation."""
    max_new_tokens: Count = 64
    """The longest answer."""


class Recipe(Section):
    training_revision: int = Field(TRAINING_REVISION, ge=1, le=TRAINING_REVISION)
    """An earlier revision applies its own defaults, and continues or hands back the runs that it stored."""
    name: Word = Field("run", min_length=1)
    """Groups runs in `output_dir`. By default, the recipe's file name."""
    seed: Seed = 42
    """Seeds the new weights, the order of rows and dropout."""
    output_dir: Word = Field("outputs", min_length=1)
    """Where runs, sweeps and the token cache go."""
    merge: Switch = True
    """Merge the adapter into `model/`. In a sweep, only the winner's."""
    private: Annotated[list[Annotated[Word, Field(min_length=1)]], OneOrMore] = []
    """Texts to keep out of cards, reports, summaries, logs and trackers. Whatever `${oc.env:NAME}` gives is added."""
    model: Model
    data: Data
    metrics: Metrics = []
    """Scores of generated answers: `exact_match`, `macro_f1`, `token_f1`, `rouge_l`, `chrf`, `number_match`, `valid_json`, `forecast_error` for a series, or `{_target_: module.function}`, which may add `name` and `lower_is_better`."""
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
        """A copy with other values, at the top level or in one section."""
        if section:
            changes = {section: getattr(self, section).model_copy(update=changes)}
        return self.model_copy(update=changes)

    def conflicts(self) -> list[tuple[str, str]]:
        """Keys that are valid alone but not together, each with the reason."""
        adapter, hardware, train = self.adapter, self.hardware, self.train
        unsloth = hardware.backend == "unsloth"
        kind, rewards = self.objective.kind, {name_of(each): each for each in self.rewards}
        other = [
            name_of(each)
            for each in self.metrics
            if targets_of([each]) != targets_of([rewards.get(name_of(each), each)])
        ]
        unevaluated = not self.data.eval and not self.data.holdout and "/" not in train.best_by
        rules = [
            (hardware.quantization != "none" and adapter.kind == "none", "hardware.quantization",
             "4-bit weights cannot be trained; add an adapter, as in adapter=all_linear"),
            (hardware.quantization != "none" and adapter.kind == "lokr", "hardware.quantization",
             "PEFT's LoKr cannot adapt 4-bit weights; use adapter=all_linear"),
            (self.model.architecture is not None and adapter.kind != "none", "adapter",
             "a model from scratch has no weights to adapt; use adapter=none"),
            (unsloth and adapter.kind != "lora", "hardware.backend",
             "Unsloth runs LoRA adapters only; use hardware=auto"),
            (unsloth and hardware.devices * hardware.nodes > 1, "hardware.devices",
             "Unsloth runs on one device only; use hardware=auto"),
            (unsloth and self.adds_tokens and self.vocab.train == "new", "vocab.train",
             "Unsloth cannot train only the new rows; use vocab.train=all"),
            (self.vocab.init == "values" and not self.adds_series_tokens, "vocab.init",
             "values is for the tokens of a series; use vocab.init=spelling"),
            (self.vocab.rate_ratio != 1 and self.optimizer.kind == "prodigy", "vocab.rate_ratio",
             "Prodigy has one rate for all weights; use vocab.rate_ratio=1"),
            (getattr(adapter, "loraplus_lr_ratio", 1) != 1 and self.optimizer.kind == "prodigy",
             "adapter.loraplus_lr_ratio", "Prodigy has one rate for all weights; use 1"),
            (unsloth and getattr(adapter, "modules_to_save", None), "adapter.modules_to_save",
             "Unsloth trains only the embeddings and the head whole; use vocab.train=all"),
            (train.keep_best and unevaluated, "train.keep_best", "needs held-out data"),
            (train.patience and unevaluated, "train.patience", "needs held-out data"),
            (kind == "grpo" and not any(each["weight"] for each in rewards.values()),
             "objective.rewards", "GRPO needs a reward, as in objective.rewards=[exact_match] or "
             "'objective.rewards=[{_target_: module.function}]'"),
            (PREFERENCE_ACCURACY in self.metrics and self.objective.reads != "pairs", "metrics",
             f"{PREFERENCE_ACCURACY} is a score of pairs, as under objective=dpo"),
            (other, "metrics", f"a reward is called {''.join(other[:1])} too; give it a `name`"),
            (kind != "sft" and self.data.loss_on == "all", "data.loss_on",
             f"objective={kind} trains only answers; use data.loss_on=responses"),
            (kind != "sft" and self.data.blocks, "data.blocks",
             f"objective={kind} cannot join rows; use data.blocks=false"),
            (kind != "sft" and self.data.has_series, "objective", "a series needs objective=sft"),
        ]  # fmt: skip
        own = [*self.objective.scores, *map(name_of, self.scorers)]
        for key, name in (("train.best_by", self.best_by), ("sweep.metric", self.sweep.metric)):
            reason = unknown_score(name, own, self.data.also_eval)
            rules.append((bool(reason) and (key, name) != ("sweep.metric", "auto"), key, reason))
        for name in train.args:
            rules.append((not self.can_use_argument(name), f"train.args.{name}", no_effect(name)))
        return [(key, reason) for broken, key, reason in rules if broken]

    def can_use_argument(self, name: str) -> bool:
        """Whether this field of `TrainingArguments` would have an effect on the run."""
        # Unsloth's loader switches on its own checkpointing.
        checkpointing = self.hardware.gradient_checkpointing and self.hardware.backend != "unsloth"
        return has_effect(name, checkpointing, bool(self.train.callbacks))

    def with_implied_metrics(self) -> Self:
        """A built-in metric that picks the best weights or trial need not be listed too."""
        named = (each.rpartition("/")[2] for each in (self.train.best_by, self.sweep.metric))
        known = {"auto", *LOSSES, *self.objective.scores, *map(name_of, self.scorers)}
        implied = dict.fromkeys(name for name in named if name not in known)
        listed = (each for each in self.metrics if each != PREFERENCE_ACCURACY)  # Pairs have it.
        return self.replace(metrics=[*listed, *implied])

    @property
    def rewards(self) -> list[dict[str, Any]]:
        return getattr(self.objective, "rewards", [])

    @property
    def scorers(self) -> list[Entry]:
        """All that scores generated answers: the rewards, then the other metrics."""
        taken = set(map(name_of, self.rewards))
        return [*self.rewards, *(each for each in self.metrics if name_of(each) not in taken)]

    @property
    def best_by(self) -> str:
        """`train.best_by`, whose default stands for the objective's own score."""
        return self.objective.scores[0] if self.train.best_by == LOSSES[0] else self.train.best_by

    @property
    def longest_answer(self) -> int | None:
        """Of a held-out row, in tokens, if the recipe settles it."""
        own = self.objective.max_new_tokens if isinstance(self.objective, Grpo) else None
        return self.data.max_new_tokens or own

    @property
    def starts_as_base(self) -> bool:
        """Whether the model before the first step computes just what its base does."""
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
