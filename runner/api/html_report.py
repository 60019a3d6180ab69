"""`report`: one run, or a comparison of several, as an HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function, as_run_list, folder_or_id
from runner.config.scores import name_of
from runner.errors import UserError
from runner.report.page import report_page
from runner.report.run_page import run_page
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.runs.destinations import require_safe_destination
from runner.runs.folder import Run, open_run
from runner.scoring.metrics import LOSS_METRICS
from runner.sweeps.ranking import rank
from runner.sweeps.trial_results import trial_of


@dataclass(frozen=True)
class Report:
    """An HTML page that `report` has written, and what it concludes about its runs."""

    path: Path
    runs: list[str]
    """The ids of the runs on the page, best first."""
    verdict: str
    """The text that names the best run, or says why the runs cannot be ranked."""
    notes: list[str]
    """Caveats on the ranking of the runs, such as that it rests on few held-out examples."""

    def as_json(self) -> dict[str, Any]:
        return {"path": str(self.path), "runs": self.runs, "verdict": self.verdict}


def _task_metric(run: Run) -> str:
    """Returns the name of the run's first score that is not a loss, or `auto` if it has none."""
    recipe = run.recipe
    scores = run.summary.scores
    names = [*recipe.objective.scores, *map(name_of, recipe.scorers)]
    return next((name for name in names if name in scores and name not in LOSS_METRICS), "auto")


def _default_path(runs: list[Run]) -> Path:
    """Returns a path under `reports/` beside the runs, which is the same for the same runs."""
    digest = digest_value(sorted(run.id for run in runs))
    return storage.inside(runs[0].output_dir, "reports") / f"report-{digest[:12]}.html"


def _check_destination(path: Path, runs: list[Run]) -> None:
    """Refuses a report path that is a folder, a run's file or input, or another non-HTML file."""
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder; name a file.")
    require_safe_destination("--out", path, runs)
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if not file.read(20).lower().startswith(b"<!doctype html"):
                raise UserError(f"--out {path}: that file exists, and is no page. Name another.")


@api_function
def report(
    run: RunReference | Sequence[RunReference],
    *,
    out: str | Path | None = None,
    metric: str = "auto",
    output_dir: str | Path = "outputs",
) -> Report:
    """Writes an HTML page that shows one run, or that ranks several by `metric`.

    The page goes to `out`, or else into `reports/` beside the runs.
    """
    opened = [open_run(folder_or_id(reference), output_dir) for reference in as_run_list(run)]
    runs = list(dict.fromkeys(opened))
    if not runs:
        raise UserError("report needs at least one run.")
    if len(runs) == 1 and metric == "auto":
        # A single run is not ranked, so its verdict gives the score of its task.
        metric = _task_metric(runs[0])
    ranking = rank(list(map(trial_of, runs)), metric)
    path = Path(out) if out else _default_path(runs)
    _check_destination(path, runs)
    if len(runs) == 1:
        page = run_page(runs[0], ranking)
    else:
        names = dict.fromkeys(trial.summary.name for trial in ranking.trials)
        page = report_page(ranking, ", ".join(names))
    storage.write_text(path, page)
    ids = [str(trial.summary.id) for trial in ranking.trials]
    return Report(path.absolute(), ids, ranking.verdict, list(ranking.notes))
