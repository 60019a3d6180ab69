"""Decides whether rows may lie side by side in a model: by its traits, then by trying it."""

from typing import Any

import numpy as np
import torch

from runner.config.schema import Hardware
from runner.errors import first_line
from runner.model import packing, traits
from runner.model.cpu import fused_layers
from runner.model.runtime import autocast
from runner.model.traits import CausalLM, after_head, known_padding_reason

TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}


def _stock_logits(model: CausalLM, ids: torch.Tensor, hardware: Hardware) -> tuple[Any, bool]:
    """The logits, and whether what follows the head is known. Small logits would hide a cap."""
    seen = []

    def enlarge(module: torch.nn.Module, inputs: Any, logits: torch.Tensor) -> Any:
        seen.append(logits.float())
        return torch.full_like(logits, 1000)

    with model.get_output_embeddings().register_forward_hook(enlarge), autocast(hardware):
        returned = model(input_ids=ids, use_cache=False).logits
    known = after_head(model.config, torch.tensor(1000.0)).item()
    is_known = bool(((returned.float() - known).abs() <= 0.01 * known).all())
    return after_head(model.config, seen[0]), is_known


@torch.no_grad()
def padding_reason(model: CausalLM, hardware: Hardware, max_length: int) -> str | None:
    """Why the model needs the padded path, or None."""
    if known := known_padding_reason(model, hardware):
        return known
    config = model.eval().config.get_text_config()
    rows = np.random.RandomState(0).randint(config.vocab_size, size=(2, min(6, max_length)))
    ids = torch.tensor(rows).to(model.device)
    layout = packing.Layout.of([rows.shape[1]] * 2, hardware, model.device)
    positions = torch.arange(rows.shape[1], device=model.device).repeat(2)
    try:
        expected, head_is_known = _stock_logits(model, ids, hardware)
        with packing.prepare(model, hardware, padded=False), autocast(hardware):
            inputs = model, ids.flatten(), positions, layout
            hidden = [packing.hidden_states(*inputs)]
            if fused_layers.supports(model, hardware):
                hidden.append(fused_layers.hidden_states(*inputs, torch.arange(ids.numel())))
            found = traits.logits_of(model, torch.stack(hidden))
            difference = (found - expected.flatten(0, 1)).norm(dim=(1, 2)).max()
    except packing.Unsupported as error:
        return str(error)
    except Exception as error:
        return f"the model fails on rows side by side ({first_line(error)})"
    window = getattr(config, "sliding_window", None)
    obstacles = {
        "the model changes its logits after the head": not head_is_known,
        "the model's attention cannot be replaced": not layout.windows_seen,
        "the model keeps its sliding window in a mask": (
            window and window < max_length and window not in layout.windows_seen
        ),
        "rows side by side give other logits in this model": not (
            difference <= TOLERANCE[hardware.precision] * expected.norm()
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
