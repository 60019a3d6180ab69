"""Gives a finished run the exports that it lacks: merged, or rebuilt from what is left.

`model/` is made from `adapter/`, and what was trained from the last checkpoint. Torch is imported
only if there is such work.
"""

import shlex
import shutil
from collections.abc import Callable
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
    import_quietly("runner.system.preload", "runner.export.trained")
    from runner.export.trained import export_checkpoint

    return export_checkpoint(run)


def _trained_dir(run: Run) -> Path:
    return run.model_dir if run.recipe.adapter.kind == "none" else run.adapter_dir


def _require_sources(run: Run, folder: Path) -> None:
    """All that `folder` is made from."""
    if folder == _trained_dir(run):
        checkpoints.final_weights(run)
        # The tokenizer, its template and the adapter's shape follow from the recipe and its rows.
        data = run.recipe.data
        if changed := changed_files(run, [*data.train, *(data.eval or [])]):
            raise UserError(f"{changed[0]} has changed since the run was trained.")
        trust.require_base(run)
    else:
        _make(run, run.adapter_dir)
        trust.require_base(run, run.adapter_dir)


def _failure(run: Run, folder: Path, error: Exception) -> RunnerError:
    kind = UserError if isinstance(error, UserError) else RunFailed
    if folder == _trained_dir(run):
        return kind(f"Rebuilding {folder} failed: {described(error)}")
    command = shlex.join(["python", "-m", "runner", "merge", str(run.path)])
    return kind(
        f"Merging failed: {described(error)}\nThe run is finished, and its adapter/ can be used. "
        f"To try the merge again:\n  {command}"
    )


def _fault(run: Run, folder: Path, reread: bool) -> str | None:
    # A kill may have come between the folder and the summary.
    unnoted = None if folder.name in run.summary.exports else "it was never read back"
    return exports.fault_in(run, folder, reread) or unnoted


def _restore_users_files(run: Run, aside: Path, folder: Path) -> None:
    """Copies an edited card and added files from a damaged export to the one that replaces it."""
    for name in exports.added_files(aside):
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(aside / name, folder / name, follow_symlinks=False)
    if is_edited(run, aside):
        shutil.copyfile(aside / CARD, folder / CARD)


def _make(run: Run, folder: Path, reread: bool = False) -> bool:
    """False if `folder` is there and whole. A damaged one is set aside once it can be replaced."""
    if not (fault := _fault(run, folder, reread)):
        return False
    is_trained, is_damaged = folder == _trained_dir(run), folder in exports.damaged(run, reread)
    keep = f" If you changed it on purpose, delete its {CHECKSUMS}." * ("checksum" in fault)
    try:
        _require_sources(run, folder)
    except UserError as error:
        if not (is_trained or is_damaged):
            raise
        raise UserError(f"{folder} cannot be used ({fault}), nor rebuilt: {error}{keep}") from None
    write: Callable[[Run], Verification] = _write_trained if is_trained else _write_merged
    with run.writing():
        if not _fault(run, folder, reread):  # The process that we waited for has made it.
            return True
        storage.clear_leftovers(run.path)
        aside = None
        if is_damaged and folder.is_dir():
            aside = storage.set_aside(folder, "damaged")
            log.warning(f"{folder} is damaged ({fault}); set aside as {aside.name}.{keep}")
        work = f"Rebuilding {folder.name}/ from the last checkpoint."
        log.info(work if is_trained else "Merging the adapter into its base.")
        summary = run.summary
        try:
            summary.exports[folder.name] = without_unsloth(partial(write, run))
        except Exception as error:
            log.debug("The export stopped", exc_info=True)
            raise _failure(run, folder, error) from error
        write_card(run, summary, folder)
        trust.remember_export(folder)
        if aside and not aside.is_symlink():
            _restore_users_files(run, aside, folder)
        run.save_summary(summary)
    return True


def merge(run: Run) -> bool:
    """Whether `model/` had to be written."""
    run.require_finished()
    return _make(run, run.model_dir)


def make_loadable(run: Run) -> None:
    """Looks only at the export that loading will take."""
    run.require_finished()
    recipe = run.recipe
    in_4_bits = recipe.hardware.quantization != "none" and hub.has_weights(recipe.model)
    if not run.model_dir.is_dir() or (in_4_bits and run.adapter_dir.is_dir()):
        _make(run, _trained_dir(run))
    if run.model_dir.is_dir():
        _make(run, run.model_dir)


def repair(run: Run, reread: bool = False) -> list[Path]:
    """Returns what it has rebuilt. What cannot be is only named, if the other export is whole."""
    rebuilt, trained = [], _trained_dir(run)
    # Someone who keeps only model/ has deleted the rest on purpose.
    is_wanted = not run.model_dir.is_dir() or checkpoints.last_folder(run).is_dir()
    lost = [trained] * (is_wanted and not trained.is_dir())
    for folder in [*lost, *exports.damaged(run, reread)]:
        try:
            rebuilt += [folder] * _make(run, folder, reread)
        except UserError as error:
            if not any(exports.is_whole(run, each) for each in (run.model_dir, run.adapter_dir)):
                raise
            log.warning(str(error))
    return rebuilt
