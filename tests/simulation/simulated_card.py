"""A CUDA card for machines that have none.

`torch.cuda` answers as a T4 or an A100, while tensors, autocast and the loss scaler stay on the
CPU. So the code takes a GPU's branches and computes in its number formats. `simulated_placement`
notices tensors on the wrong device, and syncs. Speed, memory and CUDA's kernels are not simulated.
"""

import contextlib
import functools
import os
from types import SimpleNamespace

os.environ |= {
    "TRITON_INTERPRET": "1",
    # A test that wants `torch.compile` to compile removes this variable.
    "TORCHDYNAMO_DISABLE": "1",
    # A function mode holds for one thread, and transformers would load weights in others.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}

# These are imported before the card appears, so that they choose their CPU code.
import bitsandbytes  # noqa: F401
import simulated_attention
import torch
import torch._dynamo
import torch.distributed
import torch.utils.checkpoint
from simulated_placement import Placement, grouping_by_card, on_cpu

CARDS = {"t4": ("Simulated T4", 7, 5, 15), "a100": ("Simulated A100", 8, 0, 40)}


def _histc(values, *args, **kwargs):
    """CUDA also counts integers, which mixture-of-experts layers rely on."""
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)


def _addmm(total, left, right, *, out_dtype=None, **options):
    """CUDA can add a product of 16-bit matrices to a float32 sum, which TRL's loss relies on."""
    if out_dtype:
        left, right = left.to(out_dtype), right.to(out_dtype)
    return torch.addmm(total, left, right, **options)


def _layer_norm(values, shape, weight=None, bias=None, eps=1e-5):
    """CUDA's autocast normalizes in float32, while the CPU's leaves the types as they are."""
    if torch.is_autocast_enabled("cpu"):
        values, weight, bias = (
            each if each is None else each.float() for each in (values, weight, bias)
        )
    return torch.nn.functional.layer_norm(values, shape, weight, bias, eps)


def _kernels(has_flash):
    """Returns a function that looks up the stand-in for CUDA's version of a torch function."""

    def attention(*args, **kwargs):
        simulated_attention.require_a_kernel(has_flash, *args, **kwargs)
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    stand_ins = {
        torch.addmm: _addmm,
        torch.histc: _histc,
        torch.nn.functional.layer_norm: _layer_norm,
        torch.nn.functional.scaled_dot_product_attention: attention,
    }
    return lambda function: stand_ins.get(function, function)


class _Idle(contextlib.nullcontext):
    """A stream, an event or a device guard: work on a CPU is already in order."""

    cuda_stream = 0

    def __init__(self, index=0, *unused, **more):
        super().__init__()
        self.idx = index

    def __getattr__(self, name):
        return lambda *unused, **more: None


def _answer(module, **answers):
    for name, answer in answers.items():
        setattr(module, name, lambda *unused, _answer=answer, **more: _answer)


def _describe(card):
    memory, used = card.total_memory, 1 << 30
    quiet = "empty_cache reset_peak_memory_stats manual_seed manual_seed_all"
    gauges = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    _answer(
        torch.cuda,
        get_device_name=card.name,
        get_device_properties=card,
        get_device_capability=(card.major, card.minor),
        is_bf16_supported=card.major >= 8,
        is_current_stream_capturing=False,
        get_rng_state=torch.zeros(0, dtype=torch.uint8),
        set_rng_state=None,
        mem_get_info=(memory - used, memory),
        current_stream=_Idle(),
        default_stream=_Idle(),
        **dict.fromkeys(quiet.split()),
        **dict.fromkeys(gauges.split(), used),
    )
    _answer(
        torch.accelerator,
        current_accelerator=torch.device("cuda"),
        current_device_index=0,
        current_stream=_Idle(),
    )
    _answer(torch._C, _cuda_getCurrentRawStream=0)
    for name in ("Stream", "Event", "stream", "device"):
        setattr(torch.cuda, name, type(name, (_Idle,), {}))


def _redirect(owner, name, change):
    """Calls go on to the real function, with the arguments that `change` makes of theirs."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def redirected(*args, **kwargs):
        args, kwargs = change(*args, **kwargs)
        return real(*args, **kwargs)

    setattr(owner, name, redirected)


def _compute_on_cpu():
    _redirect(
        torch.autocast,
        "__init__",
        lambda self, device_type, *args, **more: ((self, on_cpu(device_type), *args), more),
    )
    _redirect(
        torch.amp.GradScaler,
        "__init__",
        lambda self, device="cuda", *args, **more: ((self, "cpu", *args), more),
    )
    for name in ("custom_fwd", "custom_bwd"):
        _redirect(torch.amp, name, lambda *args, **more: (args, more | {"device_type": "cpu"}))
    _redirect(
        torch.distributed, "init_process_group", lambda backend=None, **more: (("gloo",), more)
    )
    _redirect(
        torch.nn.parallel.DistributedDataParallel,
        "__init__",
        lambda *args, device_ids=None, output_device=None, **more: (args, more),
    )


def _track(placement):
    """Routes through `placement` all that decides or depends on where a tensor is."""
    torch.cuda.device_count = lambda: placement.count
    torch.cuda.current_device = lambda: placement.current
    torch.cuda.set_device = placement.set_device
    torch.cuda.synchronize = placement.sync
    torch.cuda.set_sync_debug_mode = placement.set_sync_debug_mode

    def of_autocast(device_type="cuda"):
        return (device_type if placement.is_aside else on_cpu(device_type),), {}

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        _redirect(torch, name, of_autocast)
    autograd = torch.autograd
    autograd._engine_run_backward = placement.watching_backward(autograd._engine_run_backward)
    torch._C._group_tensors_by_device_and_dtype = grouping_by_card(
        torch._C._group_tensors_by_device_and_dtype
    )
    # Checkpointing compares saved tensors with recomputed ones in hooks. The forward pass calls
    # those while the mode is handling a function, and so they see the real device there.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}
    placement.__enter__()


def _compile_for_cpu(placement):
    """Makes `torch.compile` see a machine without a card, as the CPU does the arithmetic."""
    real_compile = torch.compile
    torch.cuda.is_available = torch.accelerator.is_available = lambda: not placement.is_aside

    @functools.wraps(real_compile)
    def compile_beside(model=None, **options):
        if model is None:
            return functools.partial(compile_beside, **options)
        compiled = real_compile(model, **options)
        if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return compiled
        if isinstance(compiled, torch.nn.Module):
            compiled.forward = placement.stepping_aside(compiled.forward)
            return compiled
        return placement.stepping_aside(compiled)

    torch.compile = compile_beside


def install(kind, count):
    name, major, minor, gigabytes = CARDS[kind]
    card = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=gigabytes << 30,
        multi_processor_count=40,
        is_integrated=False,
    )
    _describe(card)
    _compute_on_cpu()
    placement = Placement(count, _kernels(has_flash=major >= 8))
    _track(placement)
    _compile_for_cpu(placement)
    if major >= 8:
        simulated_attention.register_flash_kernels()
    # As root, Unsloth would run ldconfig on finding no CUDA driver.
    os.geteuid = lambda: 1000

    from runner.config import machine

    machine.gpus = lambda: [machine.Gpu(name, card.total_memory, major >= 8)] * count
