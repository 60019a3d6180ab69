"""The `eval` command, which scores runs and their base models on any data."""

import os
import re
from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_prose
from runner.cli.parsing import Parser
from runner.errors import UserError
from runner.report.result_text import evaluation_text


def _is_override(word: str) -> bool:
    """Returns whether a positional argument is an override. An existing path never is one."""
    return bool(re.match(r"[+~]*[\w.-]+=|~", word)) and not os.path.exists(word)


def command(arguments: list[str]) -> None:
    parser = Parser("eval").takes_runs("runs", "+").takes_trust()
    parser.usage = (
        "%(prog)s RUN... [data.eval=FILE] [metrics=[NAME,...]] [data.KEY=VALUE ...] "
        "[hardware.KEY=VALUE ...] [options]"
    )
    add = parser.add_argument
    add("--exact-match", action="store_true", help="add exact_match to the metrics")
    add("--out", type=Path, metavar="FILE", help="write each row with the run's `prediction`")
    options = parser.read(arguments)
    overrides = [word for word in options.runs if _is_override(word)]
    runs = [word for word in options.runs if word not in overrides]
    if file := next(filter(os.path.isfile, runs), None):
        raise UserError(f"{file} is a file. To score runs on it, type data.eval={file}.")
    if not runs:
        parser.error("name at least one RUN")

    evaluation = api.evaluate(
        runs,
        overrides,
        exact_match=options.exact_match,
        out=options.out,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json(evaluation.as_json())
        return
    print(evaluation_text(evaluation.rows))
    if evaluation.verdicts:
        print_prose("", *evaluation.verdicts)
