"""Runs the GPU tests, then the benchmark, within a time limit. It installs nothing.

With --rehearse it needs no GPU: the card is simulated, and the models and rows are tiny.
Other flags go to benchmarks/gpu.py.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).absolute().parent
TINY = ["--shapes=tiny", "--row-length=8", "--batch-size=2", "--chat-batch-size=2", "--steps=3"]
# Seconds kept for writing the results and removing the models.
_MARGIN = 20


def environment(site: Path, rehearse: bool) -> dict[str, str]:
    for wheel in BUNDLE.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site / "packages")
    paths = [BUNDLE, site / "packages"]
    if rehearse:
        paths.append(BUNDLE / "tests/simulation")
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    own |= {"TMPDIR": str(site), "XDG_CACHE_HOME": str(site), "PIP_NO_INDEX": "1"}
    return os.environ | own | ({"SIMULATED_GPU": "t4", "SIMULATED_GPUS": "1"} if rehearse else {})


def passes(process: subprocess.Popen[Any], deadline: float) -> bool:
    """Runs a command, and ends any process that the command leaves behind."""
    try:
        return process.wait(deadline - time.time()) == 0
    except subprocess.TimeoutExpired:
        print("Out of time.", flush=True)
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for logs and tables")
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-tests", action="store_true", help="give the benchmark all the time")
    options, for_benchmark = parser.parse_known_args()
    began, out = time.time(), options.out.absolute()
    deadline = began + 60 * options.minutes - _MARGIN
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site, (out / "tests.log").open("w") as log:
        shared = {"env": environment(Path(site), options.rehearse), "start_new_session": True}
        has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if subprocess.run([sys.executable, "-c", has_gpu], **shared).returncode:
            sys.exit("Torch finds no GPU here. To try the bundle without one, add --rehearse.")
        # The benchmark writes its models while the tests run, and times nothing until they end.
        command = [sys.executable, BUNDLE / "benchmarks/gpu.py", "--wait", f"--out={out}"]
        command += [f"--deadline={deadline - 5}", *TINY * options.rehearse, *for_benchmark]
        benchmark = subprocess.Popen(command, stdin=subprocess.PIPE, **shared)
        tested = True
        if not options.no_tests:
            # The other files import libraries that the bundle does not carry.
            files = [f for f in BUNDLE.glob("tests/**/test_*.py") if b"mark.gpu" in f.read_bytes()]
            command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", *files]
            command += ["-p", "no:cacheprovider", f"-n{min(8, len(os.sched_getaffinity(0)))}"]
            tests = subprocess.Popen(command, cwd=BUNDLE, stdout=log, stderr=log, **shared)
            tested = passes(tests, began + 0.6 * (deadline - began))
            print((out / "tests.log").read_text()[-3000:] if not tested else "The tests pass.")
        assert benchmark.stdin
        benchmark.stdin.close()
        measured = passes(benchmark, deadline)
    print(f"Took {time.time() - began:.0f} s. The results are in {out}.")
    return int(not (tested and measured))


if __name__ == "__main__":
    sys.exit(main())
