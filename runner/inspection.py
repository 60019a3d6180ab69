"""Works out a recipe's data, steps and memory without training it.

The `check` and `preview` commands use this, and so does the start of a sweep.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

import runner.system.preload  # noqa: F401
from runner.config.machine import planned_rental
from runner.config.schema import Recipe
from runner.config.scores import name_of
from runner.data.stages import save_hashes
from runner.data.store import Example
from runner.data.survey import with_current_path
from runner.export import companion_files
from runner.model import runtime
from runner.model.activations import attention_kernel
from runner.model.adapters import trained_count
from runner.model.compile_choice import reason_not_to_compile
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.processor_files import save_processor_args
from runner.model.roofline import FAST, SLOW
from runner.model.savings import MemoryAdvisor
from runner.model.targets import coverage
from runner.model.token_rows import with_untrained_tokens
from runner.planning import CardPlan, Planned, card_plan
from runner.resolve import PendingStage, resolve
from runner.runs import hub
from runner.runs.cache import cache_of
from runner.runs.folder import TRAINED_ROWS
from runner.runs.identity import ResolvedRecipe
from runner.runs.lineage import check_initial_weights
from runner.runs.pinning import precision_notice
from runner.runs.summary import DataCounts
from runner.scoring import sets
from runner.scoring.restrictions import choices_of
from runner.system.console import log, without_repeats
from runner.training.duration import RunDuration
from runner.training.preflight import (
    check_callbacks_and_sets,
    check_plan,
    hardware_warnings,
    warn_about_plan,
)
from runner.training.trackers import check_tracker

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
# In a parameter's name, PEFT's own part starts with one of these and follows the layer's name.
_PEFT_PREFIXES = ("lora_", "lokr_", "modules_to_save", "token_adapter")


@dataclass(frozen=True)
class CheckedSet:
    """What the `check` command found about one of the extra held-out sets in `data.also_eval`."""

    rows: int
    overlap: int
    """The number of this held-out set's rows whose prompt, or whole text, is also trained on."""
    losses: list[str]
    """The names of this held-out set's scores that need no generated answer."""
    metrics: list[str]
    """The names of this held-out set's scores of generated answers or forecasts."""


@dataclass(frozen=True)
class Check:
    """What training a recipe would do: its data, its steps, its parameters and its memory."""

    id: str | None
    """The run's id, or None while the recipe that produces its base model is not trained yet."""
    objective: str
    status: str
    """The status of the recipe's existing run, or `new` if it has none."""
    data: DataCounts
    """The data's formats, and the numbers of rows that were read, truncated, split and dropped."""
    train_examples: int
    eval_examples: int
    train_tokens: int
    eval_tokens: int
    trained_tokens: int
    """The number of tokens in the training examples that count in the loss."""
    trained_percent: float
    """`trained_tokens` as a percentage of `train_tokens`."""
    lengths: dict[str, int]
    """Percentiles of the training examples' lengths in tokens, from `min` to `max`."""
    duplicates: int
    """The number of training rows that repeat another training row."""
    overlap: int
    """The number of held-out rows that are also trained on."""
    prompt_overlap: int
    """The number of held-out rows whose prompt this run or an earlier stage trains on."""
    files_left_out: dict[str, str]
    """For each file in a data folder that is not read, the reason."""
    metrics: list[str]
    choices: list[str]
    """The answers that generation is restricted to. The list is empty if any answer is allowed."""
    schema: dict[str, Any] | None
    """The JSON Schema that answers follow, which `data.schema` gives or infers."""
    also_eval: dict[str, CheckedSet]
    steps: int
    epochs: float
    base_parameters: int
    trainable_parameters: int
    trainable_by_target: dict[str, int]
    """The number of trainable parameters in each kind of layer, such as `q_proj`."""
    adapted: dict[str, int]
    """The number of weight matrices of each kind that training adapts."""
    not_adapted: dict[str, int]
    """The number of weight matrices of each kind that training leaves as they are."""
    untrained_tokens: list[str]
    """The tokens that the recipe needs but whose embeddings the base model never learnt."""
    device: str
    precision: str
    padded_because: str | None
    """The reason why batches are padded, or None if they are packed."""
    torch_compiled: bool
    """Whether training will use `torch.compile`, if the compiled model passes its check."""
    not_compiled_because: str | None
    estimated_peak_memory_mb: int
    available_memory_mb: int
    fits: bool
    """Whether the estimated peak memory is within the device's available memory."""
    to_save_memory: list[str]
    """The command-line overrides that together make the run fit in memory, or [] if it fits.

    The least costly comes first. If none are enough, the list ends in "a smaller model".
    """
    can_fit: bool
    """Whether the run fits as it is, or with the overrides in `to_save_memory`."""
    memory_mb: dict[str, int]
    """The estimated peak memory by its use, such as `optimizer` or `activations`."""
    tokens_per_pass: int
    """The most tokens in one micro-batch."""
    gradient_checkpointing: bool
    attention: str | None
    """How a CUDA GPU computes attention: `flash`, `row by row` or `padded`. None elsewhere."""
    disk_mb: int
    """The disk space for the run's checkpoints and exports, without the base model's download."""
    callbacks: list[str]
    pending: list[str]
    """The work that must precede training, such as downloading the base model or training it."""
    code: list[str] = field(default_factory=list)
    """A line of text for each piece of custom code that training would run, such as a callback."""
    on: CardPlan | None = None
    """With `check --on CARD`, the time that training would take there."""

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as one dict, with the row counts in `data` moved to its top level."""
        fields: dict[str, Any] = {}
        for name, value in asdict(self).items():
            if name == "data":
                fields |= self.data.model_dump()
            else:
                fields[name] = value
        return fields


def _stand_in(stage: RunPlan) -> Path:
    """Returns a placeholder folder for a base model that another recipe has yet to train.

    The folder holds only a config, a tokenizer, any processor and the hashes of the rows that it
    will be trained on, because estimating the steps and the memory of a run needs no weights.
    """

    def save(folder: Path) -> None:
        stage.skeleton.config.save_pretrained(folder)
        origin = companion_files.tokenizer_origin(stage.recipe.model)
        companion_files.save_tokenizer(stage.vocabulary.tokenizer, folder, origin)
        save_processor_args(stage.recipe.model, folder)
        save_hashes(folder / TRAINED_ROWS, trained)

    trained = stage.scan.trained_hashes
    key = [stage.data.key, stage.skeleton.config.to_json_string(), sha256(trained.data).hexdigest()]
    return cache_of(stage.recipe).folder("stand-in", key, save)


def _plan(resolved: ResolvedRecipe) -> RunPlan:
    """Works out the run's data and batches on the CPU, whichever device the recipe trains on."""
    with runtime.configured(resolved.recipe.hardware.model_copy(update={"device": "cpu"})):
        return plan_run(resolved)


def plan_ahead(
    recipe: Recipe, config_dir: Path | None = None
) -> tuple[RunPlan, dict[str, RunPlan]]:
    """Returns the recipe's `Plan` (its data and batches), and those of its untrained stages.

    A stage is another recipe that must be trained first to produce the base model. While any stage
    is untrained, the id in the `Plan` is not the one that the run will get.
    """
    resolved = resolve(recipe, config_dir)
    if not isinstance(resolved, PendingStage):
        return _plan(resolved), {}
    stage_plan, earlier_stages = plan_ahead(resolved.stage, config_dir)
    plan, _ = plan_ahead(resolved.based_on(_stand_in(stage_plan)))
    return plan, earlier_stages | {resolved.name: stage_plan}


def _layer_of(parameter_name: str) -> str:
    """Returns the last part of the name of a parameter's module, such as `q_proj`."""
    parts = parameter_name.split(".")
    peft_parts = [index for index, part in enumerate(parts) if part.startswith(_PEFT_PREFIXES)]
    layer_path = parts[: peft_parts[0]] if peft_parts else parts[:-1]
    return next(part for part in reversed(layer_path) if part != "base_layer")


def _parameters_by_target(plan: RunPlan) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for name, parameter in trainable(plan.skeleton).items():
        counts[_layer_of(name)] += trained_count(parameter)
    return dict(counts)


def _further_sets(plan: RunPlan) -> dict[str, CheckedSet]:
    """Describes each held-out set of `data.also_eval`, by its name."""
    return {
        held_out.name: CheckedSet(
            rows=len(held_out.order),
            overlap=sets.trained_rows_in(held_out, plan.scan.trained_hashes),
            losses=held_out.loss_names,
            metrics=held_out.score_names,
        )
        for held_out in sets.check_sets(plan.recipe)
        if held_out.name
    }


def _pending_work(recipe: Recipe, stages: list[str]) -> list[str]:
    """Describes what has to be trained or downloaded before the recipe itself can be trained."""
    pending = [f"train the stage {name}" for name in stages]
    model = recipe.model
    if model.source and model.revision and not hub.has_weights(model):
        pending.append(f"download the weights of {model.source[0]}")
    return pending


def check(recipe: Recipe, config_dir: Path | None) -> Check:
    """Reports a recipe's data, steps, parameters and memory, and for a rental its time."""
    found, planned = describe(recipe, config_dir)
    found = with_memory_advice(found, [planned.plan])
    rental = planned_rental()
    if not rental:
        return found
    devices = planned.plan.recipe.hardware.devices
    if devices < (rental.count or 0):
        log.warning(
            f"The run uses {devices} of the {rental.count} cards. hardware.devices says how many."
        )
    parts_at = {pace: RunDuration(planned.plan, rental.card, pace).parts for pace in (FAST, SLOW)}
    on = card_plan([planned], rental, parts_at, fits=found.fits, can_fit=found.can_fit)
    return replace(found, on=on)


def with_memory_advice(found: Check, plans: list[RunPlan]) -> Check:
    """Adds to a check that does not fit the overrides with which all of these runs would."""
    if found.fits:
        return found
    available = min(runtime.device_memory(plan.recipe.hardware) for plan in plans)
    advice = MemoryAdvisor(plans).advice(available)
    last_resort = [] if advice.is_enough else ["a smaller model"]
    overrides = [*advice.overrides, *last_resort]
    return replace(found, to_save_memory=overrides, can_fit=advice.is_enough)


def describe(recipe: Recipe, config_dir: Path | None) -> tuple[Check, Planned]:
    """Plans a recipe, and returns its check without advice on memory and without its time.

    It raises the errors and logs the warnings that the start of training would.
    """
    plan, stages = plan_ahead(recipe, config_dir)
    check_plan(plan)
    warn_about_plan(plan)
    plan, untrained_tokens = with_untrained_tokens(plan)
    adapted, not_adapted = coverage(plan.bare_model(), plan.recipe)
    if notice := precision_notice(plan.recipe):
        log.warning(notice)

    data = plan.data
    hardware = plan.recipe.hardware
    memory = MemoryEstimate(plan)
    memory_parts = memory.parts()
    needed_bytes = sum(memory_parts.values())
    available_bytes = runtime.device_memory(hardware)
    run = plan.resolved.run
    lengths = data.train.lengths()
    not_compiled_because = reason_not_to_compile(plan)
    found = Check(
        id=None if stages else plan.resolved.id,
        objective=plan.recipe.objective.kind,
        status=run.summary.status if run.exists else "new",
        data=data.counts,
        train_examples=len(data.train),
        eval_examples=len(data.eval),
        train_tokens=int(lengths.sum()),
        eval_tokens=int(data.eval.lengths().sum()),
        trained_tokens=data.trained_tokens,
        trained_percent=100 * data.trained_tokens / int(lengths.sum()),
        lengths={name: round(np.percentile(lengths, q)) for name, q in _PERCENTILES.items()},
        duplicates=plan.scan.duplicates,
        overlap=plan.scan.overlap,
        prompt_overlap=plan.scan.prompt_overlap,
        files_left_out={
            str(file): reason
            for source in plan.recipe.data.local_sources
            for file, reason in plan.scan.left_out_of(source).items()
        },
        metrics=list(map(name_of, plan.recipe.scorers)),
        choices=choices_of(plan.recipe),
        schema=plan.scan.schema.content if plan.scan.schema else None,
        also_eval=_further_sets(plan),
        steps=plan.batches.steps,
        epochs=plan.batches.steps / plan.batches.steps_per_epoch,
        base_parameters=plan.base_parameters,
        trainable_parameters=plan.trainable_parameters,
        trainable_by_target=_parameters_by_target(plan),
        adapted=adapted,
        not_adapted=not_adapted,
        untrained_tokens=untrained_tokens,
        device=hardware.device,
        precision=hardware.precision,
        padded_because=plan.padded_because,
        torch_compiled=not not_compiled_because,
        not_compiled_because=not_compiled_because,
        estimated_peak_memory_mb=round(needed_bytes / 2**20),
        available_memory_mb=round(available_bytes / 2**20),
        fits=needed_bytes <= available_bytes,
        to_save_memory=[],
        can_fit=needed_bytes <= available_bytes,
        memory_mb={name: round(size / 2**20) for name, size in memory_parts.items()},
        tokens_per_pass=memory.tokens_per_pass(),
        gradient_checkpointing=hardware.gradient_checkpointing,
        attention=attention_kernel(plan) if hardware.device == "cuda" else None,
        disk_mb=round(memory.disk_bytes() / 2**20),
        callbacks=[entry["_target_"] for entry in plan.recipe.train.callbacks],
        pending=_pending_work(plan.recipe, list(stages)),
    )
    return found, Planned(plan, stages, recipe.hardware)


def first_examples(
    plan: RunPlan, limit: int, held_out: bool
) -> Iterator[tuple[str, Sequence[Example]]]:
    """Yields the first `limit` training or held-out examples, after logging the recipe's warnings.

    Each example comes as its data source and its token sequences: a single sequence, or the chosen
    and the rejected one of a preference pair.
    """
    warn_about_plan(plan)
    examples = plan.data.eval if held_out else plan.data.train
    for index in range(min(limit, len(examples))):
        (group,) = examples.groups([index])
        yield with_current_path(examples.source(index), plan.data.moved), group.rows


def check_trials(trials: list[ResolvedRecipe], on_this_machine: bool) -> int:
    """Raises the errors that a sweep's trials would raise before they load their model.

    Returns the most bytes of memory that one trial needs, or 0 if they run on other machines. The
    base model is downloaded here, once and with visible progress, because trials print nothing.
    """
    plans = list(map(_plan, trials))

    one_plan_per_dataset = {plan.data.key: plan for plan in plans}.values()
    with without_repeats():
        for plan in one_plan_per_dataset:
            warn_about_plan(plan)
    peak_bytes = 0
    warnings = []
    for plan in plans:
        check_callbacks_and_sets(plan)
        check_initial_weights(plan.resolved, plan.data.tokenizer_hash)
        if on_this_machine:
            check_tracker(plan.recipe)
            rank = getattr(plan.recipe.adapter, "rank", None)
            warnings += hardware_warnings(plan, f"A trial of rank {rank}" if rank else "A trial")
            peak_bytes = max(peak_bytes, MemoryEstimate(plan).peak_bytes())
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    for plan in plans:
        hub.fetch_weights(plan.recipe.model)
    for plan in one_plan_per_dataset:
        with_untrained_tokens(plan)
    return peak_bytes
