"""The time and peak memory of `check` on input past each limit, and on the largest row within it.

python benchmarks/limits.py
"""

import gzip
import json
import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from measuring import measure

from runner.data.files.records import MAX_ROW_BYTES

REFUSED, READ = 2, 0


def text_rows(name: str, piece: str, size: int, rows: int = 1) -> str:
    text = piece * (size // len(piece.encode()))
    lines = (json.dumps({"text": f"{number} {text}"}) + "\n" for number in range(rows))
    Path(name).write_bytes(gzip.compress("".join(lines).encode()))
    return f"data.train={name}"


def repeated_cell() -> str:
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * 2000, pa.int32()), ["x" * 4_000_000])
    pq.write_table(pa.table({"text": cells}), "cell.parquet", compression="zstd")
    return "data.train=cell.parquet"


def saved(key: str, name: str, text: str) -> str:
    Path(name).write_text(text)
    return f"{key}={name}"


def cases() -> dict[str, tuple[str, int]]:
    prompts = ["x" * 10, *(f"${{samples.prompts.{level}}}" * 9 for level in range(6))]
    loops = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    within = MAX_ROW_BYTES - 100
    return {
        "a row of 45 MB": (text_rows("long.jsonl.gz", "the fox ", 45_000_000), REFUSED),
        "a Parquet cell of 4 MB, 2,000 times": (repeated_cell(), REFUSED),
        "interpolations that multiply": (
            saved("recipe", "many.yaml", json.dumps({"samples": {"prompts": prompts}})),
            REFUSED,
        ),
        "a template that loops": (
            saved("data.template", "loop.jinja", loops + "{{ messages }}"),
            REFUSED,
        ),
        "YAML nested 200 deep": (
            saved("recipe", "deep.yaml", "{a: " * 200 + "1" + "}" * 200),
            REFUSED,
        ),
        "a row of 5 MB in English": (text_rows("english.jsonl.gz", "the fox ", within), READ),
        "a row of 5 MB in Chinese": (text_rows("chinese.jsonl.gz", "狐狸看见猫", within), READ),
        "a row of 5 MB of digits": (text_rows("digits.jsonl.gz", "0123456789", within), READ),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("| Input | Result | Seconds | Peak GB |\n|---|---|---|---|")
        for name, (override, status) in cases().items():
            found = measure("-m", "runner", "check", override, exit_status=status)
            result = "refused" if status else "read"
            print(f"| {name} | {result} | {found.seconds:.1f} | {found.peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
