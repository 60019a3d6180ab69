"""The `generate` command, which answers one prompt or a file of prompts, or chats."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse
from pathlib import Path

from runner import api
from runner.api.named_models import is_about_prompting
from runner.cli.output import print_json
from runner.cli.parsing import Parser, number_for
from runner.config.chosen_hardware import is_hardware_override
from runner.distributed.ranks import once_if_sharded
from runner.system.console import log, printable

_OVERRIDES_HELP = "such as hardware=fsdp, or for a MODEL data.choices=[yes,no] and data.shots=5"


def _is_override(word: str) -> bool:
    return is_hardware_override(word) or is_about_prompting(word)


def _read(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("generate").takes_models("run").takes_endpoint()
    add = parser.add_argument
    add("prompt", nargs="?", help="without one, and without --file, it is a chat")
    add("more_words", nargs="*", metavar="KEY=VALUE", help=_OVERRIDES_HELP)
    add("--file", type=Path, help="a prompt on each line, rows with prompts, or a folder of images")
    add("--column", help="the field of --file that holds the prompt (as in training)")
    add("--out", type=Path, metavar="FILE", help="write the rows of --file with a `prediction`")
    add("--compare", action="store_true", help="show the base model's answer too")
    add("--any-answer", action="store_true", help="do not keep to the run's choices or schema")
    add("--image", action="append", metavar="FILE", help="an image before the prompt; repeatable")
    add("--system", help="a system prompt, in place of the run's own")
    add("--tools", type=Path, metavar="FILE", help="a JSON list of tools to offer")
    for option, text in {
        "max_new_tokens": "the longest answer (256)",
        "temperature": "0 is greedy (0 for chat, 0.8 for text)",
        "top_p": "nucleus sampling (1)",
        "top_k": "sample from this many tokens; 0 for all (50)",
        "repetition_penalty": "above 1 discourages repeats (1)",
        "seed": "seeds the sampling (0)",
    }.items():
        add("--" + option.replace("_", "-"), type=number_for(option), help=text)
    options = parser.read(arguments)
    words = [word for word in [options.prompt, *options.more_words] if word is not None]
    options.overrides = list(filter(_is_override, words))
    options.prompt, *more_words = list(filterfalse(_is_override, words)) or [None]
    if more_words:
        parser.error("a prompt of several words needs quotes")
    if options.file and options.prompt is not None:
        parser.error("give a prompt or --file, not both")
    if (options.out or options.column) and not options.file:
        parser.error("--out and --column need --file")
    return options


def _print_piece(text: str) -> None:
    print(printable(text), end="", flush=True)


def _print_comparison(answer: api.Answer) -> None:
    """Prints the replies of the trained model and of its base model in two columns."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(expand=True)
    for title in ("trained", "base"):
        table.add_column(title, ratio=1, overflow="fold")
    table.add_row(Text(printable(str(answer.reply))), Text(printable(str(answer.base_reply))))
    Console().print(table)


def _print_with_prompt(answer: api.Answer) -> None:
    """Prints a prompt from a file, followed by the run's reply and any reply of its base model."""
    if answer.base_reply:
        _print_piece(f"> {answer.prompt}\n")
        _print_comparison(answer)
    elif answer.is_chat:
        _print_piece(f"> {answer.prompt}\n{answer.reply.text}\n\n")
    else:
        _print_piece(f"{answer.prompt}{answer.reply.text}\n\n")


def _end_turn(answer: api.Answer) -> None:
    """Prints the trained and the base model's replies side by side, or ends a streamed line."""
    if answer.base_reply:
        _print_comparison(answer)
    else:
        print()


def _messages_from_stdin() -> Iterator[str]:
    """Yields each line that the user enters, apart from blank ones, until the input ends."""
    log.info("Type a message. /new forgets the conversation, and Ctrl-D ends it.")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\n")


def _answer_file(options: argparse.Namespace, generation: api.GenerationOptions) -> None:
    answers = api.answer_file(
        options.run,
        options.file,
        generation,
        column=options.column,
        out=options.out,
        compare=options.compare,
        on_answer=None if options.out or options.json else _print_with_prompt,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json([answer.as_json() for answer in answers])


def _answer_prompt(options: argparse.Namespace, generation: api.GenerationOptions) -> None:
    answer = api.answer(
        options.run,
        options.prompt,
        generation,
        compare=options.compare,
        on_text=None if options.json or options.compare else _print_piece,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    if options.json:
        print_json(answer.as_json())
    else:
        _end_turn(answer)


def _chat(options: argparse.Namespace, generation: api.GenerationOptions) -> None:
    chat = api.chat(
        options.run,
        generation,
        compare=options.compare,
        output_dir=options.output_dir,
        trust_code=options.trust_code,
    )
    on_text = None if options.json or options.compare else _print_piece
    answers = []
    for message in _messages_from_stdin():
        if message == "/new":
            chat.forget()
            continue
        answers.append(chat.say(message, on_text))
        if not options.json:
            _end_turn(answers[-1])
    if options.json:
        print_json([answer.as_json() for answer in answers])


def command(arguments: list[str]) -> None:
    options = _read(arguments)
    generation = api.GenerationOptions(
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        repetition_penalty=options.repetition_penalty,
        seed=options.seed,
        system=options.system,
        tools=options.tools,
        images=options.image,
        any_answer=options.any_answer,
        overrides=options.overrides,
        endpoint=options.endpoint,
    )
    once_if_sharded(generation.hardware, partial(_generate, options, generation))


def _generate(options: argparse.Namespace, generation: api.GenerationOptions) -> None:
    if options.file:
        _answer_file(options, generation)
    elif options.prompt is not None:
        _answer_prompt(options, generation)
    else:
        _chat(options, generation)
