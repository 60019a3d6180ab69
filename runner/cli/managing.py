"""`runs`, `report`, `diff`, `merge` and `export`."""

import shlex
import sys
from pathlib import Path
from typing import Any

from runner.cli.output import print_json, print_prose, print_rows, short_path, size_text
from runner.cli.parsing import Parser
from runner.config.private import hide
from runner.config.scores import name_of
from runner.errors import UserError
from runner.export.rebuild import merge, repair
from runner.runs import storage
from runner.runs.checksums import CHECKSUMS
from runner.runs.cleanup import disk_bytes
from runner.runs.destinations import require_free
from runner.runs.folder import Run, open_run, run_folders
from runner.runs.summary import Summary
from runner.runs.trust import open_with_trust
from runner.scoring.metrics import LOSS, LOSS_METRICS, metric_named
from runner.system.console import log, printable

_COLUMNS = ("id", "name", "status", "steps", *LOSS_METRICS, "elapsed_seconds")
_SORT_KEYS = (
    *_COLUMNS,
    "train_loss",
    "trainable_parameters",
    "tokens_per_second",
    "peak_memory_mb",
    "disk_bytes",
)


def _is_named(summary: Summary, name: str) -> bool:
    return summary.name in (name, hide(Run(Path(str(summary.path))).private, name))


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
    output_dir = Path(options.output_dir).expanduser()
    for run in sorted(run_folders(output_dir), key=lambda run: run.path.stat().st_mtime):
        try:
            summaries.append(open_run(run.path).summary if not run.exists else run.summary)
        except UserError as error:
            log.warning(str(error))
    rows: list[dict[str, Any]] = [
        each.as_json() | {"disk_bytes": disk_bytes(Path(str(each.path)))}
        for each in summaries
        if options.name is None or _is_named(each, options.name)
    ]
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
        for row in rows:
            row["elapsed_seconds"] = round(row["elapsed_seconds"])
            row |= {"disk": size_text(row["disk_bytes"]), "path": short_path(row["path"])}
        columns = [*(each for each in columns if each != "disk_bytes"), "disk", "path"]
        print_rows([columns, *(map(row.get, columns) for row in rows)])
        sys.stdout.flush()
        total = size_text(disk_bytes(output_dir.resolve()))
        log.info(f"{options.output_dir} holds {total} in all; see `clean` and `rm`.")
    else:
        log.info(f"There are no runs in {options.output_dir}.")


def _check_report_destination(path: Path, runs: list[Run]) -> None:
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder; name a file.")
    require_free("--out", path, runs)
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if not file.read(20).lower().startswith(b"<!doctype html"):
                raise UserError(f"--out {path}: that file exists, and is no page. Name another.")


def report_command(arguments: list[str]) -> None:
    from runner.report.page import report_page
    from runner.report.run_page import run_page
    from runner.runs.cache import digest_value
    from runner.sweeps.ranking import rank
    from runner.sweeps.trial_results import trial_of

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
    path = options.out or storage.inside(runs[0].output_dir, "reports") / name
    _check_report_destination(path, runs)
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


def diff_command(arguments: list[str]) -> None:
    from runner.sweeps.difference import difference
    from runner.sweeps.formatting import score_text, value_text

    parser = Parser("diff").takes_runs("run")
    parser.add_argument("other", metavar="OTHER_RUN", help="the run to compare it with")
    options = parser.read(arguments)
    found = difference(*(open_run(x, options.output_dir) for x in (options.run, options.other)))
    if options.json:
        print_json(found)
        return
    for title, same in (("settings", "settings are"), ("data", "data is"), ("other", "")):
        rows = [[key, *map(value_text, pair)] for key, pair in found[title].items()]
        if rows or same:
            print_rows([[title, *found["runs"]], *rows] if rows else [[f"The {same} the same."]])
            print()
    rows = [
        [name, *map(score_text, [*each["values"], each["p_value"]]), each["verdict"]]
        for name, each in found["scores"].items()
    ]
    print_rows([["scores", *found["runs"], "p", "row by row"], *rows] if rows else [["No scores."]])


def merge_command(arguments: list[str]) -> None:
    options = Parser("merge").takes_runs("run").takes_trust().read(arguments)
    run = open_with_trust(options.run, options.output_dir, options.trust_code)
    run.require_finished()
    is_new = run.model_dir in repair(run, reread=True) or merge(run)
    difference, place = run.summary.exports["model"].max_difference, short_path(run.model_dir)
    if options.json:
        print_json(run.summary.as_json())
    elif is_new:
        print(f"{place}: read back, its logits are within {difference:.2g}.")
    elif (run.model_dir / CHECKSUMS).exists():
        print(f"{place} is already there, and its files match their checksums.")
    else:
        print(f"{place} is already there. It has no checksums; none of its files is cut short.")


def export_command(arguments: list[str]) -> None:
    from runner.export import gguf

    parser = Parser("export").takes_runs("run").takes_trust()
    add = parser.add_argument
    add("--to", choices=["gguf"], default="gguf", help="the format (gguf)")
    add("--quantize", type=str.lower, choices=gguf.TYPES, metavar="TYPE", help="%(choices)s")
    add("--llama-cpp", metavar="DIR", help="llama.cpp's folder ($LLAMA_CPP, or else on the PATH)")
    options = parser.read(arguments)
    run = open_with_trust(options.run, options.output_dir, options.trust_code)
    folder = gguf.export_gguf(run, options.quantize, options.llama_cpp)
    weights, modelfile = folder / gguf.WEIGHTS, folder / gguf.MODELFILE
    size, grammar = weights.stat().st_size, next(folder.glob(gguf.GRAMMAR), None)
    if options.json:
        found = {"id": run.id, "path": str(weights), "modelfile": str(modelfile), "bytes": size}
        print_json(found | {"quantize": options.quantize, "grammar": grammar and str(grammar)})
        return
    print_rows([(short_path(weights), size_text(size)), (short_path(modelfile), "")])
    sys.stdout.flush()
    command = ["llama-cli" if run.is_chat else "llama-completion", "-m", short_path(weights)]
    if grammar:
        log.info("The grammar keeps llama.cpp to data.choices. Ollama may give other answers.")
        command += ["--grammar-file", short_path(grammar)]
    log.info(
        f"Next: {shlex.join([*command, '--temp', '0'])}\n"
        f"      {shlex.join(['ollama', 'create', run.id, '-f', short_path(modelfile)])}"
    )
