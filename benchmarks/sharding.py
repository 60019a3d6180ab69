"""Compares full tuning on two sharded CPU ranks with one process and with two unsharded ranks.

    python benchmarks/sharding.py [--shape 300m] [--tokens 1024] [--steps 4]

Each rank trains on one row of `--tokens` tokens in a step, and the one process on two such rows in
two micro-batches. The peak is the largest resident memory of any process, from start to exit.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from random_models import SHAPES, write_llama

CASES = {
    "one process": [],
    "two unsharded ranks": ["hardware.devices=2"],
    "two sharded ranks": ["hardware.devices=2", "hardware.sharding=fsdp"],
}


def peak_of(process: psutil.Process) -> int:
    """Returns the most bytes that the process has had resident, as Linux records it."""
    for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1]) << 10
    return 0


def train(overrides: list[str], output_dir: Path) -> tuple[float, float]:
    """Returns the seconds of a step, and the peak of the largest process in GB."""
    command = [sys.executable, "-m", "runner", *overrides, f"output_dir={output_dir}", "--json"]
    process = psutil.Popen(command, stdout=subprocess.PIPE)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            peak = max(peak, *map(peak_of, [process, *process.children(recursive=True)]))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.2)
    summary = json.loads(process.stdout.read())
    shutil.rmtree(output_dir)
    return summary["tokens_seen"] / summary["tokens_per_second"] / summary["steps"], peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="300m")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        parameters = write_llama(folder / "base", options.shape)
        rng = random.Random(0)
        text = "".join(rng.choices("abcdefgh ", k=4 * options.tokens * options.steps))
        (folder / "text.txt").write_text(text)
        shared = [f"model.source={folder / 'base'}", f"data.train={folder / 'text.txt'}"]
        shared += ["adapter=none", "hardware=cpu", "tracker=none", "data.holdout=0"]
        shared += [f"data.max_length={options.tokens}", "data.blocks=true", "train.batch_size=2"]
        shared += [f"hardware.tokens_per_pass={options.tokens}", f"train.max_steps={options.steps}"]
        results = {
            name: train([*shared, *CASES[name], *options.overrides], folder / "outputs")
            for name in options.cases
        }
    print(f"{parameters:,} parameters, micro-batches of {options.tokens:,} tokens")
    for name, (seconds, peak) in results.items():
        print(f"{name:<20} {seconds:6.2f} s a step  {peak:5.2f} GB in the largest process")
    if results.keys() == CASES.keys():
        (_, alone), (unsharded, _), (seconds, peak) = map(results.get, CASES)
        print(f"Memory: {peak / alone:.0%} of one process. Step: {seconds / unsharded:.2f} times.")


if __name__ == "__main__":
    main()
