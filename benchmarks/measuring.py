"""Runs a command in a process of its own, and takes its time and its peak memory."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A benchmark that imports the runner would pass these on to the baselines.
SET_BY_RUNNER = ("GOMP_SPINCOUNT", "MKL_CBWR")


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float
    output: str


def measure(*command: object, python: str = sys.executable, exit_status: int = 0) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        environment = {key: value for key, value in os.environ.items() if key not in SET_BY_RUNNER}
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        process = subprocess.Popen(
            [python, *map(str, command)], stdout=out, stderr=err, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if os.waitstatus_to_exitcode(status) != exit_status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{err.read()[-3000:]}")
        kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
        return Measured(seconds, kilobytes / 2**20, out.read())


def code_at(commit: str, folder: Path) -> Path:
    """Unpacks the project as it was at that commit."""
    subprocess.run(["git", "archive", "-o", folder / "code.zip", commit], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "code.zip", folder / "code")
    return folder / "code"
