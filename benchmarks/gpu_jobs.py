"""The work that `gpu.py` gives its contenders, all of whom get the runner's own batches."""

import argparse
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from gpu_contenders import PLAIN, Job

LONG_ROWS, SHORT_CHATS, GENERATION = "long rows", "short chats", "generation"
_WORDS = ["red", "green", "blue", "fox", "owl", "cat", "runs", "sees", "the", "big", "old", "and"]


@dataclass(frozen=True)
class Case:
    """One line of the benchmark's table."""

    task: str
    shape: str
    name: str
    quantization: str = "none"


def write_chats(file: Path, count: int, longest: int) -> None:
    """Writes chats whose lengths are log-normal, with a median of an eighth of `longest` words."""
    rng = random.Random(0)

    def text(median: float) -> str:
        words = min(rng.lognormvariate(math.log(median), 0.8), longest / 2)
        return " ".join(rng.choices(_WORDS, k=math.ceil(words)))

    rows = ({"prompt": text(longest / 20), "completion": text(longest / 13)} for _ in range(count))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def plan_job(options: argparse.Namespace, case: Case, model: Path) -> Job:
    """Returns the rows and settings of a case, with the runner's estimate of its memory."""
    from runner import inspection
    from runner.config.compose import compose
    from runner.model.memory import MemoryEstimate

    if case.task == LONG_ROWS:
        steps, batch_size = options.steps, options.batch_size
        data = ["data.train=sample:stories.jsonl", "data.blocks=true"]
        data += [f"data.max_length={options.row_length}"]
    else:
        steps, batch_size = 2 * options.steps + 2, options.chat_batch_size
        chats = model.with_name("chats.jsonl")
        if not chats.exists():
            write_chats(chats, (steps + 1) * batch_size, options.row_length // 4)
        # This template needs no new tokens, so all contenders train the same weights.
        data = [f"data.train={chats}", "data.template=alpaca", "vocab.untrained=freeze"]
    overrides = [
        *(f"model.source={model}", f"output_dir={model}-outputs", "adapter=all_linear", *data),
        *(f"train.batch_size={batch_size}", f"train.max_steps={steps + 1}", "train.log_every=1"),
        *("data.holdout=0", "tracker=none", "merge=false", "hardware.device=cuda"),
        f"hardware.quantization={case.quantization}",
        f"hardware.gradient_checkpointing={options.checkpointing}",
        f"hardware.compile={case.name != PLAIN}",
    ]
    plan, _ = inspection.plan_ahead(compose(overrides).recipe)
    rows = [plan.data.train[row] for step in range(steps) for row in plan.batches.rows(step)]
    return {
        "generates": case.task == GENERATION,
        "model": str(model),
        "overrides": overrides,
        "steps": steps,
        "batch_size": batch_size,
        "row_length": options.row_length,
        "new_tokens": max(2, options.row_length // 32),
        "checkpointing": options.checkpointing,
        "nf4": case.quantization == "nf4",
        "precision": plan.recipe.hardware.precision,
        "estimate_bytes": MemoryEstimate(plan).peak_bytes(),
        "rows": [
            {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()} for row in rows
        ],
    }
