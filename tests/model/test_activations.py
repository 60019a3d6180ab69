"""The estimate of saved activations, against what autograd saves on fake tensors."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

from runner import inspection
from runner.config.cards import read_rental
from runner.config.compose import compose
from runner.config.machine import planning_on
from runner.model import adapters, attention, base, packing, runtime
from runner.model.activations import SavedActivations
from runner.model.memory import MemoryEstimate

from support.shapes import recipe_for

LORA = ["adapter=all_linear", "adapter.rank=16"]
FULL = ["adapter=none"]
CHECKPOINTING = "hardware.gradient_checkpointing=true"
# No weight of any shape has this size, so it tells activations from copies of weights.
TOKENS = 1009


def saved_by_autograd(plan, has_flash=True):
    """Returns the bytes of the distinct storages that a packed forward pass saves.

    They come as activations and as autocast's copies of weights. Parameters are left out.
    """
    recipe = plan.recipe
    # For these models, a CPU's autocast casts the same operations as CUDA's.
    hardware = recipe.hardware.model_copy(update={"device": "cpu", "padded": True})
    lengths = [600, TOKENS - 600]
    with torch.device("meta"):
        model = base.new_model(recipe.model, plan.config).to(base.weights_dtype(recipe))
        model = adapters.add_adapter(model, recipe, [])
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                fake = torch.empty(weight.shape, dtype=weight.dtype)
                setattr(module, name, torch.nn.Parameter(fake, weight.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        if recipe.hardware.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.train()
        edges = torch.empty(3, dtype=torch.int32) if has_flash else None
        layout = attention.Layout(lengths, on_cpu=False, edges=edges)
        saved = {}

        def note(tensor):
            saved.setdefault(StorageWeakRef(tensor.untyped_storage()), tensor)
            return tensor

        ids = torch.zeros(TOKENS, dtype=torch.long)
        with (
            packing.prepare(model, hardware, padded=False),
            runtime.autocast(hardware),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            packing.hidden_states(model, ids, ids, layout, ids)
    for weight in model.parameters():
        saved.pop(StorageWeakRef(weight.untyped_storage()), None)
    activations = copies = 0
    for tensor in saved.values():
        size = tensor.untyped_storage().nbytes()
        if any(size % length == 0 for length in (TOKENS, 409)) or 600 in tensor.shape:
            activations += size
        else:
            copies += size
    return activations, copies


def plan_of(shape, settings):
    plan, _ = inspection.plan_ahead(compose([*recipe_for(shape), *settings], None).recipe)
    return plan


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "card", "settings"),
    [
        ("llama-1b", "h100", LORA),
        ("llama-1b", "h100", FULL),
        slow("llama-8b", "h100", LORA),
        slow("llama-8b", "h100", FULL),
        slow("llama-1b", "h100", [*LORA, CHECKPOINTING]),
        slow("llama-1b", "h100", [*FULL, CHECKPOINTING]),
        slow("llama-1b", "h100", ["adapter=lora"]),
        slow("llama-1b", "t4", LORA),
        slow("qwen3-4b", "h100", LORA),
        slow("gemma3-1b", "h100", FULL),
        slow("phi3-4b", "h100", LORA),
        slow("qwen3-experts", "h100", [*LORA, "adapter.experts=false"]),
    ],
    ids=str,
)
def test_the_estimate_is_within_a_tenth_of_what_autograd_saves(here, shape, card, settings):
    with planning_on(read_rental(card)):
        plan = plan_of(shape, settings)
        estimate = SavedActivations(plan).total * TOKENS
        parts = MemoryEstimate(plan).parts()
    activations, copies = saved_by_autograd(plan, has_flash=card != "t4")
    print(f"{shape} {card} {settings}: {estimate / TOKENS:,.0f} for {activations / TOKENS:,.0f}")
    assert estimate == pytest.approx(activations, rel=0.1)
    if CHECKPOINTING not in settings:
        assert parts["weight_copies"] == pytest.approx(copies, rel=0.02, abs=2**20)
