"""Checks that need the plan but no weights, and the summary that a run starts with."""

from pathlib import Path

from runner.errors import UserError
from runner.model import runtime
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.model.savings import keys_to_fit
from runner.runs import checkpoints, storage
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, lineage_of
from runner.runs.precision import precision_notice
from runner.runs.summary import Summary
from runner.training.padding import known_padding_reason
from runner.training.trainers import check_extra_arguments


def check_plan(plan: RunPlan, run: Run | None) -> None:
    recipe = plan.recipe
    check_extra_arguments(recipe)
    needed = MemoryEstimate(plan).disk_bytes(len(checkpoints.list_checkpoints(run)) if run else 0)
    if (free := storage.free_bytes(Path(recipe.output_dir))) < needed:
        raise UserError(
            f"output_dir: the run needs about {needed / 2**20:,.0f} MB and {recipe.output_dir} has "
            f"{free / 2**20:,.0f} MB free. Make room, or lower train.keep_checkpoints."
        )
    if recipe.train.init_from and (origin := Run(Path(recipe.train.init_from).parents[2])).exists:
        lineage = origin.summary.lineage
        if lineage and lineage.tokenizer_hash != plan.data.tokenizer_hash:
            raise UserError(f"train.init_from: {origin.path} has another tokenizer.")
        if origin.recipe.model.source != recipe.model.source:
            raise UserError(f"train.init_from: {origin.path} has another base model.")


def needed_bytes(plan: RunPlan) -> int:
    """On one device. Processes on a CPU share its memory."""
    hardware = plan.recipe.hardware
    padded = known_padding_reason(plan.skeleton, hardware) is not None
    each = MemoryEstimate(plan).peak_bytes(padded)
    return each * (hardware.devices if hardware.device == "cpu" else 1)


def memory_advice(plan: RunPlan) -> tuple[int, int, list[str]]:
    """Bytes needed and available on one device, and what to change if it does not fit."""
    needed, available = needed_bytes(plan), runtime.device_memory(plan.recipe.hardware)
    if needed <= available:
        return needed, available, []
    keys, enough = keys_to_fit(plan, lambda each: needed_bytes(each) <= available)
    return needed, available, keys + ["a smaller model"] * (not enough)


def warnings_before_download(plan: RunPlan) -> list[str]:
    """The estimate is rough, so a run that seems too large is still tried."""
    needed, available, advice = memory_advice(plan)
    too_large = advice and (
        f"This run needs about {needed / 2**30:,.1f} GB of memory, and the device has "
        f"{available / 2**30:,.1f} GB. To make it fit, use {', '.join(advice)}."
    )
    return [each for each in (precision_notice(plan.recipe), too_large) if each]


def first_summary(identity: ResolvedRecipe, plan: RunPlan, held_out_hash: str | None) -> Summary:
    recipe, data, trained = identity.recipe, plan.data, plan.trainable_parameters
    if held_out_hash and data.counts.template:
        held_out_hash = digest_value([held_out_hash, recipe.data.loss_on])
    return Summary(
        id=identity.id,
        name=recipe.name,
        status="running",
        planned_steps=plan.batches.steps,
        train_examples=len(data.train),
        eval_examples=len(data.eval),
        base_parameters=plan.base_parameters,
        trainable_parameters=trained,
        trainable_percent=100 * trained / plan.base_parameters,
        data=data.counts,
        lineage=lineage_of(
            identity,
            held_out_hash=held_out_hash,
            tokenizer_hash=data.tokenizer_hash,
            device=runtime.device_name(recipe.hardware),
        ),
    )
