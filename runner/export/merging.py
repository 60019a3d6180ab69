"""Gives a finished run its merged `model/`. Torch is imported only if that is missing."""

import shlex
import sys
from functools import partial

from runner.console import log
from runner.errors import RunFailed, RunnerError, UserError, described
from runner.export.card import write_cards
from runner.imports import import_quietly
from runner.processes import Child
from runner.runs import locks, storage
from runner.runs.folder import Run, RunLog
from runner.runs.summary import Verification


def _write_merged(run: Run) -> Verification:
    if "unsloth" in sys.modules:  # It has rewritten transformers in this process.
        return Child(partial(_write_merged, run), share_imports=False).result()
    import_quietly("runner.export.streamed_merge")
    from runner.export import streamed_merge
    from runner.model import runtime

    on_cpu = run.recipe.hardware.model_copy(update={"device": "cpu"})
    with runtime.configured(on_cpu), runtime.returning_freed_memory():
        return streamed_merge.merge_adapter(run)


def _failure(run: Run, error: Exception) -> RunnerError:
    command = shlex.join(["python", "-m", "runner", "merge", str(run.path)])
    kind = UserError if isinstance(error, UserError) else RunFailed
    return kind(
        f"Merging failed: {described(error)}\nThe run is finished, and its adapter/ can be used. "
        f"To try the merge again:\n  {command}"
    )


def _is_merged(run: Run) -> bool:
    return run.model_dir.is_dir() and "model" in run.summary.exports


def merge(run: Run) -> None:
    if _is_merged(run):
        return
    with locks.hold(run.output_dir, run.id, f"Run {run.id}", wait=True), RunLog() as run_log:
        if _is_merged(run):  # By the process that we waited for.
            return
        summary = run.summary
        if not run.is_finished or not run.adapter_dir.is_dir():
            raise UserError(f"{run.path} is {summary.status} and has no adapter/ to merge.")
        storage.clear_leftovers(run.path)
        run_log.write_to(run)
        log.info("Merging the adapter into its base.")
        try:
            summary.exports["model"] = _write_merged(run)
        except Exception as error:
            log.debug("The merge stopped", exc_info=True)
            raise _failure(run, error) from error
        write_cards(run, summary)
        run.save_summary(summary)
