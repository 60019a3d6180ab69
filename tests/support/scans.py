"""Splits rows as a recipe would, without a model."""

from pathlib import Path

from runner.config.schema import Recipe
from runner.data.scan import scan_data

from support import tiny


def scan_of(rows, objective="sft", base="none", **data):
    tiny.write_rows("split.jsonl", rows)
    settings = {
        "output_dir": str(Path("outputs").absolute()),
        "model": {"source": [base]},
        "adapter": {"kind": "none"},
        "optimizer": {"kind": "adamw"},
        "objective": {"kind": objective},
        "data": {"train": "split.jsonl", **data},
    }
    return scan_data(Recipe.model_validate(settings))


def sides_of(scan):
    """The training rows and the held-out rows, as the file has them."""
    sides = [], []
    for _, row, is_held_out in scan.rows():
        sides[is_held_out].append(row.fields)
    return sides
