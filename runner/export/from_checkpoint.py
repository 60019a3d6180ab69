"""Rebuilds a run's `adapter/`, or `model/` if it has no adapter, from its last checkpoint."""

from runner.errors import UserError
from runner.export.streamed_trained import export_streamed
from runner.export.trained import export_trained
from runner.model import runtime
from runner.model.loader import hardware_for
from runner.model.plan import plan_run, trainable
from runner.model.tensor_files import TensorFile
from runner.model.token_rows import with_untrained_tokens
from runner.model.weights import set_weights
from runner.runs import hub
from runner.runs.checkpoints import final_weights
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe
from runner.runs.summary import Lineage, Verification


def export_checkpoint(run: Run) -> Verification:
    recipe = run.recipe.replace(hardware=hardware_for(run.recipe))
    with runtime.configured(recipe.hardware):
        hub.fetch_weights(recipe.model)
        plan, _ = with_untrained_tokens(plan_run(ResolvedRecipe(recipe, run.identity or {})))
        if plan.data.tokenizer_hash != (run.summary.lineage or Lineage()).tokenizer_hash:
            raise UserError("Its recipe now gives another tokenizer than it was trained with.")
        weights = TensorFile(final_weights(run))
        if run.recipe.hardware.sharding == "none":
            model = plan.build_model()
            set_weights(trainable(model), weights)
            (verified,) = export_trained(plan, model, run).values()
        else:
            (verified,) = export_streamed(plan, weights, run).values()
    return verified
