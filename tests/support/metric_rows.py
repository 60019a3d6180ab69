"""Row scores of made-up answers, and the libraries that our metrics are checked against."""

import sys
from pathlib import Path

import pytest

from runner.scoring.metrics import Prediction, metric_named

EXACT, F1 = metric_named("exact_match"), metric_named("macro_f1")


def reference_library(name):
    """The Makefile installs these beside the environment."""
    sys.path.append(str(Path(sys.prefix, "references")))
    try:
        return pytest.importorskip(name)
    finally:
        sys.path.pop()


def rows_for(name, pairs):
    return [
        metric_named(name).score_row(Prediction("f:1", {}, "", wanted, said))
        for said, wanted in pairs
    ]
