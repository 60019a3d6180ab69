"""Formats settings and scores as short text, for both the terminal and the HTML report."""

import json
from collections.abc import Sequence
from typing import Any

from runner.config.private import hide
from runner.runs.summary import Summary
from runner.scoring.metrics import Metric
from runner.sweeps.trial_results import Group, Trial, is_number
from runner.system.console import count, printable

ABSENT = "–"


def value_text(value: Any) -> str:
    """Returns a setting's value as short, printable text, with a dash for None."""
    if value is None:
        return ABSENT
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return printable(text)


def shortened(text: str, width: int) -> str:
    """Returns the text on one line of at most `width` characters, cutting off its start if needed.

    The end is kept, because that is where paths and model names differ.
    """
    line = " ".join(text.split())
    return line if len(line) <= width else "…" + line[1 - width :]


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Maps each dotted key to its last part, or to itself if that part alone would be unclear."""
    ends = [key.rpartition(".")[2] for key in keys]
    vague = {"kind", "source", "train", "eval", "path"}
    return {
        key: printable(key if end in vague or ends.count(end) > 1 else end)
        for key, end in zip(keys, ends, strict=True)
    }


def label(trial: Trial, keys: Sequence[str]) -> str:
    """Returns a label such as `rank=4, seed=1` from these keys, or else the trial's name."""
    pairs = [
        f"{name}={shortened(value_text(trial.value(key)), 40)}"
        for key, name in short_names(keys).items()
        if trial.value(key) is not None
    ]
    return ", ".join(pairs) or printable(hide(trial.private, trial.summary.name))


def score_text(score: float | None) -> str:
    if not is_number(score):
        return ABSENT
    return f"{score:.4f}" if abs(score) < 1000 else f"{score:.3g}"


def overlap_text(summary: Summary, metric: Metric) -> str:
    """Returns the remark beside a score whose held-out rows include prompts that were trained."""
    rows = summary.overlap.get(metric.held_out_set)
    return f"{count(rows, 'row')} with a trained prompt" if rows else ""


def spread_text(mean: float | None, spread: float | None) -> str:
    """Returns a mean as text, with its standard deviation over seeds if there is one."""
    return score_text(mean) + ("" if spread is None else f" ± {score_text(spread)}")


def mean_text(group: Group) -> str:
    return spread_text(group.mean, group.spread)


def duration(seconds: float) -> str:
    if not seconds:
        return ABSENT
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
