"""The `eval` command, which scores runs, their base models and other models on any data."""

import argparse
from functools import partial
from pathlib import Path

from runner import api
from runner.cli.output import print_json, print_prose
from runner.cli.parsing import Parser
from runner.config.chosen_hardware import chosen_hardware, is_hardware_override
from runner.distributed.ranks import once_if_sharded
from runner.report.result_text import evaluation_text


def command(arguments: list[str]) -> None:
    parser = Parser("eval").takes_models("runs", "+").takes_endpoint()
    parser.usage = (
        "%(prog)s RUN|MODEL... [data.eval=FILE] [metrics=[NAME,...]] [data.KEY=VALUE ...] "
        "[hardware.KEY=VALUE ...] [options]"
    )
    add = parser.add_argument
    add("--exact-match", action="store_true", help="add exact_match to the metrics")
    add("--no-base", action="store_true", help="leave out the base models of the runs")
    add("--out", type=Path, metavar="FILE", help="write each row with its `prediction` and scores")
    options = parser.read(arguments)
    runs, overrides = parser.runs_and_overrides(options.runs)
    hardware = chosen_hardware(list(filter(is_hardware_override, overrides)), "eval")
    once_if_sharded(hardware, partial(_evaluate, runs, overrides, options))


def _evaluate(runs: list[str], overrides: list[str], options: argparse.Namespace) -> None:
    evaluation = api.evaluate(
        runs,
        overrides,
        exact_match=options.exact_match,
        base=not options.no_base,
        endpoint=options.endpoint,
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
