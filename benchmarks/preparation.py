"""Prepares JSONL files of several sizes, beside the bare tokenizer on the same text.

    python benchmarks/preparation.py rows.jsonl --megabytes 100 1000

The given rows (text or messages) are repeated up to each size.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bare_tokenizer_seconds(file: Path) -> float:
    """Only the calls of the tokenizer are timed: no reading, no template, no labels, no writing."""
    from transformers import AutoTokenizer

    tokenizer, seconds = AutoTokenizer.from_pretrained(MODEL), 0.0
    with file.open(encoding="utf-8") as lines:
        while rows := [json.loads(line) for line in itertools.islice(lines, 1000)]:
            texts = [
                row.get("text") or tokenizer.apply_chat_template(row["messages"], tokenize=False)
                for row in rows
            ]
            start = time.perf_counter()
            tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
            seconds += time.perf_counter() - start
    return seconds


def preparation_seconds(file: Path) -> float:
    """All that `check` does with the data, without the import of the libraries."""
    import runner.system.preload  # noqa: F401
    from runner import inspection
    from runner.config.compose import compose

    recipe = compose(
        [f"model.source={MODEL}", f"data.train={file}", f"output_dir={file.parent}"]
    ).recipe
    start = time.perf_counter()
    inspection.check(recipe, None)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    lines, bare_rate = options.rows.read_bytes().splitlines(keepends=True), None
    print("| MB | Seconds | MB/s | Of the bare tokenizer | Peak GB | From the cache, seconds |")
    print("|---|---|---|---|---|---|")
    for size in sorted(options.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "rows.jsonl")
            with file.open("wb") as out:
                for line in itertools.cycle(lines):
                    if out.write(line) and out.tell() >= size * 10**6:
                        break
            # The bare rate is taken once, on the smallest file.
            bare_rate = bare_rate or size / float(measure(__file__, "--bare", file).output)
            first, second = (measure(__file__, "--ours", file) for _ in range(2))
        rate = size / float(first.output)
        print(
            f"| {size} | {float(first.output):.0f} | {rate:.2f} | {rate / bare_rate:.0%} "
            f"| {first.peak_gb:.2f} | {float(second.output):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"--bare": bare_tokenizer_seconds, "--ours": preparation_seconds}
    if sys.argv[1:] and sys.argv[1] in parts:
        print(parts[sys.argv[1]](Path(sys.argv[2])))
    else:
        main()
