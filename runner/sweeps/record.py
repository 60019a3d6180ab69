"""Stores a sweep's axes and trials in its folder, and finds and ranks a stored sweep again."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from runner.config.private import hide
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import ID_LENGTH, Run, open_run, read_json, run_folders
from runner.runs.summary import Summary
from runner.sweeps.data_caveats import trial_with_overlap
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.trial_results import Trial
from runner.system.console import count, log

RECORD = "sweep.json"
LEADERBOARD = "leaderboard.csv"
_SWEEP_FOLDER = re.compile(r".*-s[0-9a-f]{12}")


class _StoredTrial(BaseModel):
    id: str | None
    """The id of the trial's run, or None if it failed before it had a folder."""
    point: dict[str, Any] = {}
    confirms: bool = False
    error: str | None = None


class _Record(BaseModel):
    """The content of `sweep.json`: what a report needs, and the runs' own folders lack."""

    title: str
    metric: str = "auto"
    axes: list[str] = []
    notes: list[str] = []
    """The search's own remarks, such as that its budget ran out."""
    trials: list[_StoredTrial]


@dataclass(frozen=True)
class StoredSweep:
    """A sweep that was read from its folder, with those of its runs that still exist."""

    title: str
    ranking: Ranking
    runs: list[Run]


def save_sweep(folder: Path, title: str, ranking: Ranking, notes: list[str]) -> None:
    """Writes `sweep.json`, with the secrets of all trials' recipes masked."""
    private = {text for trial in ranking.given for text in trial.private}
    trials = [
        _StoredTrial(
            id=trial.summary.id,
            point=trial.point,
            confirms=trial.confirms,
            error=hide(private, trial.summary.error),
        )
        for trial in ranking.given
    ]
    record = _Record(
        title=hide(private, title),
        metric=ranking.metric.name,
        axes=list(ranking.swept),
        notes=hide(private, notes),
        trials=trials,
    )
    storage.write_text(folder / RECORD, json.dumps(record.model_dump(), indent=2) + "\n")


def find_sweep(reference: str | Path, output_dir: str | Path) -> Path | None:
    """Returns the sweep's folder that a path, a folder's name or an id prefix names, or None."""
    path = Path(reference).expanduser()
    if path.is_dir():
        has_results = any((path / name).is_file() for name in (RECORD, LEADERBOARD))
        return path.resolve() if has_results or _SWEEP_FOLDER.fullmatch(path.name) else None
    text = str(reference)
    matches = [
        folder
        for folder in sorted(Path(output_dir).expanduser().absolute().glob("sweeps/*"))
        if _SWEEP_FOLDER.fullmatch(folder.name)
        and (text == folder.name or folder.name[-ID_LENGTH:].startswith(text))
    ]
    if len(matches) > 1:
        ids = ", ".join(folder.name[-ID_LENGTH:] for folder in matches[:5])
        raise UserError(f"{text} matches {len(matches)} sweeps ({ids}); type more of the id.")
    return matches[0] if matches else None


def _record_from_leaderboard(folder: Path) -> _Record:
    """Returns what the leaderboard tells of a sweep that an earlier release stored."""
    with (folder / LEADERBOARD).open(encoding="utf-8-sig", errors="replace", newline="") as stream:
        table = csv.DictReader(stream)
        rows = list(table)
        header = table.fieldnames or []
    # The last such column has the upper end of the interval of the score that ranked the trials.
    ranked_by = [name.removesuffix("_high") for name in header if name.endswith("_high")]
    return _Record(
        title=folder.name,
        metric=ranked_by[-1] if ranked_by else "auto",
        trials=[_StoredTrial(id=row["id"] or None, error=row["error"] or None) for row in rows],
    )


def _read_record(folder: Path) -> _Record:
    file = folder / RECORD if (folder / RECORD).exists() else folder / LEADERBOARD
    if not file.exists():
        raise UserError(f"The sweep in {folder} has not ended. Repeat its command to finish it.")
    try:
        if file.name == RECORD:
            return _Record.model_validate(read_json(file))
        return _record_from_leaderboard(folder)
    except (OSError, ValueError, KeyError, csv.Error):
        raise UserError(f"{file} is damaged. The sweep's command writes it again.") from None


def open_sweep(folder: Path, output_dir: str | Path, metric: str = "auto") -> StoredSweep:
    """Ranks a stored sweep's trials by `metric`, or for `auto` by the sweep's own metric.

    The runs are looked for in the output folder around the sweep, and then in `output_dir`.
    """
    record = _read_record(folder)
    around = [folder.parent.parent] if folder.parent.name == "sweeps" else []
    folders = {
        run.path.name[-ID_LENGTH:]: run.path
        for place in [Path(output_dir).expanduser(), *around]
        for run in run_folders(place)
    }
    runs = []
    trials = []
    for stored in record.trials:
        if stored.id in folders:
            runs.append(open_run(folders[stored.id]))
            trial = trial_with_overlap(runs[-1])
        elif stored.id is None:
            trial = Trial(Summary(name=record.title, status="failed", error=stored.error), {}, [])
        else:
            continue
        trial.point = stored.point
        trial.confirms = stored.confirms
        trials.append(trial)
    if not runs:
        raise UserError(f"None of the runs of the sweep in {folder} is stored.")
    if missing := len(record.trials) - len(trials):
        log.warning(f"The report leaves out {count(missing, 'deleted run')} of the sweep.")
    ranking = rank(trials, record.metric if metric == "auto" else metric, record.axes)
    ranking.notes[:0] = record.notes
    return StoredSweep(record.title, ranking, runs)
