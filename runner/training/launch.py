"""Gets every rank a model and a trainer. Rank 0 calls these, and the others follow it."""

from functools import partial
from typing import Any

from safetensors.torch import load_file

from runner.engine.core import Step
from runner.engine.objectives import objective_of
from runner.engine.ranks import ProcessGroup
from runner.engine.weights import set_initial_weights
from runner.model import runtime
from runner.model.adapters import require_magnitudes
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.token_rows import with_untrained_rows
from runner.model.traits import CausalLM, switch_off_dropout
from runner.runs import hub
from runner.runs.identity import ResolvedRecipe
from runner.runs.request import Request, pause_step
from runner.system.console import log
from runner.training.arguments import training_arguments
from runner.training.recorder import Recorder
from runner.training.trainer import RecipeTrainer, ResumePoint


def _load(plan: RunPlan) -> tuple[RunPlan, CausalLM]:
    runtime.reset_peak_memory(plan.recipe.hardware)
    recipe, model = plan.recipe, plan.build_model()
    require_magnitudes(model)
    if recipe.train.init_from:
        set_initial_weights(trainable(model), load_file(recipe.train.init_from))
    if reason := (plan := plan.try_side_by_side(model)).padded_because:
        log.info(f"Padding rows, as {reason}.")
    return plan, model


def _sft_trainer(plan: RunPlan, step: Step, *own: Any, **parts: Any) -> RecipeTrainer:
    from datasets import Dataset
    from trl import SFTTrainer

    class RecipeSFTTrainer(RecipeTrainer, SFTTrainer):
        pass

    for name in ("train_dataset", "eval_dataset"):
        parts[name] = Dataset(parts[name].table, fingerprint=plan.data.key)
    weights = {parameter: parameter.data for parameter in trainable(step.model).values()}
    config = step.model.config.get_text_config()
    expert_loss = getattr(config, "output_router_logits", None)
    trainer = RecipeSFTTrainer(
        plan, step, *own, processing_class=plan.vocabulary.tokenizer, **parts
    )
    # SFTTrainer rounds a 4-bit model's adapter to bf16 and switches on the experts' loss;
    # both trainers are to train the same thing.
    for parameter, data in weights.items():
        parameter.data = data
    if expert_loss is not None:
        config.output_router_logits = expert_loss
    return trainer


def _train(plan: RunPlan, model: CausalLM, stretch: ResumePoint, recorder: Recorder | None) -> bool:
    recipe, group = plan.recipe, ProcessGroup.current()
    limit = MemoryEstimate(plan).tokens_per_pass()
    if not recipe.hardware.tokens_per_pass:  # It may have been halved before the checkpoint.
        limit = min(limit, stretch.stored.get("tokens_per_pass") or limit)
    padded, noise = bool(plan.padded_because), recipe.train.neftune_alpha
    if recipe.objective.kind != "sft":  # It would be noise in each comparison of two answers.
        switch_off_dropout(model)
    step = Step(model, recipe.hardware, limit, padded, recipe.seed, noise, objective_of(recipe))
    runtime.reuse_freed_memory()
    build = _sft_trainer if recipe.trainer.kind == "sft" else RecipeTrainer
    with group.in_step():
        args = training_arguments(plan, resumed=bool(stretch.checkpoint))
        rows = {"train_dataset": plan.data.train, "eval_dataset": plan.data.eval}
        return build(plan, step, stretch, recorder, args=args, **rows).run()


def _follow(resolved: ResolvedRecipe) -> None:
    with runtime.configured(resolved.recipe.hardware):
        hub.fetch_weights(resolved.recipe.model)
        plan, _ = with_untrained_rows(plan_run(resolved))
        _train(*_load(plan), ProcessGroup.current().share(), None)


def load_model(plan: RunPlan) -> tuple[RunPlan, CausalLM]:
    """The adapted model, and the plan with the final decision on padding."""
    ProcessGroup.current().share(partial(_follow, plan.resolved))
    return _load(plan)


def train(plan: RunPlan, model: CausalLM, recorder: Recorder, request: Request) -> bool:
    """True if the run is done, and False if it has paused where it was asked to."""
    pause_at = pause_step(plan.batches.steps, request.pause_at)
    stretch = ResumePoint(recorder.resumed_from, recorder.stored, pause_at)
    return _train(plan, model, ProcessGroup.current().share(stretch), recorder)
