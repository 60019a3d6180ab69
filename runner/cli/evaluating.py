"""`eval`."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cli.output import print_json, print_prose, print_rows, short_path
from runner.cli.parsing import Parser
from runner.data.files.writer import check_destination, write_rows
from runner.errors import UserError
from runner.runs.destinations import files_read_by
from runner.runs.trust import open_with_trust
from runner.scoring.eval_request import EvalRequest, eval_request_for
from runner.scoring.metrics import interval_text
from runner.system.console import count, log

if TYPE_CHECKING:
    from runner.evaluation import Result

_NO_COLUMNS = ("kind", "id", "name", "intervals", "p_values")


def _input_files(case: EvalRequest) -> list[Path]:
    data = case.recipe.data
    return [file for each in data.eval or data.train if not each.on_hub for file in each.files()]


def _print_scores(rows: list[dict[str, Any]]) -> None:
    labels = [row["id"] or "base" for row in rows]
    if labels.count("base") > 1:  # Each stands before the first run that is built on it.
        labels = [
            own if own != "base" else f"base of {run}" for own, run in pairwise([*labels, ""])
        ]
    columns = list(dict.fromkeys(key for row in rows for key in row if key not in _NO_COLUMNS))
    cells = [
        [label, short_path(row["name"]), *map(row.get, columns)]
        for label, row in zip(labels, rows, strict=True)
    ]
    print_rows([["run", "name", *columns], *cells])
    if names := dict.fromkeys(name for row in rows for name in row["intervals"]):
        cells = [
            [n, *(interval_text(row["intervals"].get(n)) or None for row in rows)] for n in names
        ]
        print()
        print_rows([["95% intervals", *labels], *cells])


def _write_predictions(path: Path, results: list["Result"]) -> None:
    said = {
        f"prediction_{each.label}" if results[1:] else "prediction": each.scored.predictions
        for each in results
    }
    own = [each.fields for each in results[0].scored.predictions]
    added = {name: [each.answer for each in predictions] for name, predictions in said.items()}
    write_rows(path, own, added, _input_files(results[0].case))
    log.info(f"Wrote {count(len(own), 'row')} to {short_path(path)}.")


def eval_command(arguments: list[str]) -> None:
    parser = Parser("eval").takes_runs("runs", "+").takes_trust()
    parser.usage = (
        "%(prog)s RUN... [data.eval=FILE] [metrics=[NAME,...]] [data.KEY=VALUE ...] "
        "[hardware.KEY=VALUE ...] [options]"
    )
    add = parser.add_argument
    add("--exact-match", action="store_true", help="add exact_match to the metrics")
    add("--out", type=Path, metavar="FILE", help="write each row with the run's `prediction`")
    options = parser.read(arguments)
    overrides = [
        each
        for each in options.runs
        if re.match(r"[+~]*[\w.-]+=|~", each) and not os.path.exists(each)
    ]
    if file := next(filter(os.path.isfile, options.runs), None):
        raise UserError(f"{file} is a file. To score runs on it, type data.eval={file}.")
    named = (each for each in options.runs if each not in overrides)
    runs = [open_with_trust(each, options.output_dir, options.trust_code) for each in named]
    if not runs:
        parser.error("name at least one RUN")
    flags = options.exact_match, bool(options.out)
    cases = [eval_request_for(run, overrides, *flags) for run in dict.fromkeys(runs)]
    if options.out:
        check_destination(
            options.out, runs, (x for case in cases for x in files_read_by(case.recipe))
        )
        if (
            len({tuple(each.prompt.source for each in case.sets[0].questions) for case in cases})
            > 1
        ):
            raise UserError("--out: these runs held out different rows. Type data.eval=FILE.")

    from runner.evaluation import evaluate

    results = list(evaluate(cases, bool(options.out)))
    if options.out:
        _write_predictions(options.out, [each for each, _ in results if not each.is_base])
    print_json([each.as_json() for each, _ in results]) if options.json else print_results(results)


def print_results(results: list[tuple["Result", list["Result"]]]) -> None:
    _print_scores([result.as_json() for result, _ in results])
    if lines := [
        f"{result.label} against {other.label}: {'; '.join(result.verdicts_against(other))}."
        for result, others in results
        for other in others
    ]:
        print_prose("", *lines)
