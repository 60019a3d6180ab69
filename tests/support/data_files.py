"""Writes small data files and reads them back as rows."""

import json
from pathlib import Path

from runner.config.sources import Source
from runner.data.rows.builder import read_rows

USER = {"role": "user", "content": "q"}
ANSWER = {"role": "assistant", "content": "a"}
ROWS = [{"prompt": f"question {n} é", "completion": f"answer {n}"} for n in range(10)]


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(path, content, group_by=None, **keys):
    """Writes text or bytes to `path`, and returns the rows that are read from that file."""
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(Source(path=str(path), **keys), group_by))


def contents(rows):
    return [[message["content"] for message in row.messages] for row in rows]


def read_as_dicts(path, notes=None, **keys):
    """Returns a source's rows in the form of `ROWS`, and appends the reader's notes to `notes`."""
    if notes is None:
        notes = []
    rows = read_rows(Source(path=str(path), **keys), note=notes.append)
    return [dict(zip(ROWS[0], texts, strict=True)) for texts in contents(rows)]
