"""Saves a run's `data.schema` in its folder and its exports, for `generate` and for servers."""

import json
from pathlib import Path

from runner.data.schemas.json_schema import AnswerSchema
from runner.runs import storage
from runner.runs.folder import SCHEMA


def save_schema(schema: AnswerSchema | None, folder: Path) -> None:
    """Writes `schema.json` into the folder, if there is a schema."""
    if schema:
        text = json.dumps(schema.content, indent=2, ensure_ascii=False)
        storage.write_text(folder / SCHEMA, text + "\n")
