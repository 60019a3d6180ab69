"""Takes one run from its recipe to its model: resolve, plan, train, export, merge and score.

Torch is imported only once there is work to do, so a finished run or bad input is reported at once.
With several processes, rank 0 alone runs this file, and the others join it to train.
"""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING

from runner import final_scores
from runner.config.schema import Recipe
from runner.distributed import rank_launcher, ranks
from runner.errors import UserError
from runner.export.card import set_license, write_card
from runner.export.rebuild import merge, repair
from runner.model.unsloth_import import import_unsloth
from runner.resolve import PendingStage, resolve
from runner.runs import exports, locks, recovery, storage, trust
from runner.runs.checkpoints import has_begun
from runner.runs.folder import Run, RunLog
from runner.runs.identity import ResolvedRecipe
from runner.runs.lineage import explaining_lost_rows
from runner.runs.request import Request
from runner.runs.summary import Verification
from runner.system.console import log
from runner.upgrade import check_earlier_run

if TYPE_CHECKING:
    from runner.model.plan import RunPlan
    from runner.model.traits import CausalLM


def run(recipe: Recipe, request: Request) -> Run:
    """Trains the recipe, continues its unfinished run, or returns its finished one."""
    return ranks.on_rank_zero(recipe.hardware, partial(_run, recipe, request))


@locks.claiming()
def _run(recipe: Recipe, request: Request) -> Run:
    resolved = _with_stages_trained(recipe, request)
    recipe = resolved.recipe
    trust.remember_recipe(recipe)

    if request.is_met_by(resolved.run) and _is_usable(resolved):
        log.info(f"Run {resolved.id} is already trained; --fresh trains it again.")
    else:
        with explaining_lost_rows(resolved):
            _check_rows(recipe)
        if rank_launcher.must_start_ranks(recipe.hardware):
            return rank_launcher.run_on_each_device(partial(run, recipe, request), recipe.hardware)
        with locks.hold(resolved.run.output_dir, resolved.id, f"Run {resolved.id}", request.wait):
            # The process that we waited for may have done the work.
            if not request.is_met_by(resolved.run):
                _train(resolved, request)

    # The run is already marked as finished, so a failed merge or metric loses no training.
    if recipe.merge and resolved.run.is_finished:
        merge(resolved.run)
    if resolved.run.is_finished and recipe.license not in (None, resolved.run.recipe.license):
        set_license(resolved.run, recipe.license)
    if final_scores.is_due(resolved.run, recipe):
        final_scores.score(resolved.run, recipe)
    return resolved.run


def _with_stages_trained(recipe: Recipe, request: Request) -> ResolvedRecipe:
    """Resolves the recipe, after training any other recipes that produce its base model."""
    resolved = resolve(recipe, request.config_dir)
    is_new = isinstance(resolved, PendingStage) or not has_begun(resolved)
    if is_new and not request.group:  # A sweep has made this check for all its trials.
        check_earlier_run(recipe, request)
    while isinstance(resolved, PendingStage):
        _check_rows(resolved.recipe)
        stage_run = _run(resolved.stage, request.for_stage())
        resolved = resolve(resolved.based_on(stage_run.path), request.config_dir)
    return resolved.under_current_revision() if request.fresh else resolved


def _is_usable(resolved: ResolvedRecipe) -> bool:
    """Repairs a finished run. Returns False if it is beyond repair and must be trained again."""
    run = resolved.run
    if run.is_finished:
        recovery.restore(resolved)
        try:
            repair(run)
        except UserError as error:
            log.warning(f"{error} It is trained again.")
            for folder in exports.damaged(run):
                storage.set_aside(folder, "damaged")
            return False
    return True


def _check_rows(recipe: Recipe) -> None:
    """Reads the data early, so that a bad row is reported before torch loads or anything trains."""
    from runner.data.scan import scan_data
    from runner.scoring.sets import check_sets

    scan_data(recipe)
    # A metric's module may import transformers, and Unsloth has to come first.
    check_sets(recipe, import_functions=recipe.hardware.backend != "unsloth")


def _train(resolved: ResolvedRecipe, request: Request) -> None:
    # Stdout is for results, so whatever a library prints goes to stderr.
    with redirect_stdout(sys.stderr), RunLog() as run_log:
        if resolved.recipe.hardware.backend == "unsloth":
            import_unsloth()
        import runner.system.preload  # noqa: F401
        from runner.model import runtime
        from runner.model.plan import plan_run
        from runner.series.backtests import remember_trained_windows
        from runner.training.launch import load_model, train
        from runner.training.preflight import prepare_to_train, require_same_rows
        from runner.training.recorder import Recorder

        with runtime.configured(resolved.recipe.hardware):
            with explaining_lost_rows(resolved):
                plan = plan_run(resolved)
                require_same_rows(plan)
            plan, model = load_model(prepare_to_train(plan))
            # Nothing was written so far, so wrong input has cost nothing.
            with Recorder(plan, request, run_log) as recorder:
                if train(plan, model, recorder, request):
                    verified = _export(plan, model, recorder.run)
                    remember_trained_windows(recorder.run, plan.scan)
                    for folder in (recorder.run.path / name for name in verified):
                        write_card(recorder.run, recorder.summary, folder)
                        trust.remember_export(folder)
                    recorder.finish(verified)


def _export(plan: "RunPlan", model: "CausalLM", run: Run) -> dict[str, Verification]:
    from runner.distributed.tensors import borrowing
    from runner.export.streamed_trained import export_streamed
    from runner.export.trained import export_trained
    from runner.model.plan import trainable

    if not ranks.is_sharded(plan.recipe.hardware):
        return export_trained(plan, model, run)
    with borrowing(trainable(model)) as weights:
        return export_streamed(plan, weights, run)
