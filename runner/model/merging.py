"""Gives a run its merged `model/`. Torch is imported only if that is missing."""

import sys
from functools import partial

from runner.errors import UserError
from runner.runs import locks
from runner.runs.card import write_cards
from runner.runs.folder import Run
from runner.runs.summary import Verification


def write_merged(run: Run) -> Verification:
    """For the holder of the run's lock."""
    if "unsloth" in sys.modules:  # It has rewritten transformers in this process.
        from runner.processes import Child

        return Child(partial(write_merged, run), share_imports=False).result()
    from runner.model import export, runtime

    with runtime.configured(run.recipe.hardware.model_copy(update={"device": "cpu"})):
        return export.merge_adapter(run)


def merge(run: Run) -> None:
    if run.model_dir.is_dir() and "model" in run.summary.exports:
        return
    with locks.hold(run.output_dir, run.id, f"Run {run.id}", wait=True):
        summary = run.summary
        if summary.status != "finished" or not run.adapter_dir.is_dir():
            raise UserError(f"{run.path} is {summary.status} and has no adapter/ to merge.")
        summary.exports["model"] = write_merged(run)
        write_cards(run, summary)
        run.save_summary(summary)
