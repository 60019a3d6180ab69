"""Writes files of numeric series, and compares their values."""

import pytest

from runner.config.sources import Source


def saved(path, content, **keys):
    """Writes `content` to `path`, and returns a source for that file."""
    path.write_text(content, encoding="utf-8")
    return Source(path=str(path), **keys)


def near(values):
    return pytest.approx(values, abs=1e-9, nan_ok=True)
