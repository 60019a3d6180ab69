"""The forward pass of a Llama-shaped decoder in float32 on a CPU, with fused operations.

It reads the weights of transformers' modules without changing them, and gives the same results with
less memory traffic. `padding_reason` compares the two implementations before a run starts.

A LoRA step of SmolLM2 gains 5 to 10%. The frozen weights are not packed for MKL ahead of time: that
needs a private operator of torch and a second copy of the weights, and gains only on short rows.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import silu
from transformers.activations import SiLUActivation

from runner.model.attention import Layout, packed_attention
from runner.model.cpu.fused_lora import project
from runner.model.traits import CausalLM, decoder_of, has_hooks, without_adapter_wrapper

# The supported decoders, each with a function that reads an attention module's sliding window.
_WINDOW_OF: dict[str, Callable[[Module], int | None]] = {
    "LlamaModel": lambda attention: None,
    "MistralModel": attrgetter("config.sliding_window"),
    "Qwen2Model": attrgetter("sliding_window"),
    "Qwen3Model": attrgetter("sliding_window"),
}
_SILU = (SiLUActivation, torch.nn.SiLU)


class _RmsNorm(torch.autograd.Function):
    """RMS normalization with a frozen weight, for which no gradient is computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        factor = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, factor, weight)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, factor, weight = ctx.saved_tensors
        grad = grad * weight
        along_x = torch.linalg.vecdot(grad, x)[..., None].mul_(factor.square() / x.shape[-1])
        return grad.addcmul_(x, along_x, value=-1).mul_(factor), None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, out = sin.shape[-1], heads * cos
    out[..., :half].addcmul_(heads[..., half:], sin, value=-direction)
    out[..., half:].addcmul_(heads[..., :half], sin, value=direction)
    return out


class _Rope(torch.autograd.Function):
    """Rotary position embedding, whose backward pass is the opposite rotation.

    `sin` has one value for each pair of features, so it is half as wide as `cos`.
    """

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None


class _SwiGlu(torch.autograd.Function):
    """Computes `silu(gate) * up`. The backward pass overwrites both inputs to save memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(up.mul_(grad), gate, grad_input=up)
        return grad_gate, silu(gate, inplace=True).mul_(grad)


def _normed(x: Tensor, norm: Any) -> Tensor:
    if type(norm).__name__.endswith("RMSNorm") and not norm.weight.requires_grad:
        return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)
    return norm(x)


def _attended(
    x: Tensor, attention: Any, angles: tuple[Tensor, Tensor], layout: Layout, window: int | None
) -> Tensor:
    """Returns a layer's attention output, before the output projection is applied."""
    projected = project(x, attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (each.unflatten(1, (-1, attention.head_dim)) for each in projected)
    if hasattr(attention, "q_norm"):
        q, k = _normed(q, attention.q_norm), _normed(k, attention.k_norm)
    q, k = _Rope.apply(q, *angles), _Rope.apply(k, *angles)
    q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
    output, _ = packed_attention(
        attention, q, k, v, None, 0, attention.scaling, window, row_layout=layout
    )
    return output.reshape(len(x), -1)


def supports(model: CausalLM) -> bool:
    """Returns whether the fused layers can stand in for this model's own forward pass.

    The fused layers skip most of the decoder's modules, so they decline a model in which one of
    those is hooked or replaced. A callback can do that at any time, so ask for each micro-batch.
    """
    decoder: Any = decoder_of(model)
    if type(decoder).__name__ not in _WINDOW_OF:
        return False
    if has_hooks(model) or has_hooks(without_adapter_wrapper(model)):
        return False
    skipped = [decoder, decoder.norm]
    for layer in decoder.layers:
        blocks = [layer, getattr(layer, "self_attn", None), getattr(layer, "mlp", None)]
        is_original = all(type(block).__module__ == type(decoder).__module__ for block in blocks)
        if not (is_original and type(layer.mlp.act_fn) in _SILU) or layer.gradient_checkpointing:
            return False
        skipped += [layer, *layer.children(), *layer.self_attn.children(), *layer.mlp.children()]
    return not any(has_hooks(module) or "forward" in vars(module) for module in skipped)


def hidden_states(
    model: CausalLM, ids: Tensor, positions: Tensor, layout: Layout, wanted: Tensor
) -> Tensor:
    """Runs the fused decoder on a packed sequence, without dropout.

    Returns the last hidden states of the tokens whose indices are in `wanted`.
    """
    decoder: Any = decoder_of(model)
    window_of = _WINDOW_OF[type(decoder).__name__]
    states = decoder.embed_tokens(ids[None])[0]
    cos, sin = (each[0, :, None] for each in decoder.rotary_emb(states, positions[None]))
    angles = cos, sin.chunk(2, -1)[0]
    layers = list(decoder.layers)[: decoder.config.num_hidden_layers]
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        x = _normed(states, layer.input_layernorm)
        x = _attended(x, attention, angles, layout, window_of(attention))
        if layer is layers[-1]:  # No attention follows, so the other tokens can be dropped.
            states, x = states.index_select(0, wanted), x.index_select(0, wanted)
        states = states + project(x, attention.o_proj)[0]
        x = _normed(states, layer.post_attention_layernorm)
        x = _SwiGlu.apply(*project(x, mlp.gate_proj, mlp.up_proj))
        states = states + project(x, mlp.down_proj)[0]
    return _normed(states, decoder.norm)
