"""Everything short of training: what `check` and `preview` show, and what a sweep checks first."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import runner.system.preload  # noqa: F401
from runner.config.schema import Recipe
from runner.config.scores import name_of
from runner.data.scan import rename
from runner.model import runtime
from runner.model.adapters import trained_count
from runner.model.memory import MemoryEstimate, keys_to_fit
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.targets import coverage
from runner.model.token_rows import with_untrained_rows
from runner.resolve import PendingStage, resolve
from runner.runs import hub
from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe
from runner.runs.lineage import check_initial_weights
from runner.runs.pinning import precision_notice
from runner.scoring import sets
from runner.system.console import log
from runner.training.preflight import (
    check_plan,
    check_trainer,
    hardware_warnings,
    warn_about_plan,
)
from runner.training.trackers import check_tracker


def _stand_in(stage: RunPlan) -> Path:
    """A stage's config and tokenizer, which are all that planning needs of its result."""

    def save(folder: Path) -> None:
        stage.skeleton.config.save_pretrained(folder)
        stage.vocabulary.tokenizer.save_pretrained(folder)

    key = [stage.data.key, stage.skeleton.config.to_json_string()]
    return cache_of(stage.recipe).folder("stand-in", key, save)


def _plan(resolved: ResolvedRecipe) -> RunPlan:
    with runtime.configured(resolved.recipe.hardware.model_copy(update={"device": "cpu"})):
        return plan_run(resolved)


def plan_ahead(recipe: Recipe, config_dir: Path | None = None) -> tuple[RunPlan, list[str]]:
    """The plan, and the stages still to be trained. While there are any, its id means nothing."""
    resolved = resolve(recipe, config_dir)
    if isinstance(resolved, PendingStage):
        stage, earlier = plan_ahead(resolved.stage, config_dir)
        return plan_ahead(resolved.based_on(_stand_in(stage)))[0], [*earlier, resolved.name]
    return _plan(resolved), []


def _parameters_by_target(plan: RunPlan) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for name, parameter in trainable(plan.skeleton).items():
        parts = name.split(".")
        own = ("lora_", "lokr_", "modules_to_save", "token_adapter")
        end = next((n for n, part in enumerate(parts) if part.startswith(own)), len(parts) - 1)
        layer = next(part for part in reversed(parts[:end]) if part != "base_layer")
        counts[layer] += trained_count(parameter)
    return dict(counts)


def check(recipe: Recipe, config_dir: Path | None) -> dict[str, Any]:
    plan, stages = plan_ahead(recipe, config_dir)

    data, hardware, model = plan.data, plan.recipe.hardware, plan.recipe.model
    check_plan(plan)
    warn_about_plan(plan)
    plan, untrained_tokens = with_untrained_rows(plan)
    adapted, not_adapted = coverage(plan.bare_model(), plan.recipe)
    if notice := precision_notice(plan.recipe):
        log.warning(notice)
    needed, available = MemoryEstimate(plan).peak_bytes(), runtime.device_memory(hardware)
    pending, run = [f"train the stage {name}" for name in stages], plan.resolved.run
    if model.source and model.revision and not hub.has_weights(model):
        pending.append(f"download the weights of {model.source[0]}")
    lengths = data.train.lengths()
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        "id": None if stages else plan.resolved.id,
        "objective": plan.recipe.objective.kind,
        "status": run.summary.status if run.exists else "new",
        **data.counts.model_dump(),
        "train_examples": len(data.train),
        "eval_examples": len(data.eval),
        "train_tokens": int(lengths.sum()),
        "eval_tokens": int(data.eval.lengths().sum()),
        "trained_tokens": data.trained_tokens,
        "trained_percent": 100 * data.trained_tokens / int(lengths.sum()),
        "lengths": {name: round(np.percentile(lengths, q)) for name, q in percentiles.items()},
        "duplicates": plan.scan.duplicates,
        "overlap": plan.scan.overlap,
        "prompt_overlap": plan.scan.prompt_overlap,
        "files_left_out": {
            str(file): reason
            for source in plan.recipe.data.local_sources
            for file, reason in source.listing().left_out.items()
        },
        "metrics": list(map(name_of, plan.recipe.scorers)),
        "choices": sets.choices_of(plan.recipe),
        "also_eval": {
            each.name: {
                "rows": len(each.order),
                "overlap": each.overlap(plan.scan),
                "losses": each.loss_names,
                "metrics": each.score_names,
            }
            for each in sets.check_sets(plan.recipe)
            if each.name
        },
        "steps": plan.batches.steps,
        "epochs": plan.batches.steps / plan.batches.steps_per_epoch,
        "base_parameters": plan.base_parameters,
        "trainable_parameters": plan.trainable_parameters,
        "trainable_by_target": _parameters_by_target(plan),
        "adapted": adapted,
        "not_adapted": not_adapted,
        "untrained_tokens": untrained_tokens,
        "device": hardware.device,
        "precision": hardware.precision,
        "padded_because": plan.padded_because,
        "estimated_peak_memory_mb": round(needed / 2**20),
        "available_memory_mb": round(available / 2**20),
        "fits": needed <= available,
        "to_save_memory": keys_to_fit(plan, available),
        "callbacks": [entry["_target_"] for entry in plan.recipe.train.callbacks],
        "pending": pending,
    }


def preview(plan: RunPlan, limit: int, held_out: bool) -> Iterator[dict[str, Any]]:
    data = plan.data
    warn_about_plan(plan)
    rows = data.eval if held_out else data.train
    for index in range(min(limit, len(rows))):
        (group,), source = rows.groups([index]), rename(rows.source(index), data.moved)
        own, *others = (
            {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
            for row in group.rows
        )
        yield {"source": source, **own} | ({"rejected": others[0]} if others else {})


def check_trials(trials: list[ResolvedRecipe], on_this_machine: bool) -> int:
    """Raises what the trials would raise before loading; returns the most memory that one needs.

    The base is downloaded here, once and in sight, as the trials themselves are quiet.
    """
    plans = list(map(_plan, trials))

    one_for_each_data = {plan.data.key: plan for plan in plans}.values()
    for plan in one_for_each_data:
        warn_about_plan(plan)
    needs, warnings = [0], []
    for plan in plans:
        check_trainer(plan)
        check_initial_weights(plan.resolved, plan.data.tokenizer_hash)
        if on_this_machine:
            check_tracker(plan.recipe)
            rank = getattr(plan.recipe.adapter, "rank", None)
            warnings += hardware_warnings(plan, "A trial" + f" of rank {rank}" * bool(rank))
            needs.append(MemoryEstimate(plan).peak_bytes())
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    for plan in plans:
        hub.fetch_weights(plan.recipe.model)
    for plan in one_for_each_data:
        with_untrained_rows(plan)
    return max(needs)
