"""What this machine can run, found without importing torch into this process."""

import functools
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runner.config.schema import Hardware, Recipe
from runner.errors import UserError

_ASK_TORCH = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps([[c.name, c.total_memory, c.major >= 8] for c in cards]))
"""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    has_bf16: bool


def _torch_has_gpu_support() -> bool:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return False
    build = Path(spec.origin).with_name("version.py").read_text()
    return bool(re.search(r"""^(cuda|hip)\b.*= *['"]""", build, re.MULTILINE))


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recipe-runner")


@functools.cache
def gpus() -> list[Gpu]:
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


def _has_mps() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _container_limit(name: str) -> list[int]:
    try:
        return [int(part) for part in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """A container may see many more cores than it is allowed to use."""
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = allowed or 1
    if cores > 4:  # On few cores, a second thread on each still helps.
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
    quota = _container_limit("cpu.max") or (
        _container_limit("cpu/cpu.cfs_quota_us") + _container_limit("cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def threads_per_rank(hardware: Hardware, ranks: int) -> int:
    # torchrun sets OMP_NUM_THREADS to 1 for all its ranks.
    asked = os.environ.get("OMP_NUM_THREADS", "") if ranks == 1 else ""
    return hardware.threads or max(1, int(asked) if asked.isdigit() else usable_cores() // ranks)


def memory_bytes(device: str) -> int:
    if device == "cuda":
        return min(gpu.memory for gpu in gpus())
    import psutil

    limits = _container_limit("memory.max") + _container_limit("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def _obstacle(hardware: Hardware, device: str) -> str | None:
    cards, unsloth = gpus() if device == "cuda" else [], hardware.backend == "unsloth"
    other = ", or add hardware.device=cpu" if hardware.precision == "bf16" else ""
    rules = [
        (unsloth and not cards,
         "Unsloth needs a CUDA GPU. Type hardware=auto, or hardware=4bit for 4 bits."),
        (unsloth and not importlib.util.find_spec("unsloth"),
         'Unsloth is not installed. Run pip install ".[unsloth]", or type hardware=auto.'),
        (device == "cuda" and not cards,
         f"There is no CUDA GPU that torch can use. Type hardware=cpu{other}."),
        (device == "mps" and not _has_mps(),
         "MPS needs a Mac with Apple silicon. Type hardware=auto."),
        (device == "cpu" and hardware.precision == "fp16",
         "fp16 needs a GPU. Type hardware=cpu, or hardware=bf16 hardware.device=cpu."),
        *((hardware.precision == "bf16" and not card.has_bf16,
           f"{card.name} has no bf16. Type hardware=auto, or hardware=fp16.")
          for card in cards[:1]),
        (hardware.devices > len(cards) > 0 and "WORLD_SIZE" not in os.environ,
         f"There are only {len(cards)} GPUs. Type hardware.devices={len(cards)}."),
        (device == "mps" and hardware.devices > 1,
         "MPS is one device. Type hardware.devices=1, or hardware=cpu."),
    ]  # fmt: skip
    return next((reason for broken, reason in rules if broken), None)


def resolve_hardware(recipe: Recipe) -> Recipe:
    """Replace each `auto` by what this machine offers, or refuse; never fall back.

    On a GPU without bf16 the precision depends on the model, so `settle_precision` chooses it.
    """
    hardware = recipe.hardware
    device, precision = hardware.device, hardware.precision
    if device == "auto":
        device = "cuda" if gpus() else "mps" if _has_mps() else "cpu"
    if obstacle := _obstacle(hardware, device):
        raise UserError(f"hardware: {obstacle}")
    if precision == "auto":
        precision = "fp32" if device != "cuda" else "bf16" if gpus()[0].has_bf16 else "auto"
    tracker = recipe.tracker.kind
    if tracker not in ("trackio", "none") and not importlib.util.find_spec(tracker):
        raise UserError(f'tracker={tracker} is an extra. Run pip install ".[{tracker}]".')
    return recipe.replace("hardware", device=device, precision=precision)
