"""A CUDA card for machines that have none.

`torch.cuda` answers as a T4 or an A100, while tensors, autocast and the loss scaler stay on the
CPU. So the code takes a GPU's branches and computes in its number formats. Speed, memory, CUDA's
own kernels and a tensor left on the wrong device are not simulated.
"""

import contextlib
import functools
import os
from types import SimpleNamespace

os.environ |= {
    "TRITON_INTERPRET": "1",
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
from torch.overrides import TorchFunctionMode

CARDS = {"t4": ("Simulated T4", 7, 5, 15), "a100": ("Simulated A100", 8, 0, 40)}


def _on_cpu(place):
    is_card = isinstance(place, str | torch.device) and str(place).startswith("cuda")
    return "cpu" if is_card or type(place) is int else place


class _KeepOnCpu(TorchFunctionMode):
    def __init__(self, has_flash):
        super().__init__()
        self.has_flash = has_flash

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "scaled_dot_product_attention":
            simulated_attention.require_a_kernel(self.has_flash, *args, **kwargs)
        if name in ("to", "_parse_to"):
            args = tuple(map(_on_cpu, args))
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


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


def _describe(card, count):
    memory, used = card.total_memory, 1 << 30
    quiet = "set_device synchronize empty_cache reset_peak_memory_stats manual_seed manual_seed_all"
    gauges = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    _answer(
        torch.cuda,
        is_available=True,
        device_count=count,
        current_device=0,
        get_device_name=card.name,
        get_device_properties=card,
        get_device_capability=(card.major, card.minor),
        is_bf16_supported=card.major >= 8,
        is_current_stream_capturing=False,
        mem_get_info=(memory - used, memory),
        current_stream=_Idle(),
        default_stream=_Idle(),
        **dict.fromkeys(quiet.split()),
        **dict.fromkeys(gauges.split(), used),
    )
    _answer(
        torch.accelerator,
        is_available=True,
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
        lambda self, device_type, *args, **more: ((self, _on_cpu(device_type), *args), more),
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
    _describe(card, count)
    _compute_on_cpu()
    _KeepOnCpu(has_flash=major >= 8).__enter__()
    if major >= 8:
        simulated_attention.register_flash_kernels()
    # As root, Unsloth would run ldconfig on finding no CUDA driver.
    os.geteuid = lambda: 1000

    from runner.config import machine

    machine.gpus = lambda: [machine.Gpu(name, card.total_memory, major >= 8)] * count
