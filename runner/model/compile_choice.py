"""Decides from a run's plan whether to compile it, so that all ranks and resumes decide alike."""

from runner.config.objective_settings import Grpo
from runner.distributed.ranks import is_sharded, rank_count
from runner.model.plan import RunPlan
from runner.model.traits import expert_weights, has_expert_loss, without_adapter_wrapper

# The tokens times parameters from which compiling is expected to save an H100 a minute, which is
# about what it costs. docs/hardware.md has the reasoning.
_WORK_THAT_REPAYS = 2e16


def _tokens_per_device(plan: RunPlan) -> float:
    """Estimates how many tokens each device trains on in the whole run."""
    recipe = plan.recipe
    per_epoch = float(plan.data.train.lengths().sum())
    if isinstance(recipe.objective, Grpo):  # An answer is taken to use half of its limit.
        per_prompt = recipe.objective.samples * recipe.objective.max_new_tokens / 2
        per_epoch += per_prompt * len(plan.data.train)
    epochs = plan.batches.steps / plan.batches.steps_per_epoch
    return epochs * per_epoch / (recipe.hardware.devices * recipe.hardware.nodes)


def reason_not_to_compile(plan: RunPlan) -> str | None:
    """Returns why the run is to be trained without `torch.compile`, or None to compile it."""
    hardware = plan.recipe.hardware
    if hardware.compile is False:
        return "hardware.compile is false"
    if hardware.backend == "unsloth":
        return "Unsloth has its own kernels"
    # A rank that gives up compiling repeats its step, which the others would not take part in.
    if is_sharded(hardware):
        return "the model is sharded"
    if rank_count(hardware) > 1 and has_expert_loss(plan.skeleton):
        return "the ranks compute the loss that balances the experts together"
    if hardware.compile is True:
        return None
    if hardware.device != "cuda":
        return "the device is not a CUDA GPU"
    experts = expert_weights(without_adapter_wrapper(plan.skeleton)).values()
    parameters = plan.base_parameters - sum(weight.numel() for weight in experts)
    if parameters * _tokens_per_device(plan) < _WORK_THAT_REPAYS:
        return "the run is too short to repay it"
    return None
