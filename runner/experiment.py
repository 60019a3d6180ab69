"""The single runner: recipe -> data -> model -> trainer -> run folder.

Torch is imported only once there is work to do, so a finished run and a mistake answer at once.
"""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.compose import compose
from runner.config.inputs import with_absolute_paths
from runner.config.machine import resolve_hardware
from runner.config.overrides import quote
from runner.config.schema import Recipe
from runner.console import count, log, screen
from runner.errors import UserError
from runner.export.card import write_cards
from runner.export.merging import merge
from runner.model.unsloth_import import import_unsloth
from runner.runs import hub, locks, resolve
from runner.runs.cache import cache_of
from runner.runs.folder import Run, RunLog
from runner.runs.identity import ResolvedRecipe, identify
from runner.runs.opening import open_folder
from runner.runs.precision import settle_precision
from runner.runs.summary import Summary
from runner.training.process_group import ProcessGroup

if TYPE_CHECKING:
    from runner.data.scan import Scan
    from runner.model.plan import RunPlan


@dataclass(frozen=True)
class Request:
    """What belongs to one command, and never to a recipe."""

    fresh: bool = False
    config_dir: Path | None = None
    pause_at: float | None = None
    """A share of the schedule, at which a sweep wants the run to pause."""
    group: str | None = None
    wait: bool = False
    """For another process that holds the run, instead of refusing."""
    stages: tuple[str, ...] = ()
    """The names of the stages that led to this one."""

    def for_stage(self, name: str) -> "Request":
        return Request(config_dir=self.config_dir, wait=True, stages=(*self.stages, name))


def run(recipe: Recipe, request: Request, downstream: tuple[Recipe, ...] = ()) -> Run:
    """Train the recipe, continue it, or hand back its finished run."""
    recipe = resolve_hardware(with_absolute_paths(recipe))
    team = ProcessGroup.join(recipe.hardware)
    if not team.leads:
        screen.setLevel(logging.ERROR)
    recipe = settle_precision(pin(recipe, partial(_run_stage, (*downstream, recipe), request)))
    identity = team.lead(lambda: identify(recipe))
    if not team.lead(lambda: is_far_enough(identity.run, request)):
        # A later stage's bad row should not wait for this one to train.
        team.lead(lambda: [scan(each) for each in (*downstream, recipe)])
        if team.size == 1 and recipe.hardware.devices * recipe.hardware.nodes > 1:
            from runner.training.ranks import run_on_each_device

            return run_on_each_device(partial(run, recipe, request), recipe.hardware)
        with ExitStack() as stack:
            lock = locks.hold(
                Path(recipe.output_dir), identity.id, f"Run {identity.id}", request.wait
            )
            team.lead(lambda: stack.enter_context(lock))
            # The process that we waited for may have done the work.
            if not team.lead(lambda: is_far_enough(identity.run, request)):
                # Results go to stdout; whatever a library prints is not one.
                with redirect_stdout(sys.stderr):
                    _train(identity, request, team)
    elif not request.stages:
        log.info(f"Run {identity.id} is already trained; --fresh trains it again.")
    result = team.lead(lambda: identity.run)
    if recipe.merge and team.lead(lambda: result.summary.status == "finished"):
        team.lead(lambda: merge(result))
    return result


def _train(identity: ResolvedRecipe, request: Request, team: ProcessGroup) -> None:
    recipe, started = identity.recipe, time.monotonic()
    if recipe.hardware.backend == "unsloth":
        import_unsloth()
    import runner.preload  # noqa: F401
    from runner.data.prepare import warn_about_rows
    from runner.export.trained import export_trained
    from runner.model import runtime
    from runner.model.plan import plan_run
    from runner.training import preflight
    from runner.training.baseline import baseline_memory
    from runner.training.recorder import Recorder
    from runner.training.session import Session

    with RunLog() as run_log, runtime.configured(recipe.hardware):
        runtime.reset_peak_memory(recipe.hardware)
        rows = scan(recipe)
        plan = team.leader_first(lambda: plan_run(recipe, rows))
        team.lead(lambda: preflight.check_plan(plan, identity.run))
        summary = team.lead(lambda: preflight.first_summary(identity, plan, rows.held_out_hash))
        _announce(plan, summary)
        warn_about_rows(plan.data, rows)
        team.lead(lambda: _fetch_base(plan))
        model = _build_model(plan, summary)

        # Nothing was written so far, so wrong input has cost nothing.
        folder, checkpoint, progress = team.lead(lambda: open_folder(identity, request.fresh))
        summary.take(progress)
        summary.path, summary.resumed_from = str(folder.path), progress.steps or None
        with folder.recording(summary) if team.leads else nullcontext():
            recorder = None
            if team.leads:
                run_log.write_to(folder)
                recorder = Recorder(folder, recipe, summary, progress, request.group)
            pause_at = pause_step(plan.batches.steps, request.pause_at)
            padded = summary.padded_because is not None
            session = Session(plan, model, padded, folder, team, recorder, progress, started)
            baseline = baseline_memory(identity, plan.data.key, team)
            with closing(recorder) if recorder else nullcontext():
                session.train(checkpoint, pause_at, baseline)
            if progress.done and team.leads:
                trained = time.monotonic()
                summary.exports = export_trained(model, plan.vocabulary.tokenizer, recipe, folder)
                summary.elapsed_seconds += time.monotonic() - trained
                write_cards(folder, summary)
            summary.status = "finished" if progress.done else "paused"


def _announce(plan: "RunPlan", summary: Summary) -> None:
    counts = plan.data.counts
    template = f", {counts.template} template" if counts.template else ""
    log.info(
        f"Training {summary.name} ({summary.id}) on {plan.recipe.hardware.device}: "
        f"{count(plan.batches.steps, 'step')} over {count(len(plan.data.train), 'example')} "
        f"({', '.join(counts.formats)}{template}), {summary.trainable_parameters:,} parameters."
    )


def _fetch_base(plan: "RunPlan") -> None:
    """Last of all that comes before the weights, as it may take long."""
    from runner.training.preflight import warnings_before_download
    from runner.training.trackers import check_tracker

    check_tracker(plan.recipe)
    for warning in warnings_before_download(plan):
        log.warning(warning)
    hub.fetch_weights(plan.recipe.model)


def _build_model(plan: "RunPlan", summary: Summary) -> Any:
    from safetensors.torch import load_file

    from runner.training import checkpoints as snapshots
    from runner.training import padding

    recipe, model = plan.recipe, plan.build_model()
    if recipe.train.init_from:
        snapshots.set_weights(model, load_file(recipe.train.init_from))
    summary.padded_because = padding.padding_reason(
        model, recipe.hardware, plan.data.counts.max_length
    )
    if summary.padded_because:
        log.info(f"Padding rows, as {summary.padded_because}.")
    return model


def pin(recipe: Recipe, stage: Callable[[str], Run]) -> Recipe:
    return resolve.pin_model(resolve.pin_data(recipe), stage)


def stage_recipe(name: str, child: Recipe, request: Request) -> Recipe:
    """A stage inherits the output folder and the device, and nothing else."""
    if name in request.stages:
        raise UserError(
            f"model.source: stages form a cycle: {' -> '.join([*request.stages, name])}."
        )
    recipe = compose([f"recipe={quote(name)}"], request.config_dir).recipe
    recipe = recipe.replace(output_dir=child.output_dir, merge=True)
    return recipe.replace("hardware", device=child.hardware.device)


def _run_stage(downstream: tuple[Recipe, ...], request: Request, name: str) -> Run:
    return run(stage_recipe(name, downstream[-1], request), request.for_stage(name), downstream)


def scan(recipe: Recipe) -> "Scan":
    from runner.data.scan import scan_data

    return scan_data(resolve.pin_data(recipe).data, cache_of(recipe))


def pause_step(planned_steps: int, share: float | None) -> int | None:
    return None if share is None else max(1, round(planned_steps * share))


def is_far_enough(run: Run, request: Request) -> bool:
    if request.fresh or not run.exists:
        return False
    summary = run.summary
    if summary.status == "finished":
        return run.adapter_dir.is_dir() or run.model_dir.is_dir()
    planned = summary.planned_steps or 0
    pause = pause_step(planned, request.pause_at)
    return pause is not None and pause <= summary.steps < planned and summary.status != "failed"
