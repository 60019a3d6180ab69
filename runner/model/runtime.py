"""The process around a model: threads, the allocator, libraries' chatter, and peak memory."""

import ctypes
import gc
import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from runner.config.machine import memory_bytes, threads_per_rank
from runner.config.schema import Hardware
from runner.system.console import log

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def device_of(hardware: Hardware) -> torch.device:
    if hardware.device == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(hardware.device)


def device_name(hardware: Hardware) -> str:
    if hardware.device == "cuda":
        return torch.cuda.get_device_name(device_of(hardware))
    return f"{hardware.device} ({platform.machine()}, {torch.get_num_threads()} threads)"


def device_memory(hardware: Hardware) -> int:
    """The GPU of a Mac may use only a part of the memory that it shares with the CPU."""
    if hardware.device == "mps":
        return int(torch.mps.recommended_max_memory())
    return memory_bytes(hardware.device)


def autocast(hardware: Hardware) -> Any:
    dtype = DTYPES[hardware.precision]
    mixed = dtype != torch.float32
    return torch.autocast(hardware.device, dtype if mixed else None, enabled=mixed)


@contextmanager
def configured(hardware: Hardware) -> Iterator[None]:
    """Libraries' warnings go to `run.log` instead of the screen."""
    torch.set_num_threads(threads_per_rank(hardware, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if hardware.device == "cuda":
        torch.cuda.set_device(device_of(hardware))
    # It reaches some CPUs too, where a merge may follow in this process.
    on_cuda = hardware.device == "cuda"
    torch.set_float32_matmul_precision(hardware.matmul_precision if on_cuda else "highest")
    transformers_logging.disable_progress_bar()
    for library in ("bitsandbytes", "accelerate", "trl", "datasets"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: log.debug(f"Library: {message}")
        yield


def reuse_freed_memory() -> None:
    """Makes glibc keep large freed blocks, as getting them from the system slows every step."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Makes glibc keep only small freed blocks. Keeping all would double a merge's memory."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    release_memory()
    try:
        yield
    finally:
        reuse_freed_memory()


def release_memory() -> None:
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def drop_shape_caches(hardware: Hardware) -> None:
    """MPS keeps buffers for each shape that it has seen, and nearly every pass has a new one."""
    if hardware.device == "mps":
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    on_mps = "MPS backend out of memory" in str(error)  # It raises a plain RuntimeError.
    return on_mps or isinstance(error, torch.OutOfMemoryError | MemoryError)


def reset_peak_memory(hardware: Hardware) -> None:
    if hardware.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(hardware: Hardware) -> tuple[float, float | None]:
    """In MB, and on a CUDA GPU also as a percentage of the card."""
    if hardware.device == "cuda":
        peak, card = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
        return peak / 2**20, round(100 * peak / card, 1)
    if hardware.device == "mps":
        return torch.mps.driver_allocated_memory() / 2**20, None
    with suppress(OSError, IndexError):
        return int(
            re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        ) / 2**10, None
    import psutil

    return psutil.Process().memory_info().rss / 2**20, None
