"""Writes the exports that a finished run lacks, and replaces those that are damaged.

A merged `model/` is made from `adapter/`. An `adapter/`, or the `model/` of a run without an
adapter, is made from the last checkpoint. Torch is imported only if something has to be written.
"""

import shlex
import shutil
from functools import partial
from pathlib import Path

from runner.errors import RunFailed, RunnerError, UserError, described
from runner.export.card import is_edited, write_card
from runner.runs import checkpoints, exports, hub, storage, trust
from runner.runs.checksums import CARD, CHECKSUMS
from runner.runs.folder import Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Verification
from runner.system.console import log
from runner.system.imports import import_quietly
from runner.system.processes import without_unsloth


def _write_merged(run: Run) -> Verification:
    import_quietly("runner.export.streamed_merge")
    from runner.export import streamed_merge
    from runner.model import runtime

    on_cpu = run.recipe.hardware.model_copy(update={"device": "cpu"})
    with runtime.configured(on_cpu), runtime.returning_freed_memory():
        return streamed_merge.merge_adapter(run)


def _write_trained(run: Run) -> Verification:
    import_quietly("runner.system.preload", "runner.export.from_checkpoint")
    from runner.export.from_checkpoint import export_checkpoint

    return export_checkpoint(run)


def _require_sources(run: Run, folder: Path) -> None:
    """Raises unless the checkpoint, data or base model needed to rebuild `folder` is unchanged.

    They must also still be available. For a merged `model/`, a missing or damaged `adapter/` is
    rebuilt first.
    """
    if folder == run.trained_dir:
        checkpoints.final_weights(run)
        # The tokenizer, its template and the adapter's shape follow from the recipe and its rows.
        data = run.recipe.data
        if changed := changed_files(run, [*data.train, *(data.eval or [])]):
            raise UserError(f"{changed[0]} has changed since the run was trained.")
        trust.require_base(run)
    else:
        _ensure_export(run, run.adapter_dir)
        trust.require_base(run, run.adapter_dir)


def _failure(run: Run, folder: Path, error: Exception) -> RunnerError:
    """Returns the error to show when writing the export `folder` has failed with `error`."""
    kind = UserError if isinstance(error, UserError) else RunFailed
    if folder == run.trained_dir:
        return kind(f"Rebuilding {folder} failed: {described(error)}")
    command = shlex.join(["python", "-m", "runner", "merge", str(run.path)])
    return kind(
        f"Merging failed: {described(error)}\nThe run is finished, and its adapter/ can be used. "
        f"To try the merge again:\n  {command}"
    )


def _fault(run: Run, folder: Path, reread: bool) -> str | None:
    """Returns why the export `folder` cannot be used, or None if it is intact and verified."""
    # The process may have been killed after it wrote the folder, but before it saved the summary.
    unverified = None if folder.name in run.summary.exports else "it was never read back"
    return exports.find_damage(run, folder, reread) or unverified


def _restore_users_files(run: Run, aside: Path, folder: Path) -> None:
    """Copies the user's added files and edited model card from a damaged export to the new one."""
    for name in exports.added_files(aside):
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(aside / name, folder / name, follow_symlinks=False)
    if is_edited(run, aside):
        shutil.copyfile(aside / CARD, folder / CARD)


def _write_export(run: Run, folder: Path, set_aside: Path | None) -> None:
    """Writes the export `folder` with its model card, and records it in the run's summary.

    `set_aside` is the renamed folder of the damaged export that it replaces, from which the user's
    files are copied.
    """
    if folder == run.trained_dir:
        log.info(f"Rebuilding {folder.name}/ from the last checkpoint.")
        write = _write_trained
    else:
        log.info("Merging the adapter into its base.")
        write = _write_merged
    summary = run.summary
    try:
        summary.exports[folder.name] = without_unsloth(partial(write, run))
    except Exception as error:
        log.debug("The export stopped", exc_info=True)
        raise _failure(run, folder, error) from error
    write_card(run, summary, folder)
    trust.remember_export(folder)
    if set_aside and not set_aside.is_symlink():
        _restore_users_files(run, set_aside, folder)
    run.save_summary(summary)


def _ensure_export(run: Run, folder: Path, reread: bool = False) -> bool:
    """Writes `adapter/` or `model/` if it is missing or damaged, and returns whether it had to.

    A damaged export is renamed to `*.damaged_*`, but only after checking that it can be replaced.
    With `reread`, every file is hashed again, even if it seems untouched.
    """
    fault = _fault(run, folder, reread)
    if not fault:
        return False
    is_trained = folder == run.trained_dir
    is_damaged = folder in exports.damaged(run, reread)
    hint = f" If you changed it on purpose, delete its {CHECKSUMS}." if "checksum" in fault else ""
    try:
        _require_sources(run, folder)
    except UserError as error:
        if not (is_trained or is_damaged):
            raise
        raise UserError(f"{folder} cannot be used ({fault}), nor rebuilt: {error}{hint}") from None
    with run.writing():
        if not _fault(run, folder, reread):  # Another process wrote it while this one waited.
            return True
        storage.clear_leftovers(run.path)
        aside = None
        if is_damaged and folder.is_dir():
            aside = storage.set_aside(folder, "damaged")
            log.warning(f"{folder} is damaged ({fault}); set aside as {aside.name}.{hint}")
        _write_export(run, folder, aside)
    return True


def merge(run: Run) -> bool:
    """Makes sure that a finished run has an intact `model/`, and returns whether it was written."""
    run.require_finished()
    return _ensure_export(run, run.model_dir)


def make_loadable(run: Run) -> None:
    """Checks the run's `model/` or `adapter/` before it is loaded, and rebuilds it if necessary.

    An `adapter/` is checked only if there is no `model/`, or if the run is loaded in 4 bits.
    """
    run.require_finished()
    recipe = run.recipe
    in_4_bits = recipe.hardware.quantization != "none" and hub.has_weights(recipe.model)
    if not run.model_dir.is_dir() or (in_4_bits and run.adapter_dir.is_dir()):
        _ensure_export(run, run.trained_dir)
    if run.model_dir.is_dir():
        _ensure_export(run, run.model_dir)


def repair(run: Run, reread: bool = False) -> list[Path]:
    """Rebuilds the run's lost or damaged `adapter/` and `model/`, and returns the rebuilt folders.

    If an export cannot be rebuilt, that is only a warning as long as the other export is intact.
    """
    trained = run.trained_dir
    # Someone who keeps only model/ has deleted the rest on purpose.
    is_wanted = not run.model_dir.is_dir() or checkpoints.last_checkpoint(run).is_dir()
    lost = [trained] if is_wanted and not trained.is_dir() else []
    rebuilt = []
    for folder in [*lost, *exports.damaged(run, reread)]:
        try:
            if _ensure_export(run, folder, reread):
                rebuilt.append(folder)
        except UserError as error:
            if not (
                exports.is_intact(run, run.model_dir) or exports.is_intact(run, run.adapter_dir)
            ):
                raise
            log.warning(str(error))
    return rebuilt
