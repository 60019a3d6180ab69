"""Prepares rows through a format and through a transform, beside the same rows made beforehand.

    python benchmarks/formats.py --rows 1000 100000

Each time is that of `check` with an empty cache, without the import of the libraries. The three
ways take turns, and the table has each one's best time.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT = "{schema} Q: {request.text}"
TRANSFORM = """
def as_row(record):
    prompt = f"{record['schema']} Q: {record['request']['text']}"
    return {"prompt": prompt, "completion": record["sql"]}
"""
OVERRIDES = {
    "made beforehand": ["data.train=made.jsonl"],
    "format": [
        "data.train=raw.jsonl",
        f"data.columns.prompt={FORMAT}",
        "data.columns.completion=sql",
    ],
    "transform": ["data.train=raw.jsonl", "data.transform=shaping.as_row"],
}
WORDS = ["city", "price", "name", "year", "team", "score", "title", "owner", "count", "region"]


def write_files(folder: Path, rows: int) -> None:
    """Writes short text-to-SQL rows, for which reading is a large share of the work."""
    rng = random.Random(0)
    with (folder / "raw.jsonl").open("w") as raw, (folder / "made.jsonl").open("w") as made:
        for number in range(rows):
            table, wanted, known = rng.sample(WORDS, 3)
            schema = f"CREATE TABLE {table} ({wanted} TEXT, {known} INT)"
            question = f"Which {wanted} has the {known} {number}?"
            sql = f"SELECT {wanted} FROM {table} WHERE {known} = {number}"
            print(
                json.dumps({"schema": schema, "request": {"text": question}, "sql": sql}), file=raw
            )
            print(json.dumps({"prompt": f"{schema} Q: {question}", "completion": sql}), file=made)
    (folder / "shaping.py").write_text(TRANSFORM)


def preparation_seconds(folder: str, way: str) -> float:
    import runner.system.preload

    os.chdir(folder)
    with tempfile.TemporaryDirectory() as outputs:
        start = time.perf_counter()
        runner.check(None, [f"model.source={MODEL}", f"output_dir={outputs}", *OVERRIDES[way]])
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Rows | Way | Seconds | Of the rows made beforehand |\n|---|---|---|---|")
    for rows in options.rows:
        times: dict[str, list[float]] = {way: [] for way in OVERRIDES}
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), rows)
            for _ in range(options.rounds):
                for way in OVERRIDES:
                    times[way].append(float(measure(__file__, "--one", folder, way).output))
        for way, seconds in times.items():
            ratio = min(seconds) / min(times["made beforehand"])
            print(f"| {rows:,} | {way} | {min(seconds):.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(preparation_seconds(*sys.argv[2:]))
    else:
        main()
