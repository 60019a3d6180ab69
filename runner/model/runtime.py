"""Sets up the process that runs a model: its device, threads, memory use and libraries' logs."""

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

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from runner.config.machine import memory_bytes, threads_per_rank
from runner.config.schema import Hardware
from runner.system.console import log

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The numbers of two parameters of glibc's mallopt().
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def device_of(hardware: Hardware) -> torch.device:
    """Returns this process's torch device. On CUDA, that is the GPU of its local rank.

    Slurm's `gpus_per_task` shows each rank only its own GPU, which then has the index 0.
    """
    if hardware.device == "cuda":
        visible = max(1, torch.cuda.device_count())
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % visible)
    return torch.device(hardware.device)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Returns the array as a tensor on the device, without waiting for a CUDA GPU.

    A plain copy would wait until the GPU has finished all its queued work. One from pinned memory
    joins the queue, and torch keeps that memory until the copy is done.
    """
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def device_name(hardware: Hardware) -> str:
    """Returns a description of the device for a run's summary, such as the GPU's product name."""
    if hardware.device == "cuda":
        return torch.cuda.get_device_name(device_of(hardware))
    return f"{hardware.device} ({platform.machine()}, {torch.get_num_threads()} threads)"


def device_memory(hardware: Hardware) -> int:
    """Returns the device's total memory in bytes. On a Mac, it is the part that the GPU may use."""
    if hardware.device == "mps":
        return int(torch.mps.recommended_max_memory())
    return memory_bytes(hardware.device)


def autocast(hardware: Hardware) -> Any:
    """Returns the autocast context for the hardware's precision, which is disabled for fp32."""
    dtype = DTYPES[hardware.precision]
    mixed = dtype != torch.float32
    return torch.autocast(hardware.device, dtype if mixed else None, enabled=mixed)


@contextmanager
def configured(hardware: Hardware) -> Iterator[None]:
    """Sets torch's threads, device and matmul precision for the hardware, and quiets libraries.

    Inside the block, Python warnings go to `run.log` instead of the screen.
    """
    torch.set_num_threads(threads_per_rank(hardware, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    on_cuda = hardware.device == "cuda"
    if on_cuda:
        torch.cuda.set_device(device_of(hardware))
        # Torch prefers cuDNN's attention on an H100. It builds a plan for each new shape, and every
        # decoded token and nearly every micro-batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    # The matmul precision affects some CPUs too, where this process may go on to merge an adapter.
    torch.set_float32_matmul_precision(hardware.matmul_precision if on_cuda else "highest")
    transformers_logging.disable_progress_bar()
    for library in ("bitsandbytes", "accelerate", "trl", "datasets"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: log.debug(f"Library: {message}")
        yield


def reuse_freed_memory() -> None:
    """Makes glibc keep large freed blocks, as asking the system for them again slows each step."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def keep_tensors_off_the_heap() -> None:
    """Makes glibc map each block of 2 MB or more by itself, and return it when it is freed.

    Gathering a sharded model's weights again and again would leave holes in the heap, of a quarter
    of a CPU rank's memory. `on_rank_zero` asks torch for huge pages, which make this cheap. A
    server's KV cache leaves such holes too, as it grows and shrinks.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2 << 20)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Makes glibc return large freed blocks to the system while the `with` block runs.

    Keeping them, as training does, would double the memory that merging an adapter takes.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    release_memory()
    try:
        yield
    finally:
        reuse_freed_memory()


def release_memory() -> None:
    """Collects garbage, and returns unused host and GPU memory to the system."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def drop_shape_caches(hardware: Hardware) -> None:
    """Empties the MPS cache on a Mac's GPU, and does nothing on other devices.

    MPS keeps buffers for each tensor shape, and nearly every micro-batch has a new shape.
    """
    if hardware.device == "mps":
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    on_mps = "MPS backend out of memory" in str(error)  # MPS raises a plain RuntimeError.
    return on_mps or isinstance(error, torch.OutOfMemoryError | MemoryError)


def reset_peak_memory(hardware: Hardware) -> None:
    if hardware.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):  # On Linux, this resets the process's peak resident memory.
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(hardware: Hardware) -> tuple[float, float | None]:
    """Returns the peak memory use in MB, and its percentage of a CUDA GPU's memory or else None.

    Where no peak is recorded, as on a Mac, the current use is returned.
    """
    if hardware.device == "cuda":
        peak = torch.cuda.max_memory_reserved()
        _, total = torch.cuda.mem_get_info()
        return peak / 2**20, round(100 * peak / total, 1)
    if hardware.device == "mps":
        return torch.mps.driver_allocated_memory() / 2**20, None
    with suppress(OSError, IndexError):
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return int(kilobytes) / 2**10, None
    import psutil

    return psutil.Process().memory_info().rss / 2**20, None
