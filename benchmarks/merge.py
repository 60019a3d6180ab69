"""The memory that `merge` takes, as a share of the merged model. Linux only.

python benchmarks/merge.py --shapes 600m 600m-wide --precisions fp32 bf16
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure
from random_models import SHAPES, write_llama

PLAIN_PEFT = """
import sys, torch, peft, transformers
base, adapter, dtype, out = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
"""
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def private_peak(*command: object) -> tuple[int, float]:
    """Returns peak private memory and seconds. Mapped files do not count, being evictable."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) << 10 if found else 0)
        time.sleep(0.002)
    if process.returncode:
        sys.exit(f"{command[:3]} failed.")
    return peak, time.perf_counter() - start


def compare(base: Path, precision: str, folder: Path) -> str:
    (folder / "rows.jsonl").write_text('{"text": "the fox"}\n')
    settings = [f"model.source={base}", f"data.train={folder}/rows.jsonl", "data.holdout=0"]
    settings += ["hardware.device=cpu", f"hardware.precision={precision}", "adapter=all_linear"]
    settings += [f"output_dir={folder}", "tracker=none", "merge=false"]
    run = Path(json.loads(measure("-m", "runner", *settings, "--json").output)["path"])
    ours = private_peak("-m", "runner", "merge", run)
    plain = private_peak(
        "-c", PLAIN_PEFT, base, run / "adapter", DTYPES[precision], folder / "peft"
    )
    size = sum(file.stat().st_size for file in run.glob("model/*.safetensors"))
    cells = [f"{peak >> 20:,} ({peak / size:.0%}) | {took:.0f}" for peak, took in (ours, plain)]
    return f"{size >> 20:,} | {' | '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["600m", "600m-wide"])
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=list(DTYPES))
    options = parser.parse_args()
    print("| Model | Precision | Merged MB | Ours, MB | Seconds | Plain PEFT, MB | Seconds |")
    print("|---" * 7 + "|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as base:
            parameters = write_llama(Path(base), shape)
            for precision in options.precisions:
                with tempfile.TemporaryDirectory() as folder:
                    row = compare(Path(base), precision, Path(folder))
                print(f"| {shape}, {parameters / 1e6:.0f}M | {precision} | {row} |", flush=True)


if __name__ == "__main__":
    main()
