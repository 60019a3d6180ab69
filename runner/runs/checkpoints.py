"""Checkpoint folders: written whole, checksummed, verified before use, pruned last."""

import re
from collections.abc import Callable
from pathlib import Path

from runner.console import log
from runner.runs import storage
from runner.runs.cache import digest_file
from runner.runs.folder import Run

WEIGHTS = "weights.safetensors"
BEST_WEIGHTS = "best_weights.safetensors"
OPTIMIZER = "optimizer.pt"
STATE = "state.json"
METRICS = "metrics.jsonl"
CHECKSUMS = "SHA256SUMS"
FILES = (WEIGHTS, BEST_WEIGHTS, OPTIMIZER, STATE, METRICS, CHECKSUMS)


def by_step(folder: Path, suffix: str = "") -> list[Path]:
    """Oldest first."""
    pattern = re.compile(rf"checkpoint-(\d+){re.escape(suffix)}")
    found = [(pattern.fullmatch(path.name), path) for path in folder.glob("checkpoint-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def list_checkpoints(run: Run) -> list[Path]:
    return by_step(run.path / "checkpoints")


def _checksum_lines(folder: Path) -> dict[str, bytes]:
    """In the format of `sha256sum`."""
    present = [name for name in FILES if name != CHECKSUMS and (folder / name).is_file()]
    return {name: f"{digest_file(folder / name)}  {name}\n".encode() for name in present}


def fault_in(checkpoint: Path) -> str | None:
    for name in FILES:
        if name != BEST_WEIGHTS and not (checkpoint / name).is_file():
            return f"{name} is missing"
    recorded, actual = (checkpoint / CHECKSUMS).read_bytes(), _checksum_lines(checkpoint)
    for name, line in actual.items():
        if line not in recorded:
            return f"{name} does not match its checksum"
    return (
        None if recorded == b"".join(actual.values()) else f"its files are not those in {CHECKSUMS}"
    )


def write_checkpoint(run: Run, step: int, keep: int, fill: Callable[[Path], None]) -> Path:
    path = run.path / "checkpoints" / f"checkpoint-{step}"
    with storage.atomic_folder(path) as scratch:
        fill(scratch)
        (scratch / CHECKSUMS).write_bytes(b"".join(_checksum_lines(scratch).values()))
    for old in list_checkpoints(run)[:-keep]:
        storage.remove(old)
    return path


def newest_usable(run: Run) -> Path | None:
    for checkpoint in reversed(list_checkpoints(run)):
        if not (fault := fault_in(checkpoint)):
            return checkpoint
        aside = storage.set_aside(checkpoint, "damaged")
        log.warning(f"{checkpoint.name} is damaged ({fault}); set aside as {aside.name}.")
    return None
