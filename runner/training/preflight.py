"""Checks that need the blueprint but no weights, and the summary that a run starts with."""

from pathlib import Path

from runner.errors import UserError
from runner.model import runtime
from runner.model.blueprint import Blueprint
from runner.model.footprint import Footprint
from runner.model.savings import keys_to_fit
from runner.runs import checkpoints, storage
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.identity import Identity, lineage_of
from runner.runs.precision import precision_notice
from runner.runs.summary import Summary
from runner.training.suitability import known_obstacle
from runner.training.trainers import check_extra_arguments


def check_blueprint(blueprint: Blueprint, run: Run | None) -> None:
    recipe = blueprint.recipe
    check_extra_arguments(recipe)
    needed = Footprint(blueprint).disk_bytes(len(checkpoints.list_checkpoints(run)) if run else 0)
    if (free := storage.free_bytes(Path(recipe.output_dir))) < needed:
        raise UserError(
            f"output_dir: the run needs about {needed / 2**20:,.0f} MB and {recipe.output_dir} has "
            f"{free / 2**20:,.0f} MB free. Make room, or lower train.keep_checkpoints."
        )
    if recipe.train.init_from and (origin := Run(Path(recipe.train.init_from).parents[2])).exists:
        lineage = origin.summary.lineage
        if lineage and lineage.tokenizer_hash != blueprint.data.tokenizer_hash:
            raise UserError(f"train.init_from: {origin.path} has another tokenizer.")
        if origin.recipe.model.source != recipe.model.source:
            raise UserError(f"train.init_from: {origin.path} has another base model.")


def needed_bytes(blueprint: Blueprint) -> int:
    """On one device. Processes on a CPU share its memory."""
    hardware = blueprint.recipe.hardware
    padded = known_obstacle(blueprint.skeleton, hardware) is not None
    each = Footprint(blueprint).peak_bytes(padded)
    return each * (hardware.devices if hardware.device == "cpu" else 1)


def memory_advice(blueprint: Blueprint) -> tuple[int, int, list[str]]:
    """Bytes needed and available on one device, and what to change if it does not fit."""
    needed, available = needed_bytes(blueprint), runtime.device_memory(blueprint.recipe.hardware)
    if needed <= available:
        return needed, available, []
    keys, enough = keys_to_fit(blueprint, lambda each: needed_bytes(each) <= available)
    return needed, available, keys + ["a smaller model"] * (not enough)


def warnings_before_download(blueprint: Blueprint) -> list[str]:
    """The estimate is rough, so a run that seems too large is still tried."""
    needed, available, advice = memory_advice(blueprint)
    too_large = advice and (
        f"This run needs about {needed / 2**30:,.1f} GB of memory, and the device has "
        f"{available / 2**30:,.1f} GB. To make it fit, use {', '.join(advice)}."
    )
    return [each for each in (precision_notice(blueprint.recipe), too_large) if each]


def first_summary(identity: Identity, blueprint: Blueprint, held_out_hash: str | None) -> Summary:
    recipe, data, trained = identity.recipe, blueprint.data, blueprint.trainable_parameters
    if held_out_hash and data.counts.template:
        held_out_hash = digest_value([held_out_hash, recipe.data.loss_on])
    return Summary(
        id=identity.id,
        name=recipe.name,
        status="running",
        planned_steps=blueprint.plan.steps,
        train_examples=len(data.train),
        eval_examples=len(data.eval),
        base_parameters=blueprint.base_parameters,
        trainable_parameters=trained,
        trainable_percent=100 * trained / blueprint.base_parameters,
        data=data.counts,
        lineage=lineage_of(
            identity,
            held_out_hash=held_out_hash,
            tokenizer_hash=data.tokenizer_hash,
            device=runtime.device_name(recipe.hardware),
        ),
    )
