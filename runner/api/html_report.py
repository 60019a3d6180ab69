"""`report`: one run, several runs or a sweep, as an HTML page and as a table for a paper."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.api.calls import (
    Overrides,
    Rows,
    RunReference,
    api_function,
    as_run_list,
    folder_or_id,
    open_for_loading,
)
from runner.api.eval import scoring_overrides
from runner.api.sweep_result import Sweep
from runner.config.schema import Recipe
from runner.config.scores import name_of
from runner.errors import UserError
from runner.evaluation import score_for_report
from runner.report.mistakes import ScoredRows
from runner.report.page import report_page
from runner.report.paper_table import TABLE_FORMATS, paper_table
from runner.report.run_page import page_on_other_rows, run_page
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.runs.destinations import files_read_by, require_safe_destination
from runner.runs.folder import Run, open_run
from runner.scoring.eval_request import eval_request_for
from runner.scoring.metrics import LOSS_METRICS, interval_cell, metric_named
from runner.sweeps.data_caveats import trial_with_overlap
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.record import find_sweep, open_sweep
from runner.sweeps.trial_results import trial_of
from runner.system.console import count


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
    confirmed: bool
    """Whether the best run's settings are shown to be better, which takes several seeds."""
    table: str | None
    """Every metric as mean ± standard deviation over seeds, if a table was asked for."""

    def as_json(self) -> dict[str, Any]:
        fields = {"runs": self.runs, "verdict": self.verdict, "confirmed": self.confirmed}
        return {"path": str(self.path), **fields, "table": self.table}


def _task_metric(recipe: Recipe, scores: dict[str, float]) -> str:
    """Returns the name of the run's first score that is not a loss, or `auto` if it has none."""
    names = [*recipe.objective.scores, *map(name_of, recipe.scorers)]
    return next((name for name in names if name in scores and name not in LOSS_METRICS), "auto")


def _default_path(runs: list[Run], *scored_with: str) -> Path:
    """Returns a path under `reports/` beside the runs, which is the same for the same runs.

    `scored_with` tells apart the pages of one run on different rows or metrics.
    """
    digest = digest_value([*sorted(run.id for run in runs), *scored_with])
    return storage.inside(runs[0].output_dir, "reports") / f"report-{digest[:12]}.html"


def _check_destination(path: Path, runs: list[Run], inputs: Iterable[Path] = ()) -> None:
    """Refuses a report path that is a folder, a run's file or input, or another non-HTML file."""
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder; name a file.")
    require_safe_destination("--out", path, runs, inputs)
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if not file.read(20).lower().startswith(b"<!doctype html"):
                raise UserError(f"--out {path}: that file exists, and is no page. Name another.")
    if path.suffix.lower().removeprefix(".") in TABLE_FORMATS:
        raise UserError(
            f"--out names the HTML page. To save a table, type --table FORMAT > {path}."
        )


def _ranked(
    references: list[RunReference], metric: str, output_dir: str | Path
) -> tuple[list[Run], Ranking, str]:
    """Returns the named runs, or those of the named sweep, with their ranking and a title."""
    names = [folder_or_id(reference) for reference in references]
    if folder := next(filter(None, (find_sweep(name, output_dir) for name in names)), None):
        if len(names) > 1:
            raise UserError(f"{folder.name} is a sweep. report takes one sweep, or else runs.")
        sweep = open_sweep(folder, output_dir, metric)
        return sweep.runs, sweep.ranking, sweep.title
    runs = list(dict.fromkeys(open_run(name, output_dir) for name in names))
    if not runs:
        raise UserError("report needs a sweep, or at least one run.")
    if len(runs) == 1 and metric == "auto":
        # A single run is not ranked, so its verdict gives the score of its task.
        metric = _task_metric(runs[0].recipe, runs[0].summary.scores)
    ranking = rank(list(map(trial_with_overlap, runs)), metric)
    return runs, ranking, ", ".join(dict.fromkeys(trial.summary.name for trial in ranking.trials))


def _report_on_other_rows(run: Run, lines: list[str], out: Path | None, metric: str) -> Report:
    """Scores the run as `eval` does with these overrides, and writes its page from the results."""
    request = eval_request_for(run, lines, exact_match=False, wants_answers=False)
    recipe = request.recipe
    names = [name for each in request.sets for name in (*each.loss_names, *each.score_names)]
    if metric not in ("auto", *names):
        raise UserError(f"--metric: {metric} is not scored here; choose {' or '.join(names)}.")
    digests = [held_out.digest for held_out in request.sets]
    settings = recipe.model_dump_json(include={"data", "metrics"}, exclude={"data": {"eval"}})
    path = out or _default_path([run], *digests, settings)
    _check_destination(path, [run], files_read_by(recipe))

    summary, row_scores, answers = score_for_report(request)
    trial = replace(trial_of(run), summary=summary)
    storage.write_text(path, page_on_other_rows(trial, ScoredRows(recipe, row_scores, answers)))
    if metric == "auto":
        metric = _task_metric(recipe, summary.scores)
    if metric not in summary.scores:
        metric = next(iter(summary.scores), "")
    verdict = f"Run {run.id} has no score on these rows."
    if metric:
        interval = interval_cell(summary, metric)
        score = f"{metric_named(metric).title} {summary.scores[metric]:.4f}"
        verdict = f"Run {run.id} scores {score} on these rows (95% interval: {interval})."
    return Report(path.absolute(), [run.id], verdict, notes=[], confirmed=False, table=None)


@api_function
def report(
    run: RunReference | Sequence[RunReference] | Sweep,
    overrides: Overrides = (),
    *,
    data: Rows | None = None,
    out: str | Path | None = None,
    metric: str = "auto",
    table: str | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Report:
    """Writes an HTML page that shows one run, or that ranks several runs or a sweep by `metric`.

    A sweep is named by its id or its folder, or given as a `Sweep`. The page goes to `out`, or else
    into `reports/` beside the runs. `table` is `md`, `tex` or `csv`, for the result's `table`.

    With `data`, or with `overrides` as `evaluate` takes them, one run is scored anew for the page.
    Its stored scores do not change.
    """
    if table is not None and table not in TABLE_FORMATS:
        raise UserError(f"table is one of {', '.join(TABLE_FORMATS)}, and not {table!r:.60}.")
    references = as_run_list(run.folder if isinstance(run, Sweep) else run)
    if overrides or data is not None:
        if table or len(references) != 1 or find_sweep(folder_or_id(references[0]), output_dir):
            raise UserError(
                "With data.eval or another override, report takes one run and no --table. "
                "To compare several runs on a file, use eval."
            )
        opened = open_for_loading(references[0], output_dir, trust_code)
        with scoring_overrides(overrides, data) as lines:
            return _report_on_other_rows(opened, lines, Path(out) if out else None, metric)
    runs, ranking, title = _ranked(references, metric, output_dir)
    path = Path(out) if out else _default_path(runs)
    _check_destination(path, runs)
    is_one_run = len(ranking.trials) == 1
    page = run_page(runs[0], ranking) if is_one_run else report_page(ranking, title)
    storage.write_text(path, page)

    notes = list(ranking.notes)
    unfinished = sum(trial.summary.status != "finished" for trial in ranking.trials)
    if table and unfinished:
        notes.append(f"The table leaves out {count(unfinished, 'run')} that did not finish.")
    return Report(
        path=path.absolute(),
        runs=[trial.summary.id for trial in ranking.trials if trial.summary.id],
        verdict=ranking.verdict,
        notes=notes,
        confirmed=ranking.confirmed,
        table=paper_table(ranking, table) if table else None,
    )
