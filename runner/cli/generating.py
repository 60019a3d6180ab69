"""`generate`."""

import argparse
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cli.output import print_json, short_path
from runner.cli.parsing import Parser, number
from runner.data.files.records import RowError
from runner.data.files.writer import check_destination, write_rows
from runner.data.rows.prompts import read_tool_file
from runner.data.rows.row import Prompt
from runner.data.rows.tools import read_tools
from runner.errors import UserError, as_sentence
from runner.export.rebuild import make_loadable
from runner.generation.answer_cache import Journal
from runner.runs import storage
from runner.runs.folder import Run
from runner.runs.trust import open_with_trust
from runner.scoring.eval_request import prompts_for
from runner.scoring.sets import stored_choices
from runner.system.console import count, log, printable

if TYPE_CHECKING:
    from runner.generation.replies import Reply
    from runner.generation.sampling import Sampling

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed")


def _read(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("generate").takes_runs("run").takes_trust()
    add = parser.add_argument
    add("prompt", nargs="?", help="without one, and without --file, it is a chat")
    add("more_words", nargs="*", help=argparse.SUPPRESS)
    add("--file", type=Path, help="a prompt on each line, or rows with prompts or conversations")
    add("--column", help="the field of --file that holds the prompt (as in training)")
    add("--out", type=Path, metavar="FILE", help="write the rows of --file with a `prediction`")
    add("--compare", action="store_true", help="show the base model's answer too")
    add("--any-answer", action="store_true", help="do not keep to the run's data.choices")
    add("--system", help="a system prompt, in place of the run's own")
    add("--tools", type=Path, metavar="FILE", help="a JSON list of tools to offer")
    add("--max-new-tokens", type=number(int, 1), help="the longest answer (256)")
    add("--temperature", type=number(float, 0), help="0 is greedy (0 for chat, 0.8 for text)")
    add("--top-p", type=number(float, 1e-6, 1), help="nucleus sampling (1)")
    add("--top-k", type=number(int, 0), help="draw among this many tokens; 0 for all (50)")
    add("--repetition-penalty", type=number(float, 0.01), help="above 1 discourages repeats (1)")
    add("--seed", type=number(int, 0, 2**32), help="seeds the sampling (0)")
    options = parser.read(arguments)
    if options.more_words:
        parser.error("a prompt of several words needs quotes")
    if options.file and options.prompt is not None:
        parser.error("give a prompt or --file, not both")
    if (options.out or options.column) and not options.file:
        parser.error("--out and --column need --file")
    options.tool_file = options.tools
    options.tools = options.tool_file and read_tool_file(options.tool_file)
    return options


def read_options(given: dict[str, Any]) -> argparse.Namespace:
    """The flags as a Python caller's keywords, checked as those are."""
    known = (*_SAMPLING, "system", "tools", "column", "any_answer")
    if unknown := next((name for name in given if name not in known), None):
        raise UserError(f"generate takes no {unknown}, but {', '.join(known)}.")
    flags = [f"--{key.replace('_', '-')}={given[key]}" for key in _SAMPLING if key in given]
    options = _read(["RUN", *(flag for flag in flags if not flag.endswith("=None"))])
    vars(options).update({key: given[key] for key in given if key not in _SAMPLING})
    with as_sentence("tools", RowError):
        options.tools = read_tools(options.tools, "it", from_arrow=False)
    return options


def replies_to(
    run: Run, prompts: Sequence[Prompt | None], options: argparse.Namespace
) -> list["Reply"]:
    """An empty prompt gets an empty reply, so that the rest stay in their places."""
    make_loadable(run)
    sampling, choices = _sampling(options), [] if options.any_answer else stored_choices(run)

    from runner.generation.generator import Generator
    from runner.generation.replies import Reply
    from runner.model.loader import load_trained

    asked = [prompt.given(options.system, options.tools) for prompt in prompts if prompt]
    replies = iter(list(Generator(load_trained(run), choices).answers(asked, sampling)))
    return [next(replies) if prompt else Reply("", "") for prompt in prompts]


def _sampling(options: argparse.Namespace) -> "Sampling":
    import runner.system.preload  # noqa: F401
    from runner.generation.sampling import Sampling

    return Sampling(**{key: x for key in _SAMPLING if (x := vars(options)[key]) is not None})


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


def _as_json(prompt: str, reply: "Reply", by_base: "Reply | None") -> dict[str, Any]:
    base = by_base.as_json() if by_base else {}
    return {"prompt": prompt, **reply.as_json(), **{f"base_{key}": base[key] for key in base}}


def _print_side_by_side(answer: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(expand=True)
    for title in ("trained", "base"):
        table.add_column(title, ratio=1, overflow="fold")
    table.add_row(Text(printable(answer["text"])), Text(printable(answer["base_text"])))
    Console().print(table)


def _answer_file(run: Run, options: argparse.Namespace, choices: list[str]) -> None:
    out, rows = options.out, prompts_for(run, options.file, options.column)
    prompts = [prompt.given(options.system, options.tools) for _, prompt in rows if prompt]
    kept = out and storage.inside(out.absolute().parent, f".{out.name}.partial")
    if out:
        check_destination(out, [run], filter(None, [options.file, options.tool_file]))
    sampling = _sampling(options)

    from runner.generation.generator import Generator
    from runner.model.loader import load_base, load_trained

    def replies(load: Any, title: str) -> Iterator["Reply"]:
        loaded = load(run)
        journal = Journal(title, kept, loaded.stamp)
        yield from Generator(loaded, choices).answers(prompts, sampling, journal)

    # The base goes first, as a device may not hold both models.
    by_base = list(replies(load_base, "Base")) if options.compare else []
    answers, predictions, is_chat = [], [], run.is_chat
    for index, reply in enumerate(replies(load_trained, run.id)):
        answers.append(_as_json(prompts[index].text, reply, by_base[index] if by_base else None))
        predictions.append(reply)
        if not (out or options.json):
            _show(f"> {prompts[index].text}\n" if is_chat or by_base else prompts[index].text)
            _print_side_by_side(answers[-1]) if by_base else _show(f"{reply.text}\n\n")
    if out:

        def column(said: list["Reply"]) -> list[str]:
            texts = (reply.prediction if is_chat else reply.text for reply in said)
            return [next(texts) if prompt else "" for _, prompt in rows]

        added = {"prediction": column(predictions)} | (
            {"base_prediction": column(by_base)} if by_base else {}
        )
        write_rows(out, [fields for fields, _ in rows], added, [options.file])
        shutil.rmtree(kept, ignore_errors=True)
        log.info(f"Wrote {count(len(rows), 'row')} to {short_path(out)}.")
    if options.json:
        print_json(answers)


def _typed_lines() -> Iterator[str]:
    log.info("Type a message. /new forgets the conversation, and Ctrl-D ends it.")
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\n")


def _talk(run: Run, options: argparse.Namespace, choices: list[str]) -> None:
    """Answers the one prompt, or else each line that is typed."""
    sampling, is_chat = _sampling(options), options.prompt is None

    from runner.generation.generator import Conversation, Generator
    from runner.model.loader import load_base, load_trained

    def talk_with(load: Any) -> Conversation:
        return Conversation(Generator(load(run), choices), sampling, options.system, options.tools)

    # Only a chat needs both models at once.
    by_base = talk_with(load_base).say(options.prompt) if options.compare and not is_chat else None
    base = talk_with(load_base) if options.compare and is_chat else None
    talk, streaming, answers = talk_with(load_trained), not (options.json or options.compare), []
    for text in _typed_lines() if is_chat else [options.prompt]:
        if is_chat and text == "/new":
            for each in filter(None, [talk, base]):
                each.forget()
            continue
        _show(text * (streaming and not run.is_chat))
        reply = talk.say(text, _show if streaming else None)
        answers.append(_as_json(text, reply, base.say(text) if base else by_base))
        if streaming:
            print()
        elif not options.json:
            _print_side_by_side(answers[-1])
    if options.json:
        print_json(answers if is_chat else answers[0])


def generate_command(arguments: list[str]) -> None:
    options = _read(arguments)
    run = open_with_trust(options.run, options.output_dir, options.trust_code)
    make_loadable(run)
    choices = [] if options.any_answer else stored_choices(run)
    (_answer_file if options.file else _talk)(run, options, choices)
