"""Row scores of made-up answers, and the libraries that our metrics are checked against."""

import sys
from pathlib import Path

import pytest

from runner.scoring.metrics import metric_named, metrics_of
from runner.scoring.scored_answer import Prediction

EXACT, F1 = metric_named("exact_match"), metric_named("macro_f1")


def reference_library(name):
    """The Makefile installs these beside the environment."""
    sys.path.append(str(Path(sys.prefix, "references")))
    try:
        return pytest.importorskip(name)
    finally:
        sys.path.pop()


def row_scores_for(entry, pairs):
    """Scores (answer, reference) pairs with a metric that is given as in a recipe."""
    predictions = [Prediction("f:1", {}, "", wanted, said) for said, wanted in pairs]
    return metrics_of([entry])[0].score_rows(predictions)


def rows_for(entry, pairs):
    return [score.sums for score in row_scores_for(entry, pairs)]
