"""CUDA's attention kernels on a CPU: what they compute, and what they refuse."""

import torch

_HALF = (torch.float16, torch.bfloat16)
_library = torch.library.Library("aten", "IMPL")


def require_a_kernel(has_flash, query, key, value, attn_mask=None, *unused, **more):
    """Of the kernels whose memory is linear, only flash attention takes grouped heads."""
    grouped = query.shape[-3] != key.shape[-3]
    flash = has_flash and value.dtype in _HALF and attn_mask is None
    if grouped and not flash and not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")


def _weights(q, k, edges, causal, scale, window_size_left, window_size_right):
    """For each head, how much each token attends to each other one."""
    assert q.dtype == k.dtype in _HALF, "flash attention takes 16-bit inputs of one type"
    assert (edges.dtype, int(edges[-1])) == (torch.int32, len(q))
    places = torch.arange(len(q))
    rows, behind = torch.bucketize(places, edges, right=True), places[:, None] - places
    visible = rows[:, None] == rows
    if causal or window_size_right == 0:
        visible &= behind >= 0
    if window_size_left not in (None, -1):
        visible &= behind <= window_size_left
    scores = _by_head(q, q) @ _by_head(k, q).mT * scale
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def _by_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _by_token(tensor, like):
    grouped = tensor.transpose(0, 1).unflatten(1, (like.shape[1], -1))
    return grouped.sum(2).to(like.dtype).contiguous()


def _options(q, scale=None, window_size_left=None, window_size_right=None, **unused):
    return scale or q.shape[-1] ** -0.5, window_size_left, window_size_right


@torch.autocast("cpu", enabled=False)
def _forward(q, k, v, edges, key_edges, longest, longest_key, dropout, causal, debug, **options):
    output = _weights(q, k, edges, causal, *_options(q, **options)) @ _by_head(v, q)
    unused = torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)
    return _by_token(output, q), *unused


@torch.autocast("cpu", enabled=False)
def _backward(grad, q, k, v, output, lse, edges, *others, **options):
    causal, (scale, *window) = others[4], _options(q, **options)
    weights, grad = _weights(q, k, edges, causal, scale, *window), _by_head(grad, q)
    of_weights = grad @ _by_head(v, q).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    return (
        _by_token(of_scores @ _by_head(k, q), q),
        _by_token(of_scores.mT @ _by_head(q, q), k),
        _by_token(weights.mT @ grad, v),
    )


def register_flash_kernels():
    """Torch's own `varlen_attn` then runs over them, with its checks and its signature."""
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")
