"""Everything short of training: what `check` and `preview` show, and what a sweep checks first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import experiment
from runner.config.inputs import with_absolute_paths
from runner.config.machine import resolve_hardware
from runner.config.schema import Recipe
from runner.console import log
from runner.experiment import Request
from runner.runs import hub
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, identify
from runner.runs.precision import precision_notice, settle_precision

if TYPE_CHECKING:
    from runner.data.scan import Scan
    from runner.model.plan import RunPlan


@dataclass(frozen=True)
class Inspection:
    plan: "RunPlan"
    scan: "Scan"
    identity: ResolvedRecipe | None
    """None while a parent stage is pending, as its weights are part of the id."""
    pending: list[str]


class _Pending(Exception):
    """A stage has not been trained; its tokenizer and config stand in for it."""

    def __init__(self, name: str, stage: Recipe) -> None:
        self.name, self.stage = name, stage


def _pin(recipe: Recipe, request: Request) -> Recipe:
    return settle_precision(experiment.pin(recipe, partial(_finished_stage, recipe, request)))


def _finished_stage(child: Recipe, request: Request, name: str) -> Run:
    stage = resolve_hardware(with_absolute_paths(experiment.stage_recipe(name, child, request)))
    inner = request.for_stage(name)
    try:
        run = identify(_pin(stage, inner)).run
    except _Pending:
        raise _Pending(name, stage) from None
    if not (run.exists and run.summary.status == "finished" and run.model_dir.is_dir()):
        raise _Pending(name, stage)
    return run


def _stand_in(parent: "RunPlan") -> str:
    def save(folder: Path) -> None:
        parent.skeleton.config.save_pretrained(folder)
        parent.vocabulary.tokenizer.save_pretrained(folder)

    key = [parent.data.key, parent.skeleton.config.to_json_string()]
    return str(cache_of(parent.recipe).folder("stand-in", key, save))


def inspect(recipe: Recipe, request: Request) -> Inspection:
    """Loads no weights. `recipe` has its hardware resolved."""
    recipe = with_absolute_paths(recipe)
    scan, identity, pending = experiment.scan(recipe), None, []
    try:
        recipe = _pin(recipe, request)
        identity = identify(recipe)
    except _Pending as stage:
        parent = inspect(stage.stage, request.for_stage(stage.name))
        pending = [*parent.pending, f"train the stage {stage.name}"]
        recipe = settle_precision(recipe.replace("model", source=[_stand_in(parent.plan)]))
    if (
        (source := recipe.model.source)
        and recipe.model.revision
        and not hub.has_weights(recipe.model)
    ):
        pending.append(f"download the weights of {source[0]}")

    import runner.preload  # noqa: F401
    from runner.model import runtime
    from runner.model.plan import plan_run

    with runtime.configured(recipe.hardware.model_copy(update={"device": "cpu"})):
        return Inspection(plan_run(recipe, scan), scan, identity, pending)


def _parameters_by_target(plan: "RunPlan") -> dict[str, int]:
    from runner.model.adapters import trained_count
    from runner.model.plan import trainable

    counts: Counter[str] = Counter()
    for name, parameter in trainable(plan.skeleton).items():
        parts = name.split(".")
        own = ("lora_", "lokr_", "modules_to_save", "token_adapter")
        end = next((n for n, part in enumerate(parts) if part.startswith(own)), len(parts) - 1)
        counts[parts[end - 1]] += trained_count(parameter)
    return dict(counts)


def check(recipe: Recipe, request: Request) -> dict[str, Any]:
    found = inspect(resolve_hardware(recipe), request)

    import numpy as np

    from runner.data.prepare import warn_about_rows
    from runner.training import padding, preflight

    plan, data, identity = found.plan, found.plan.data, found.identity
    hardware, run = plan.recipe.hardware, identity.run if identity else None
    preflight.check_plan(plan, run)
    warn_about_rows(data, found.scan)
    needed, available, advice = preflight.memory_advice(plan)
    if notice := precision_notice(plan.recipe):
        log.warning(notice)
    lengths = data.train.lengths()
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        "id": identity.id if identity else None,
        "status": run.summary.status if run and run.exists else "new",
        **data.counts.model_dump(),
        "train_examples": len(data.train),
        "eval_examples": len(data.eval),
        "train_tokens": int(lengths.sum()),
        "eval_tokens": int(data.eval.lengths().sum()),
        "trained_tokens": data.trained_tokens,
        "trained_percent": 100 * data.trained_tokens / int(lengths.sum()),
        "lengths": {name: round(np.percentile(lengths, q)) for name, q in percentiles.items()},
        "duplicates": found.scan.duplicates,
        "overlap": found.scan.overlap,
        "steps": plan.batches.steps,
        "epochs": plan.batches.steps / plan.batches.steps_per_epoch,
        "base_parameters": plan.base_parameters,
        "trainable_parameters": plan.trainable_parameters,
        "trainable_by_target": _parameters_by_target(plan),
        "device": hardware.device,
        "precision": hardware.precision,
        "padded_because": padding.known_padding_reason(plan.skeleton, hardware),
        "estimated_peak_memory_mb": round(needed / 2**20),
        "available_memory_mb": round(available / 2**20),
        "fits": needed <= available,
        "to_save_memory": advice,
        "pending": found.pending,
    }


def preview(found: Inspection, limit: int, held_out: bool) -> Iterator[dict[str, Any]]:
    from runner.data.prepare import warn_about_rows
    from runner.data.scan import rename

    data = found.plan.data
    warn_about_rows(data, found.scan)
    rows = data.eval if held_out else data.train
    for index in range(min(limit, len(rows))):
        row, source = rows[index], rename(rows.source(index), data.moved)
        yield {"source": source, "input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}


def check_trials(recipes: list[Recipe], on_this_machine: bool) -> int:
    """Raises what the recipes' runs would raise before loading; returns the most memory needed.

    The base is downloaded here, once and in sight, as the trials themselves are quiet.
    """
    from runner.data.prepare import warn_about_rows
    from runner.training import preflight
    from runner.training.trackers import check_tracker
    from runner.training.trainers import check_extra_arguments

    needs, reported, warnings = [0], set(), []
    for recipe in recipes:
        found = inspect(recipe, Request())
        check_extra_arguments(recipe)
        if found.plan.data.key not in reported:
            warn_about_rows(found.plan.data, found.scan)
            reported.add(found.plan.data.key)
        if on_this_machine:
            check_tracker(recipe)
            warnings += preflight.warnings_before_download(found.plan)
            needs.append(preflight.needed_bytes(found.plan))
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    for recipe in recipes:
        hub.fetch_weights(recipe.model)
    return max(needs)
