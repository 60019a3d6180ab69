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
from runner.runs.identity import Identity, identify
from runner.runs.precision import precision_notice, settle_precision

if TYPE_CHECKING:
    from runner.data.survey import Survey
    from runner.model.blueprint import Blueprint


@dataclass(frozen=True)
class Inspection:
    blueprint: "Blueprint"
    survey: "Survey"
    identity: Identity | None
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


def _stand_in(parent: "Blueprint") -> str:
    def save(folder: Path) -> None:
        parent.skeleton.config.save_pretrained(folder)
        parent.vocabulary.tokenizer.save_pretrained(folder)

    key = [parent.data.key, parent.skeleton.config.to_json_string()]
    return str(cache_of(parent.recipe).folder("stand-in", key, save))


def inspect(recipe: Recipe, request: Request) -> Inspection:
    """Loads no weights. `recipe` has its hardware resolved."""
    recipe = with_absolute_paths(recipe)
    survey, identity, pending = experiment.survey(recipe), None, []
    try:
        recipe = _pin(recipe, request)
        identity = identify(recipe)
    except _Pending as stage:
        parent = inspect(stage.stage, request.for_stage(stage.name))
        pending = [*parent.pending, f"train the stage {stage.name}"]
        recipe = settle_precision(recipe.replace("model", source=[_stand_in(parent.blueprint)]))
    if (
        (source := recipe.model.source)
        and recipe.model.revision
        and not hub.has_weights(recipe.model)
    ):
        pending.append(f"download the weights of {source[0]}")

    import runner.preload  # noqa: F401
    from runner.model import runtime
    from runner.model.blueprint import draw_up

    with runtime.configured(recipe.hardware.model_copy(update={"device": "cpu"})):
        return Inspection(draw_up(recipe, survey), survey, identity, pending)


def _parameters_by_target(blueprint: "Blueprint") -> dict[str, int]:
    from runner.model.adapters import trained_count
    from runner.model.blueprint import trainable

    counts: Counter[str] = Counter()
    for name, parameter in trainable(blueprint.skeleton).items():
        parts = name.split(".")
        own = ("lora_", "lokr_", "modules_to_save", "token_adapter")
        end = next((n for n, part in enumerate(parts) if part.startswith(own)), len(parts) - 1)
        counts[parts[end - 1]] += trained_count(parameter)
    return dict(counts)


def check(recipe: Recipe, request: Request) -> dict[str, Any]:
    found = inspect(resolve_hardware(recipe), request)

    import numpy as np

    from runner.data.prepare import report_losses
    from runner.training import preflight, suitability

    blueprint, data, identity = found.blueprint, found.blueprint.data, found.identity
    hardware, run = blueprint.recipe.hardware, identity.run if identity else None
    preflight.check_blueprint(blueprint, run)
    report_losses(data, found.survey)
    needed, available, advice = preflight.memory_advice(blueprint)
    if notice := precision_notice(blueprint.recipe):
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
        "duplicates": found.survey.duplicates,
        "overlap": found.survey.overlap,
        "steps": blueprint.plan.steps,
        "epochs": blueprint.plan.steps / blueprint.plan.steps_per_epoch,
        "base_parameters": blueprint.base_parameters,
        "trainable_parameters": blueprint.trainable_parameters,
        "trainable_by_target": _parameters_by_target(blueprint),
        "device": hardware.device,
        "precision": hardware.precision,
        "padded_because": suitability.known_obstacle(blueprint.skeleton, hardware),
        "estimated_peak_memory_mb": round(needed / 2**20),
        "available_memory_mb": round(available / 2**20),
        "fits": needed <= available,
        "to_save_memory": advice,
        "pending": found.pending,
    }


def preview(found: Inspection, limit: int, held_out: bool) -> Iterator[dict[str, Any]]:
    from runner.data.prepare import report_losses
    from runner.data.survey import rename

    data = found.blueprint.data
    report_losses(data, found.survey)
    rows = data.eval if held_out else data.train
    for index in range(min(limit, len(rows))):
        row, source = rows[index], rename(rows.source(index), data.moved)
        yield {"source": source, "input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}


def rehearse(recipes: list[Recipe], on_this_machine: bool) -> int:
    """Raises what the recipes' runs would raise before loading; returns the most memory needed.

    The base is downloaded here, once and in sight, as the trials themselves are quiet.
    """
    from runner.data.prepare import report_losses
    from runner.training import preflight
    from runner.training.trackers import check_tracker
    from runner.training.trainers import check_extra_arguments

    needs, reported, warnings = [0], set(), []
    for recipe in recipes:
        found = inspect(recipe, Request())
        check_extra_arguments(recipe)
        if found.blueprint.data.key not in reported:
            report_losses(found.blueprint.data, found.survey)
            reported.add(found.blueprint.data.key)
        if on_this_machine:
            check_tracker(recipe)
            warnings += preflight.warnings_before_download(found.blueprint)
            needs.append(preflight.needed_bytes(found.blueprint))
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    for recipe in recipes:
        hub.fetch_weights(recipe.model)
    return max(needs)
