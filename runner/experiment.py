"""The single runner: recipe -> data -> model -> trainer -> run folder.

Torch is imported only once there is work to do, so a finished run and a mistake answer at once.
"""

import logging
import sys
import time
from contextlib import ExitStack, closing, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.schema import Recipe
from runner.console import log, screen
from runner.data.scan import scan_data
from runner.export.card import write_cards
from runner.export.merging import merge
from runner.model.unsloth_import import import_unsloth
from runner.runs import locks
from runner.runs.folder import Run, RunLog
from runner.runs.identity import ResolvedRecipe
from runner.runs.opening import open_folder
from runner.runs.request import Request, pause_step
from runner.runs.resolve import PendingStage, resolve
from runner.runs.summary import Summary
from runner.training.process_group import ProcessGroup

if TYPE_CHECKING:
    from runner.model.plan import RunPlan


def run(recipe: Recipe, request: Request) -> Run:
    """Train the recipe, continue it, or hand back its finished run."""
    team = ProcessGroup.join(recipe.hardware)
    if not team.leads:
        screen.setLevel(logging.ERROR)
    while isinstance(
        identity := team.lead(partial(resolve, recipe, request.config_dir)), PendingStage
    ):
        scan_data(identity.recipe)
        recipe = identity.based_on(run(identity.stage, request.for_stage()).path)
    recipe = identity.recipe
    if not team.lead(lambda: request.is_met_by(identity.run)):
        team.lead(lambda: scan_data(recipe))
        if team.size == 1 and recipe.hardware.devices * recipe.hardware.nodes > 1:
            from runner.training.ranks import run_on_each_device

            return run_on_each_device(partial(run, recipe, request), recipe.hardware)
        with ExitStack() as stack:
            lock = locks.hold(
                Path(recipe.output_dir), identity.id, f"Run {identity.id}", request.wait
            )
            team.lead(lambda: stack.enter_context(lock))
            # The process that we waited for may have done the work.
            if not team.lead(lambda: request.is_met_by(identity.run)):
                # Results go to stdout; whatever a library prints is not one.
                with redirect_stdout(sys.stderr):
                    _train(identity, request, team)
    else:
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
    from runner.export.trained import export_trained
    from runner.model import runtime
    from runner.model.plan import plan_run
    from runner.training import preflight
    from runner.training.baseline import baseline_memory
    from runner.training.recorder import Recorder, first_summary
    from runner.training.session import Session

    with RunLog() as run_log, runtime.configured(recipe.hardware):
        runtime.reset_peak_memory(recipe.hardware)
        plan = team.leader_first(lambda: plan_run(identity))
        team.lead(lambda: preflight.prepare_to_train(plan))
        summary = team.lead(lambda: first_summary(plan))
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
