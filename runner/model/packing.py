"""Runs a model's own `forward` on packed rows, and takes hidden states in place of logits."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from runner.config.schema import Hardware
from runner.model import attention, unsloth_backend
from runner.model.attention import Layout
from runner.model.cpu.fast_paths import fast_paths
from runner.model.key_value_cache import KeyValueCache
from runner.model.runtime import to_device
from runner.model.traits import (
    CausalLM,
    is_multimodal,
    scale_and_cap_logits,
    without_adapter_wrapper,
)


def prepare(model: CausalLM, hardware: Hardware, padded: bool) -> ExitStack:
    """Sets the model up for packed or padded micro-batches. Closing the result undoes that."""
    stack = ExitStack()
    if not padded:
        text_model = without_adapter_wrapper(model)
        if is_multimodal(text_model.config):  # A vision tower keeps its own attention.
            text_model = text_model.get_decoder()
        stack.callback(text_model.set_attn_implementation, text_model.config._attn_implementation)
        text_model.set_attn_implementation(attention.NAME)
        if linear_layers := fast_paths(hardware).linear_layers:
            stack.enter_context(linear_layers(model))
    elif hardware.device != "cpu" and not attention.has_flash_kernel(hardware):
        stack.enter_context(attention.ungrouped_sdpa())
    if hardware.precision != "fp32":
        # PEFT would copy each adapter's input to float32, only for autocast to copy it back.
        # Its helper fails on the layer that trains new tokens, so it gets the others one by one.
        for layer in model.modules():
            if hasattr(layer, "cast_input_dtype_enabled"):
                stack.enter_context(disable_input_dtype_casting(layer))
    if hardware.backend == "unsloth":
        unsloth_backend.back_to_training(model, hardware)
    return stack


def layout_of(
    lengths: list[int],
    hardware: Hardware,
    device: torch.device,
    spread: Tensor | None = None,
    gather: Tensor | None = None,
) -> Layout:
    """Returns the layout of packed rows, with what this hardware's attention kernels need."""
    layout = Layout(lengths, on_cpu=hardware.device == "cpu", spread=spread, gather=gather)
    if attention.has_flash_kernel(hardware):
        layout.edges = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
    if packed_kernel := fast_paths(hardware).packed_kernel:
        layout.fast_kernel = packed_kernel(lengths, spread)
    return layout


def empty_cache(hardware: Hardware, device: torch.device) -> KeyValueCache:
    """Returns a new key-value cache for generation, with this hardware's attention kernel."""
    return KeyValueCache(device, fast_paths(hardware).cached_kernel or scaled_dot_product_attention)


def _forward(
    model: CausalLM,
    ids: Tensor,
    positions: Tensor,
    layout: Layout | KeyValueCache,
    head_tokens: slice | Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the last hidden states of all tokens, and the head's output for `head_tokens` alone.

    The call goes through the whole model, so that wrappers and hooks take part.
    A hook on the head reads its input and passes on only `head_tokens`.
    """
    captured = {}

    def narrow_input(head: torch.nn.Module, arguments: tuple[Any, ...]) -> Tensor:
        captured["states"] = arguments[0]
        return arguments[0][:, head_tokens]

    def keep_output(head: torch.nn.Module, arguments: object, output: Tensor) -> None:
        captured["output"] = output

    head = model.get_output_embeddings()
    with (
        head.register_forward_pre_hook(narrow_input, prepend=True),
        head.register_forward_hook(keep_output),
    ):
        model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            row_layout=layout,
        )
    return captured["states"].squeeze(0), captured["output"].squeeze(0)


def hidden_states(
    model: CausalLM,
    ids: Tensor,
    positions: Tensor,
    layout: Layout,
    wanted: Tensor,
) -> Tensor:
    """Returns the last hidden states of a packed sequence's tokens at the indices `wanted`.

    The model must have been through `prepare`. The caller applies the head, so the model's own call
    of it gets only one token: an empty tensor would break hooks that reduce the head's output.
    """
    head = model.get_output_embeddings()
    was_training = head.training
    head.eval()  # An adapter's dropout on that token would use up random numbers.
    try:
        states, _ = _forward(model, ids, positions, layout, slice(1))
    finally:
        head.train(was_training)
    return states.index_select(0, wanted)


def fused_hidden_states(
    model: CausalLM,
    hardware: Hardware,
    ids: Tensor,
    positions: Tensor,
    layout: Layout,
    wanted: Tensor,
) -> Tensor | None:
    """Returns the last hidden states at the indices `wanted`, from the fused CPU decoder.

    No dropout is applied. Returns None if that decoder does not support the model or hardware.
    """
    decoder = fast_paths(hardware).decoder
    return decoder(model, ids, positions, layout, wanted) if decoder else None


def next_token_logits(
    model: CausalLM, ids: Tensor, positions: Tensor, cache: KeyValueCache, wanted: list[int]
) -> Tensor:
    """Runs the model on new packed tokens, and adds their keys and values to the KV cache.

    Returns the float32 logits of the new tokens whose indices are in `wanted`.
    """
    _, head_output = _forward(model, ids, positions, cache, to_device(np.array(wanted), ids.device))
    # The model would scale and cap its logits in 16 bits, while training does that in float32.
    return scale_and_cap_logits(model.config, head_output.float())
