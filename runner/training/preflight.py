"""Checks a planned run and warns about it before any weights are downloaded or loaded."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.machine import planned_rental
from runner.config.scores import targets_of
from runner.data.tokenization import warn_about_rows
from runner.distributed.ranks import idle_sharding_notice
from runner.errors import UserError
from runner.model import runtime
from runner.model.loader import LoadedModel
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.model.savings import MemoryAdvisor, overrides_to_fit_disk
from runner.model.targets import find_targets
from runner.model.token_rows import with_untrained_tokens
from runner.model.tokenizer import token_warnings
from runner.model.traits import expert_weights, without_adapter_wrapper
from runner.model.vision import attach_vision
from runner.runs import checkpoints, hub, storage
from runner.runs.lineage import check_initial_weights
from runner.runs.pinning import precision_notice
from runner.scoring.losses import tokenized
from runner.scoring.set_warnings import warn_about_sets
from runner.scoring.sets import check_sets
from runner.system.console import count, log
from runner.training.callbacks import callback_makers
from runner.training.trackers import check_tracker


def check_callbacks_and_sets(plan: RunPlan) -> None:
    """Raises a UserError if the recipe's callbacks, metrics or held-out sets cannot be used."""
    callback_makers(plan)
    is_chat = bool(plan.vocabulary.template)
    hardware = plan.recipe.hardware
    skeleton = attach_vision(plan.skeleton, plan.recipe.model, hardware)
    shapes = LoadedModel(skeleton, plan.vocabulary.tokenizer, hardware, is_chat)
    for held_out in check_sets(plan.recipe):
        # Tokenizing the further sets finds a row that the template refuses before training starts.
        if not held_out.is_main:
            tokenized(shapes, plan.recipe, held_out)


def _check_disk(plan: RunPlan) -> None:
    folder = plan.recipe.output_dir
    existing_checkpoints = len(checkpoints.list_checkpoints(plan.resolved.run))
    needed = MemoryEstimate(plan).disk_bytes(existing_checkpoints)
    free = storage.free_bytes(Path(folder))
    if free >= needed:
        return
    overrides = overrides_to_fit_disk(plan, existing_checkpoints, free)
    other = f"type {' '.join(overrides)}" if overrides else "choose an output_dir on a larger disk"
    raise UserError(
        f"output_dir: the run needs about {needed / 2**20:,.0f} MB and {folder} has "
        f"{free / 2**20:,.0f} MB free. Make room, or {other}."
    )


def check_plan(plan: RunPlan) -> None:
    """Raises a UserError for unusable callbacks or scoring, a full disk or a bad `init_from`."""
    check_callbacks_and_sets(plan)
    if not planned_rental():  # Another machine has its own disk.
        _check_disk(plan)
    check_initial_weights(plan.resolved, plan.data.tokenizer_hash)


def _tokens_in_steps(plan: RunPlan, steps: int) -> tuple[int, int]:
    """Returns the number of input tokens and of trained tokens in the run's first `steps` steps."""
    seen = trained = 0
    for step in range(steps):
        for group in plan.data.train.groups(plan.batches.rows(step)):
            seen += len(group)
            trained += group.trained_tokens
    return seen, trained


def require_same_rows(plan: RunPlan) -> None:
    """Refuses to resume a run from an older runner if its data or model would now differ.

    This applies if the run has a lower `training_revision`, the runner's version number for how it
    trains. Its stored counts of examples, parameters and tokens must equal those that its recipe
    gives now.
    """
    if not plan.resolved.is_of_earlier_revision:
        return
    run = plan.resolved.run
    recipe = plan.recipe
    # A backup stores only the counts of steps and tokens, so the other figures are not compared.
    stored = run.summary.model_dump() if run.exists else checkpoints.backed_up_state(plan.resolved)
    figures = {
        "train_examples": ("training examples", len(plan.data.train)),
        "eval_examples": ("held-out examples", len(plan.data.eval)),
        "trainable_parameters": ("trained parameters", plan.trainable_parameters),
        "base_parameters": ("model parameters", plan.base_parameters),
    }
    # GRPO counts the tokens of its samples, and a callback may have made the run skip rows.
    if not (recipe.rewards or recipe.train.callbacks):
        seen, trained = _tokens_in_steps(plan, stored.get("steps", 0))
        figures["tokens_seen"] = "tokens in its steps so far", seen
        figures["trained_tokens"] = "trained tokens in its steps so far", trained
    for key, (name, planned) in figures.items():
        if stored.get(key, planned) != planned:
            raise UserError(f"it had {stored[key]} {name}, and its recipe now gives {planned}.")


def hardware_warnings(plan: RunPlan, subject: str = "This run") -> list[str]:
    """Returns warnings if the model overflows in fp16 or the run seems too large for its device.

    The memory estimate is rough, so a run that seems too large is not refused. `subject` is what
    the memory warning calls the run.
    """
    warnings = []
    if notice := precision_notice(plan.recipe):
        warnings.append(notice)
    if notice := idle_sharding_notice(plan.recipe.hardware):
        warnings.append(notice)
    available = runtime.device_memory(plan.recipe.hardware)
    needed = MemoryEstimate(plan).peak_bytes()
    if needed > available:
        warnings.append(
            f"{subject} needs about {needed / 2**30:,.1f} GB of memory, and the device has "
            f"{available / 2**30:,.1f} GB. {MemoryAdvisor([plan]).advice(available)}."
        )
    return warnings


def _idle_data_keys(plan: RunPlan) -> Iterator[str]:
    """Yields a warning for each limit under `data` that has no effect on this run."""
    data = plan.recipe.data
    rows = plan.scan.training_rows
    if data.max_rows and data.max_rows > rows:
        text = f"data.max_rows={data.max_rows} has no effect, as the data has only "
        text += f"{count(rows, 'training row')}."
        if len(plan.data.train) > rows:
            examples = count(len(plan.data.train), "example")
            text += f" It counts the rows before they are split into {examples}."
        yield text
    if isinstance(data.max_held_out, int):
        idle = "data.max_held_out has no effect, as"
        if data.eval:
            yield f"{idle} all of data.eval is scored. To score less, take a slice of that source."
        elif not data.holdout:
            yield f"{idle} data.holdout is 0."
        elif plan.scan.formats.keys() == {"series"}:
            yield f"{idle} a series is split by time. data.holdout decides where."


def warn_about_plan(plan: RunPlan) -> None:
    """Logs warnings about data and settings that are valid but probably not what the user meant."""
    recipe = plan.recipe
    warn_about_rows(plan.data, plan.scan, plan.vocabulary.tokenizer)
    warn_about_sets(recipe, check_sets(recipe, import_functions=False), plan.scan)
    for warning in _idle_data_keys(plan):
        log.warning(warning)
    train = recipe.train
    if train.best_by != "eval_loss" and not (train.keep_best or train.patience or train.callbacks):
        log.warning("train.best_by alone only marks best_step. train.keep_best=true returns it.")
    if plan.batches.steps == 1 and train.warmup_ratio:
        log.warning(
            "The run has one step, and a warm-up starts at a rate of 0, so nothing will be learnt. "
            "Type train.warmup_ratio=0, or train for more steps."
        )
    for warning in token_warnings(recipe, plan.vocabulary):
        log.warning(warning)
    # A user's reward function gets all of a row's fields, so with one, no field is unused.
    if plan.scan.unused_fields and not targets_of(recipe.rewards):
        log.info(plan.scan.unused_notice)
    if recipe.adapter.kind != "none" and expert_weights(without_adapter_wrapper(plan.skeleton)):
        cause = find_targets(plan.bare_model(), recipe).experts_frozen_because
        if cause:
            log.warning(f"The experts stay frozen, as {cause}. adapter.experts=false accepts that.")


def prepare_to_train(plan: RunPlan) -> RunPlan:
    """Checks a run before training, logs what will be trained, and downloads the base's weights.

    The download comes after the checks, because it may take long. The returned `RunPlan` also
    trains the embeddings of any chat tokens that the base never learnt.
    """
    recipe = plan.recipe
    counts = plan.data.counts
    check_plan(plan)
    template = f", {counts.template} template" if counts.template else ""
    log.info(
        f"Training {recipe.name} ({plan.resolved.id}) on {recipe.hardware.device}: "
        f"{count(plan.batches.steps, 'step')} over {count(len(plan.data.train), 'example')} "
        f"({', '.join(counts.formats)}{template}), {plan.trainable_parameters:,} parameters."
    )
    warn_about_plan(plan)
    check_tracker(recipe)
    for warning in hardware_warnings(plan):
        log.warning(warning)
    hub.fetch_weights(recipe.model)
    final_plan, _ = with_untrained_tokens(plan)
    return final_plan
