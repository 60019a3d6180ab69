"""Gives every rank a model and a trainer. Rank 0 calls these functions, and the others follow."""

from functools import partial
from typing import Any

from runner.distributed.ranks import ProcessGroup, is_sharded
from runner.distributed.tensors import lend
from runner.engine.compiler import warn_of_plain_training
from runner.engine.engine import Engine
from runner.engine.objectives import objective_of
from runner.model import runtime
from runner.model.adapters import require_magnitudes
from runner.model.compile_choice import reason_not_to_compile
from runner.model.feature_cache import FeatureCache
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.tensor_files import TensorFile
from runner.model.token_rows import with_untrained_tokens
from runner.model.traits import CausalLM, switch_off_dropout
from runner.model.vision import vision_of
from runner.model.weights import set_initial_weights
from runner.runs import hub
from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe
from runner.runs.request import Request, pause_step
from runner.system.console import log
from runner.training.arguments import training_arguments
from runner.training.recorder import Recorder
from runner.training.trainer import RecipeTrainer, logs_trl_figures
from runner.training.trainer_state import ResumePoint


def _load(plan: RunPlan) -> tuple[RunPlan, CausalLM]:
    runtime.reset_peak_memory(plan.recipe.hardware)
    model = plan.build_model()
    require_magnitudes(model)
    if init_from := plan.recipe.train.init_from:
        set_initial_weights(trainable(model), TensorFile(init_from))
    plan = plan.with_packing_tested(model)
    if plan.padded_because:
        log.info(f"Padding rows, as {plan.padded_because}.")
    return plan, model


def _sft_trainer(plan: RunPlan, engine: Engine, *others: Any, **arguments: Any) -> RecipeTrainer:
    """Builds a `RecipeTrainer` that is also TRL's SFTTrainer, and trains the same weights."""
    from datasets import Dataset
    from trl import SFTTrainer

    class RecipeSFTTrainer(RecipeTrainer, SFTTrainer):
        pass

    for name in ("train_dataset", "eval_dataset"):
        arguments[name] = Dataset(arguments[name].table, fingerprint=plan.data.key)
    weights = {parameter: parameter.data for parameter in trainable(engine.model).values()}
    config = engine.model.config.get_text_config()
    expert_loss = getattr(config, "output_router_logits", None)
    trainer = RecipeSFTTrainer(
        plan, engine, *others, processing_class=plan.vocabulary.tokenizer, **arguments
    )
    # SFTTrainer rounds a 4-bit model's adapter to bf16 and switches on the loss that balances
    # experts. Both changes are undone.
    for parameter, data in weights.items():
        parameter.data = data
    if expert_loss is not None:
        config.output_router_logits = expert_loss
    return trainer


def _build_engine(plan: RunPlan, model: CausalLM, resume: ResumePoint) -> Engine:
    recipe = plan.recipe
    tokens = MemoryEstimate(plan).tokens_per_pass()
    if not recipe.hardware.tokens_per_pass:  # Running out of memory may have halved it earlier.
        tokens = min(tokens, resume.stored.get("tokens_per_pass") or tokens)
    if recipe.objective.kind != "sft":  # Dropout would add noise to each comparison of answers.
        switch_off_dropout(model)
    not_compiled_because = reason_not_to_compile(plan)
    if not_compiled_because and recipe.hardware.compile is True:
        warn_of_plain_training(not_compiled_because)
    return Engine(
        model,
        recipe.hardware,
        tokens,
        padded=bool(plan.padded_because),
        objective=objective_of(recipe),
        seed=recipe.seed,
        neftune_alpha=recipe.train.neftune_alpha,
        measures_tokens=logs_trl_figures(plan),
        not_compiled_because=not_compiled_because,
    )


def _feature_cache(plan: RunPlan, is_trial: bool) -> FeatureCache:
    """Returns the cache of the tower's output, which skips images that are trained only once."""
    repeats_rows = (
        plan.batches.steps > plan.batches.steps_per_epoch or plan.recipe.data.train[0].weight
    )
    repeats = is_trial or repeats_rows or plan.data.train.repeats_images
    return FeatureCache(cache_of(plan.recipe), bool(repeats), MemoryEstimate(plan).disk_bytes())


def _train(plan: RunPlan, model: CausalLM, resume: ResumePoint, recorder: Recorder | None) -> bool:
    if vision := vision_of(model):
        vision.cache = _feature_cache(plan, resume.is_trial)
    engine = _build_engine(plan, model, resume)
    if not engine.is_sharded:
        runtime.reuse_freed_memory()
    build = _sft_trainer if plan.recipe.trainer.kind == "sft" else RecipeTrainer
    with engine.group.in_step():
        if not engine.is_sharded:
            engine.group.copy_from_leader([*model.parameters(), *model.buffers()])
        args = training_arguments(plan, resumed=bool(resume.checkpoint))
        datasets = {"train_dataset": plan.data.train, "eval_dataset": plan.data.eval}
        return build(plan, engine, resume, recorder, args=args, **datasets).run()


def _follow(resolved: ResolvedRecipe) -> None:
    """Runs on every rank but 0: loads the model, learns from rank 0 where to resume, and trains."""
    with runtime.configured(resolved.recipe.hardware):
        hub.fetch_weights(resolved.recipe.model)
        plan, _ = with_untrained_tokens(plan_run(resolved))
        plan, model = _load(plan)
        trained = trainable(model)
        is_done = _train(plan, model, ProcessGroup.current().broadcast(), recorder=None)
        if is_done and is_sharded(resolved.recipe.hardware):
            lend(trained)  # Rank 0 exports them.


def load_model(plan: RunPlan) -> tuple[RunPlan, CausalLM]:
    """Loads the model on every rank, and returns it with a `RunPlan` that says whether to pad."""
    ProcessGroup.current().broadcast(partial(_follow, plan.resolved))
    return _load(plan)


def train(plan: RunPlan, model: CausalLM, recorder: Recorder, request: Request) -> bool:
    """Trains on every rank. Returns True if the run is done, and False if a sweep paused it."""
    pause_at = pause_step(plan.batches.steps, request.pause_at)
    resume = ResumePoint(recorder.resumed_from, recorder.stored, pause_at, bool(request.group))
    return _train(plan, model, ProcessGroup.current().broadcast(resume), recorder)
