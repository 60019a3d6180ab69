"""Finds this machine's GPUs, cores and memory, without importing torch into this process."""

import functools
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from runner.config.cards import Rental
from runner.config.schema import Hardware, Recipe
from runner.errors import UserError

CONCURRENT_JOBS = "RUNNER_CONCURRENT_JOBS"
"""The environment variable that tells a sweep's job how many jobs share this machine's cores.

It is not a recipe key, so it reaches the job's ranks but is never stored with the run.
"""
_RENTAL: ContextVar[Rental | None] = ContextVar("rental", default=None)
_HOW_TO_PLAN = "To plan for a GPU elsewhere, use check --on CARD, as in --on a100."
_ASK_TORCH = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps([[c.name, c.total_memory, c.major >= 8] for c in cards]))
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    """The GPU's total memory, in bytes."""
    has_bf16: bool


def _torch_has_gpu_support() -> bool:
    """Returns whether torch was built for CUDA or ROCm, by reading its version file."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return False
    build = Path(spec.origin).with_name("version.py").read_text()
    return bool(re.search(r"""^(cuda|hip)\b.*= *['"]""", build, re.MULTILINE))


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recipe-runner")


@functools.cache
def gpus() -> list[Gpu]:
    """Returns the GPUs that torch can use. A subprocess asks torch, and the answer is cached."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    no_driver = sys.platform == "linux" and not any(map(os.path.exists, drivers))
    if no_driver or not _torch_has_gpu_support():
        return []
    # Asking torch takes seconds, so the answer is kept until the machine or the install changes.
    import psutil

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    key = [platform.node(), round(psutil.boot_time() / 10), sys.prefix, visible]
    memo = user_cache() / "gpus.json"
    with suppress(OSError, ValueError):
        remembered, cards = json.loads(memo.read_text())
        if remembered == key and cards:
            return [Gpu(*card) for card in cards]
    answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise UserError(f"torch cannot use this machine's GPU ({cause}). Type hardware=cpu.")
    cards = json.loads(answer.stdout.splitlines()[-1])
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps([key, cards]))
    return [Gpu(*card) for card in cards]


@contextmanager
def planning_on(rental: Rental | None) -> Iterator[None]:
    """Makes the block take its decisions for another machine's GPUs, or with None for this one's.

    No model may be loaded for a rental, as its GPUs do not exist here.
    """
    token = _RENTAL.set(rental)
    try:
        yield
    finally:
        _RENTAL.reset(token)


def planned_rental() -> Rental | None:
    """Returns the machine that `planning_on` names, or None if decisions are for this one."""
    return _RENTAL.get()


def target_gpus() -> list[Gpu]:
    """Returns the GPUs that decisions are taken for: a planned rental's, or else this machine's."""
    if rental := planned_rental():
        card = rental.card
        return [Gpu(card.name, card.memory, card.has_bf16)] * (rental.count or 1)
    return gpus()


def _has_mps() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _container_limit(name: str) -> list[int]:
    """Returns the numbers in a cgroup file, or none if it is missing or sets no limit."""
    try:
        return [int(part) for part in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """Returns how many cores this process may use, which a container's quota may limit."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = allowed or 1
    if cores > 4:  # Hyperthreads count only on small machines, where they still help.
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
    quota = _container_limit("cpu.max") or (
        _container_limit("cpu/cpu.cfs_quota_us") + _container_limit("cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def stated_threads(hardware: Hardware, ranks: int) -> int | None:
    """Returns the threads that `hardware.threads` or `OMP_NUM_THREADS` asks for, or None.

    With several ranks the variable is ignored, because torchrun sets it to 1 for all of them.
    """
    if hardware.threads:
        return hardware.threads
    variable = os.environ.get("OMP_NUM_THREADS", "")
    if ranks == 1 and variable.isdigit():
        return max(1, int(variable))
    return None


def threads_per_rank(hardware: Hardware, ranks: int) -> int:
    """Returns the CPU threads for each of a run's processes on this machine.

    Unless the user states a number, the cores are split evenly among the ranks of all the jobs
    that a sweep runs at a time.
    """
    jobs = int(os.environ.get(CONCURRENT_JOBS, 1))
    return stated_threads(hardware, ranks) or max(1, usable_cores() // (jobs * ranks))


def memory_bytes(device: str) -> int:
    """Returns the memory of the smallest GPU for `cuda`, or else the RAM that may be used."""
    if device == "cuda":
        return min(gpu.memory for gpu in target_gpus())
    import psutil

    limits = _container_limit("memory.max") + _container_limit("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def free_host_bytes() -> int:
    """Returns the RAM that this process can still take, within any limit of its container."""
    import psutil

    below_limit = memory_bytes("cpu") - psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available, below_limit))


def _why_unsupported(hardware: Hardware, device: str) -> str | None:
    """Returns why this machine cannot run these settings on this device, or None if it can."""
    rental = planned_rental()
    if rental and device != "cuda":
        advice = "Type hardware=auto, without hardware.device."
        return f"--on plans for a GPU, and the recipe asks for {device}. {advice}"
    cards = target_gpus() if device == "cuda" else []
    if hardware.backend == "unsloth":
        if not cards:
            advice = "Type hardware=auto, or hardware=4bit for 4 bits."
            return f"Unsloth needs a CUDA GPU. {advice} {_HOW_TO_PLAN}"
        if not rental and not importlib.util.find_spec("unsloth"):
            return 'Unsloth is not installed. Run pip install ".[unsloth]", or type hardware=auto.'
    if device == "cuda":
        if not cards:
            other = ", or add hardware.device=cpu" if hardware.precision == "bf16" else ""
            advice = f"Type hardware=cpu{other}."
            return f"There is no CUDA GPU that torch can use. {advice} {_HOW_TO_PLAN}"
        if hardware.precision == "bf16" and not cards[0].has_bf16:
            return f"{cards[0].name} has no bf16. Type hardware.precision=auto, or hardware=fp16."
        has_enough = hardware.devices <= len(cards) or (rental and not rental.count)
        if not has_enough and "WORLD_SIZE" not in os.environ:
            return f"There are only {len(cards)} GPUs. Type hardware.devices={len(cards)}."
    elif device == "mps":
        if not _has_mps():
            return "MPS needs a Mac with Apple silicon. Type hardware=auto."
        if hardware.devices > 1:
            return "MPS is one device. Type hardware.devices=1, or hardware=cpu."
    elif hardware.precision == "fp16":
        return "fp16 needs a GPU. Type hardware=cpu, or hardware=bf16 hardware.device=cpu."
    return None


def _best_device() -> str:
    if target_gpus():
        return "cuda"
    return "mps" if _has_mps() else "cpu"


def resolve_hardware(recipe: Recipe) -> Recipe:
    """Returns the recipe with an `auto` device and precision replaced by what this machine offers.

    Settings that the machine cannot run are refused, with no fallback. On a GPU without bf16 the
    precision stays `auto`, because it depends on the model; `settle_precision` chooses it later.
    """
    hardware = recipe.hardware
    device = _best_device() if hardware.device == "auto" else hardware.device
    if reason := _why_unsupported(hardware, device):
        raise UserError(f"hardware: {reason}")
    precision = hardware.precision
    if precision == "auto":
        if device != "cuda":
            precision = "fp32"
        elif target_gpus()[0].has_bf16:
            precision = "bf16"
    tracker = recipe.tracker.kind
    needs_extra = tracker not in ("trackio", "none") and not planned_rental()
    if needs_extra and not importlib.util.find_spec(tracker):
        raise UserError(f'tracker={tracker} is an extra. Run pip install ".[{tracker}]".')
    return recipe.replace("hardware", device=device, precision=precision)
