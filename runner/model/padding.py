"""Decides whether a model can take packed rows: first by its structure, then by trying it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.schema import Hardware
from runner.errors import first_line
from runner.model import attention, packing, traits
from runner.model.runtime import autocast
from runner.model.traits import CausalLM, known_padding_reason, scale_and_cap_logits

TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
_PROBE_TOKENS = 6


def _plain_logits(model: CausalLM, ids: Tensor, hardware: Hardware) -> tuple[Tensor, bool]:
    """Returns plain transformers' logits, and whether `scale_and_cap_logits` matches the model.

    To test that match, the head's output is replaced by large values, as small ones hide a soft
    cap.
    """
    head_outputs = []

    def enlarge(module: torch.nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        head_outputs.append(logits.float())
        return torch.full_like(logits, 1000)

    with model.get_output_embeddings().register_forward_hook(enlarge), autocast(hardware):
        returned = model(input_ids=ids, use_cache=False).logits
    expected = scale_and_cap_logits(model.config, torch.tensor(1000.0)).item()
    is_known = bool(((returned.float() - expected).abs() <= 0.01 * expected).all())
    return scale_and_cap_logits(model.config, head_outputs[0]), is_known


def _packed_logits(
    model: CausalLM, ids: Tensor, layout: attention.Layout, hardware: Hardware
) -> Tensor:
    """Returns the logits of packed rows from the model's own layers and from the fused CPU ones.

    The two are stacked. The second is left out if the fused layers do not apply.
    """
    positions = torch.arange(ids.shape[1], device=model.device).repeat(len(ids))
    wanted = torch.arange(ids.numel(), device=model.device)
    inputs = ids.flatten(), positions, layout, wanted
    with packing.prepare(model, hardware, padded=False), autocast(hardware):
        states = [packing.hidden_states(model, *inputs)]
        fused = packing.fused_hidden_states(model, hardware, *inputs)
        if fused is not None:
            states.append(fused)
        return traits.logits_of(model, torch.stack(states))


@torch.no_grad()
def padding_reason(model: CausalLM, hardware: Hardware, max_length: int) -> str | None:
    """Returns the reason why this model's rows must be padded, or None if they can be packed."""
    if reason := known_padding_reason(model, hardware):
        return reason
    config = model.eval().config.get_text_config()
    length = min(_PROBE_TOKENS, max_length)
    rows = np.random.RandomState(0).randint(config.vocab_size, size=(2, length))
    ids = torch.tensor(rows).to(model.device)
    layout = packing.layout_of([length, length], hardware, model.device)
    try:
        expected, head_is_known = _plain_logits(model, ids, hardware)
        packed = _packed_logits(model, ids, layout, hardware)
        difference = (packed - expected.flatten(0, 1)).norm(dim=(1, 2)).max()
    except attention.Unsupported as error:
        return str(error)
    except Exception as error:
        return f"the model fails on packed rows ({first_line(error)})"
    if not head_is_known:
        return "the model changes its logits after the head"
    if not layout.windows_seen:
        return "the model's attention cannot be replaced"
    window = getattr(config, "sliding_window", None)
    if window and window < max_length and window not in layout.windows_seen:
        return "the model keeps its sliding window in a mask"
    if not difference <= TOLERANCE[hardware.precision] * expected.norm():
        return "packed rows give other logits in this model"
    return None
