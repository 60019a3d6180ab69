"""`generate`, `eval` and `forecast`."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.cli.output import print_json, print_rows, short_path
from runner.cli.parsing import Parser, number
from runner.console import log, printable
from runner.data.reading import read_prompts, read_tool_file
from runner.data.rows import Prompt
from runner.errors import UserError
from runner.evaluation.inputs import evaluation_case, read_all_series
from runner.runs.folder import open_run

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed")


def _read_generate(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("generate").takes_runs("run")
    parser.add_argument("prompt", nargs="?", help="without one, and without --file, it is a chat")
    parser.add_argument(
        "--file", type=Path, help="a prompt on each line, or rows with prompts or conversations"
    )
    parser.add_argument("--compare", action="store_true", help="show the base model's answer too")
    parser.add_argument("--system", help="a system prompt, in place of the run's own")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of tools to offer")
    parser.add_argument("--max-new-tokens", type=number(int, 1), help="the longest answer (256)")
    parser.add_argument(
        "--temperature", type=number(float, 0), help="0 is greedy (0 for chat, 0.8 for text)"
    )
    parser.add_argument("--top-p", type=number(float, 1e-6, 1), help="nucleus sampling (1)")
    parser.add_argument(
        "--top-k", type=number(int, 0), help="draw among this many tokens; 0 for all (50)"
    )
    parser.add_argument(
        "--repetition-penalty", type=number(float, 0.01), help="above 1 discourages repeats (1)"
    )
    parser.add_argument("--seed", type=number(int, 0, 2**32), help="seeds the sampling (0)")
    options = parser.read(arguments)
    if options.file and options.prompt is not None:
        parser.error("give a prompt or --file, not both")
    return options


def _typed_prompts() -> Iterator[Prompt]:
    log.info("Type a message. /new forgets the conversation, and Ctrl-D ends it.")
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield Prompt.of(line.rstrip("\n"))


def _print_side_by_side(answer: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(expand=True)
    for title in ("trained", "base"):
        table.add_column(title, ratio=1, overflow="fold")
    table.add_row(Text(printable(answer["text"])), Text(printable(answer["base_text"])))
    Console().print(table)


def generate_command(arguments: list[str]) -> None:
    options = _read_generate(arguments)
    run = open_run(options.run, options.output_dir)
    typed = [] if options.prompt is None else [Prompt.of(options.prompt)]
    given = read_prompts(options.file) if options.file else typed
    tools = options.tools and read_tool_file(options.tools)

    import runner.preload  # noqa: F401
    from runner.evaluation.generation import Conversation, Sampling
    from runner.model.loading import load_base, load_trained

    sampling = Sampling(
        **{key: vars(options)[key] for key in _SAMPLING if vars(options)[key] is not None}
    )
    answers: list[dict[str, Any]] = []
    streaming, talks, said_by_base = not (options.json or options.compare), {}, []
    if options.compare:
        talks["base_"] = Conversation(load_base(run), sampling, options.system, tools)
    if options.compare and given:  # The base goes first, as a device may not hold both models.
        said_by_base = [talks["base_"].say(each, remember=False) for each in given]
        talks.clear()
    talks = {
        "": Conversation(loaded := load_trained(run), sampling, options.system, tools),
        **talks,
    }

    def show(text: str) -> None:
        print(printable(text), end="", flush=True)

    for index, prompt in enumerate(given or _typed_prompts()):
        if prompt.text == "/new" and not given:
            for talk in talks.values():
                talk.forget()
            continue
        if options.file and not options.json and (loaded.chat or not streaming):
            show(f"> {prompt.text}\n")
        elif streaming and not loaded.chat:
            show(prompt.text)
        replies = {
            whose: talk.say(prompt, show if streaming else None, remember=not given)
            for whose, talk in talks.items()
        } | ({"base_": said_by_base[index]} if said_by_base else {})
        said = {
            whose + part: value
            for whose, reply in replies.items()
            for part, value in reply.as_json().items()
        }
        answers.append({"prompt": prompt.text, **said})
        if streaming:
            print("\n" * bool(options.file))
        elif not options.json:
            _print_side_by_side(said)
    if options.json:
        print_json(answers[0] if options.prompt is not None else answers)


def eval_command(arguments: list[str]) -> None:
    parser = Parser("eval").takes_runs("runs", "+")
    parser.usage = "%(prog)s RUN... [data.eval=FILE] [data.KEY=VALUE ...] [--exact-match] [--json]"
    parser.add_argument(
        "--exact-match", action="store_true", help="also generate answers and compare them"
    )
    options = parser.read(arguments)
    overrides = [
        each
        for each in options.runs
        if re.match(r"[+~]*[\w.]+=|~", each) and not Path(each).exists()
    ]
    if file := next((each for each in options.runs if Path(each).is_file()), None):
        raise UserError(f"{file} is a file. To score runs on it, type data.eval={file}.")
    runs = [open_run(each, options.output_dir) for each in options.runs if each not in overrides]
    if not runs:
        parser.error("name at least one RUN")
    cases = [evaluation_case(run, overrides) for run in runs]

    from runner.scoring import evaluate

    rows = list(evaluate(cases, options.exact_match))
    if options.json:
        print_json(rows)
        return
    columns = [key for key in rows[0] if key not in ("kind", "id", "name")]
    cells = [
        [row["id"] or "base", short_path(row["name"]), *(row[key] for key in columns)]
        for row in rows
    ]
    print_rows([["run", "name", *columns], *cells])


def _read_forecast(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("forecast").takes_runs("run")
    parser.add_argument("file", metavar="FILE", help="the series, in any form that training takes")
    parser.add_argument("--column", help="the column that holds the values")
    parser.add_argument("--horizon", type=number(int, 1), help="values to forecast (as trained)")
    parser.add_argument(
        "--samples", type=number(int, 1), default=32, help="samples for the median (32)"
    )
    parser.add_argument(
        "--seed", type=number(int, 0, 2**32), default=0, help="seeds the sampling (0)"
    )
    parser.add_argument(
        "--backtest", type=number(int, 1), metavar="N", help="also score the last N horizons"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw it in a .png, .svg or .pdf file"
    )
    options = parser.read(arguments)
    if options.plot and options.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    return options


def forecast_command(arguments: list[str]) -> None:
    options = _read_forecast(arguments)
    run = open_run(options.run, options.output_dir)
    data = run.recipe.data
    if not data.has_series:
        raise UserError(f"{run.path} was not trained on a series.")
    series = read_all_series(options.file, options.column, data)

    import runner.preload  # noqa: F401
    from runner.evaluation import forecasting
    from runner.model.loading import load_trained

    forecaster = forecasting.Forecaster(
        load_trained(run), data.series, options.samples, options.seed
    )
    horizon, results = options.horizon or data.series.horizon, []
    for each in series:
        result: dict[str, Any] = {
            "source": each.source,
            "forecast": forecaster.forecast(each.values, horizon),
        }
        if options.backtest:
            result |= forecaster.backtest(each.values, horizon, options.backtest)
            ours, naive = result["mean_absolute_error"], result["last_value_error"]
            log.info(f"Mean absolute error {ours:.4g}; repeating the last value gives {naive:.4g}.")
        results.append(result)
        if not options.json:
            print(
                *(f"{value:.6g}" for value in result["forecast"]), sep=" " if series[1:] else "\n"
            )
    if options.json:
        print_json(results)
    if options.plot:
        history = [each.values[-data.series.history :] for each in series]
        forecasting.plot(options.plot, history, [result["forecast"] for result in results])
