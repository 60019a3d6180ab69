"""`runs`, `report` and `merge`."""

from pathlib import Path

from runner.cli.output import print_json, print_prose, print_rows, short_path
from runner.cli.parsing import Parser
from runner.config.scores import name_of
from runner.console import log, printable
from runner.errors import UserError
from runner.evaluation.metrics import LOSS, LOSS_METRICS, metric_named
from runner.export.merging import merge
from runner.runs import storage
from runner.runs.folder import Run, list_runs, open_run
from runner.runs.summary import Summary

_COLUMNS = ("id", "name", "status", "steps", *LOSS_METRICS, "elapsed_seconds")
_SORT_KEYS = (
    *_COLUMNS,
    "train_loss",
    "trainable_parameters",
    "tokens_per_second",
    "peak_memory_mb",
)


def runs_command(arguments: list[str]) -> None:
    parser = Parser("runs").takes_output_dir()
    parser.add_argument("name", nargs="?", metavar="NAME", help="only the runs with this name")
    parser.add_argument(
        "--sort",
        metavar="FIELD",
        help=f"any score, best first; or lowest first: {', '.join(_SORT_KEYS)}",
    )
    options = parser.read(arguments)
    summaries: list[Summary] = []
    by_age = sorted(list_runs(Path(options.output_dir)), key=lambda run: run.path.stat().st_mtime)
    for run in by_age:
        try:
            summaries.append(run.summary)
        except UserError as error:
            log.warning(str(error))
    rows = [each.as_json() for each in summaries if options.name in (None, each.name)]
    scores = {name: row["path"] for row in rows for name in row["scores"]}
    if (key := options.sort) and key not in (known := dict.fromkeys([*_SORT_KEYS, *scores])):
        parser.error(f"--sort takes one of {', '.join(known)}")
    if key:
        metric = metric_named(key, Run(Path(scores[key])).recipe.scorers) if key in scores else LOSS
        rows.sort(
            key=lambda row: (
                row.get(key) is None,
                row.get(key) is not None and metric.cost(row[key]),
            )
        )
    if options.json:
        print_json(rows)
    elif rows:
        columns = list(
            dict.fromkeys(
                [*_COLUMNS, *(name for name in scores if "/" not in name), *filter(None, [key])]
            )
        )
        rows = [row | {"elapsed_seconds": round(row["elapsed_seconds"])} for row in rows]
        cells = [
            [*(row.get(column) for column in columns), short_path(row["path"])] for row in rows
        ]
        print_rows([[*columns, "path"], *cells])
    else:
        log.info(f"There are no runs in {options.output_dir}.")


def report_command(arguments: list[str]) -> None:
    from runner.report.page import report_page
    from runner.report.run_page import run_page
    from runner.runs.cache import digest_value
    from runner.sweeps.comparison import trial_of
    from runner.sweeps.ranking import rank

    parser = Parser("report").takes_runs("runs", "+")
    parser.add_argument(
        "--out", type=Path, help="the file to write (one in reports/ beside the runs)"
    )
    parser.add_argument(
        "--metric", default="auto", help="the score that ranks several runs (the loss)"
    )
    options = parser.read(arguments)
    runs = list(dict.fromkeys(open_run(each, options.output_dir) for each in options.runs))
    # One run is not ranked, so its line gives the score of its task.
    names = [*runs[0].recipe.objective.scores, *map(name_of, runs[0].recipe.scorers)]
    own = [name for name in names if name in runs[0].summary.scores and name not in LOSS_METRICS]
    metric = own[0] if own and options.metric == "auto" and not runs[1:] else options.metric
    ranking = rank([trial_of(run) for run in runs], metric)
    name = f"report-{digest_value(sorted(run.id for run in runs))[:12]}.html"
    path = options.out or runs[0].output_dir / "reports" / name
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder; name a file.")
    title = ", ".join(dict.fromkeys(trial.summary.name for trial in ranking.trials))
    storage.write_text(
        path, report_page(ranking, title) if runs[1:] else run_page(runs[0], ranking)
    )
    if options.json:
        ids = [trial.summary.id for trial in ranking.trials]
        print_json({"path": str(path.absolute()), "runs": ids, "verdict": ranking.verdict})
    else:
        print_prose(ranking.verdict, *ranking.notes)
        print(printable(short_path(path.absolute())))


def merge_command(arguments: list[str]) -> None:
    options = Parser("merge").takes_runs("run").read(arguments)
    run = open_run(options.run, options.output_dir)
    merge(run)
    if options.json:
        print_json(run.summary.as_json())
    else:
        difference = run.summary.exports["model"].max_difference
        print(f"{short_path(run.model_dir)}: read back, its logits are within {difference:.2g}.")
