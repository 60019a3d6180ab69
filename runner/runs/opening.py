"""Opens a run's folder for training: new, or back at its last good checkpoint."""

import json
from pathlib import Path

from runner.config.yaml_files import recipe_to_yaml
from runner.console import log
from runner.errors import UserError
from runner.runs import checkpoints, storage
from runner.runs.backups import Backups
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, library_versions, near_miss, superseded
from runner.runs.summary import FORMAT_VERSION, Progress


def _read_progress(checkpoint: Path) -> Progress:
    progress = Progress.model_validate_json((checkpoint / checkpoints.STATE).read_bytes())
    if progress.format_version > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer release; upgrade to resume it.")
    then, now = progress.library_versions, library_versions()
    if changed := [
        f"{name} {then[name]} -> {now.get(name)}" for name in then if then[name] != now.get(name)
    ]:
        log.warning(f"Resuming under other library versions: {', '.join(changed)}.")
    progress.library_versions = now
    return progress


def open_folder(resolved: ResolvedRecipe, fresh: bool) -> tuple[Run, Path | None, Progress]:
    """For the holder of the run's lock."""
    run, backups = resolved.run, Backups(resolved.recipe.backup, resolved.id)
    if fresh:
        backups.set_aside()
        if run.path.exists():
            log.info(f"The old run is now {storage.set_aside(run.path, 'old')}.")
            run = resolved.run
    elif not run.path.exists() and (line := superseded(resolved) or near_miss(resolved)):
        log.info(line)
    had_progress = bool(checkpoints.list_checkpoints(run)) or len(run.metrics) > 1
    for folder in (run.path, run.path / "checkpoints"):
        storage.clear_leftovers(folder)
    checkpoint = checkpoints.newest_usable(run) or backups.restore(run)
    if checkpoint:
        progress = _read_progress(checkpoint)
        log.info(f"Resuming from step {progress.steps}.")
    else:
        progress = Progress(library_versions=library_versions())
        if had_progress:
            log.warning("No checkpoint is usable; starting over from step 0.")
    # Steps after the checkpoint will be taken again, and must show once.
    metrics = (checkpoint / checkpoints.METRICS).read_text(encoding="utf-8") if checkpoint else ""
    storage.write_text(run.path / checkpoints.METRICS, metrics)
    storage.write_text(run.path / "recipe.yaml", recipe_to_yaml(resolved.recipe))
    storage.write_text(run.path / "identity.json", json.dumps(resolved.settings, indent=2))
    return run, checkpoint, progress
