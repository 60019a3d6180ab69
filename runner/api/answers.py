"""`answer`, `answer_file` and `chat`: the three modes of the `generate` command.

Unlike the `generate` function, they can stream their text, and compare a run with its base model.
Like it, they take any other model in place of a run.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function
from runner.api.generation import prompts_for, warn_if_prompts_were_built
from runner.api.generation_options import GenerationOptions
from runner.api.run_models import models_for
from runner.data.files.image_paths import with_moved_images
from runner.data.files.writer import check_destination, write_rows
from runner.data.rows.prompts import PromptRow
from runner.data.rows.row import images_of
from runner.distributed.resident import Report, Resident
from runner.generation.answer_cache import AnswerCache
from runner.generation.conversation import Conversation
from runner.generation.replies import Reply
from runner.report.terminal_text import short_path
from runner.runs import storage
from runner.runs.destinations import files_read_by
from runner.system.console import count, log


@dataclass(frozen=True)
class Answer:
    """A prompt, with a run's reply to it and optionally the reply of the run's base model."""

    prompt: str
    reply: Reply
    base_reply: Reply | None
    """The base model's reply, or None if no comparison was asked for."""
    is_chat: bool
    """Whether the run is a chat model. If not, a reply continues the prompt's text."""

    def as_json(self) -> dict[str, Any]:
        fields = {"prompt": self.prompt, **self.reply.as_json()}
        if self.base_reply:
            fields |= {f"base_{key}": value for key, value in self.base_reply.as_json().items()}
        return fields


class Chat:
    """A conversation with a run's loaded model, which remembers its turns. `chat` starts one."""

    def __init__(
        self,
        trained: Resident[Conversation],
        base: Resident[Conversation] | None,
        is_chat: bool,
    ) -> None:
        self._trained = trained
        self._base = base
        self._is_chat = is_chat

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Answer:
        """Sends a message to the model and returns its answer.

        If the model's last reply was a tool call, the message is taken as that tool's result.

        `on_text` receives the run's reply piece by piece as it is generated. For a text model, it
        first receives the message that the reply continues.
        """
        if on_text and not self._is_chat:
            on_text(text)
        reply = self._trained.call(partial(_say, text), on_text)
        base_reply = self._base.call(partial(_say, text), None) if self._base else None
        return Answer(text, reply, base_reply, self._is_chat)

    def forget(self) -> None:
        """Drops all turns so far, so that the next message starts a new conversation."""
        self._trained.call(_forget, None)
        if self._base:
            self._base.call(_forget, None)


def _say(text: str, conversation: Conversation, show: Report | None) -> Reply:
    return conversation.say(text, show)


def _forget(conversation: Conversation, report: Report | None) -> None:
    conversation.forget()


@api_function
def chat(
    run: RunReference,
    options: GenerationOptions | None = None,
    *,
    compare: bool = False,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Chat:
    """Loads a run's model and starts a conversation with it.

    With `compare`, the base model answers each message too, so both models stay in memory.
    """
    models = models_for(run, options, output_dir, trust_code, compare)
    warn_if_prompts_were_built(models)
    base = models.conversation(with_base=True) if compare else None
    return Chat(models.conversation(with_base=False), base, models.is_chat)


@api_function
def answer(
    run: RunReference,
    prompt: str,
    options: GenerationOptions | None = None,
    *,
    compare: bool = False,
    on_text: Callable[[str], None] | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> Answer:
    """Returns a run's answer to one prompt, and with `compare` also its base model's.

    `on_text` receives the run's reply piece by piece as it is generated.
    """
    models = models_for(run, options, output_dir, trust_code, compare)
    warn_if_prompts_were_built(models)
    # The base model answers first and is then freed, as a device may not hold both models.
    base_reply = None
    if compare:
        base_reply = models.conversation(with_base=True).call(partial(_say, prompt), None)
    is_chat = models.is_chat
    reply = Chat(models.conversation(with_base=False), None, is_chat).say(prompt, on_text).reply
    return Answer(prompt, reply, base_reply, is_chat)


def _columns_of(rows: list[PromptRow], replies: list[Reply], is_chat: bool) -> dict[str, Any]:
    """Returns one model's columns for a prompt file. They are empty where a row has no prompt."""
    texts = (reply.prediction if is_chat else reply.text for reply in replies)
    columns: dict[str, Any] = {"prediction": [next(texts) if prompt else "" for _, prompt in rows]}
    if any(reply.confidence is not None for reply in replies):
        confidences = (reply.confidence for reply in replies)
        columns["confidence"] = [next(confidences) if prompt else None for _, prompt in rows]
    return columns


def _write_answers(out: Path, file: Path, rows: list[PromptRow], answers: list[Answer]) -> None:
    """Writes the rows of `file` to `out`, with the run's and any base model's predictions."""
    is_chat = answers[0].is_chat
    columns = _columns_of(rows, [answer.reply for answer in answers], is_chat)
    if base_replies := [answer.base_reply for answer in answers if answer.base_reply]:
        of_base = _columns_of(rows, base_replies, is_chat)
        columns |= {f"base_{name}": values for name, values in of_base.items()}
    records = [fields for fields, _ in rows]
    if any(prompt and images_of(prompt.messages) for _, prompt in rows):
        records = with_moved_images(records, [file if file.is_dir() else file.parent], out.parent)
    write_rows(out, records, columns, [file])


@api_function
def answer_file(
    run: RunReference,
    file: str | Path,
    options: GenerationOptions | None = None,
    *,
    column: str | None = None,
    out: str | Path | None = None,
    compare: bool = False,
    on_answer: Callable[[Answer], None] | None = None,
    output_dir: str | Path = "outputs",
    trust_code: bool = False,
) -> list[Answer]:
    """Returns a run's answer to each prompt in a file. Rows with an empty prompt are skipped.

    `out` names a file that gets all rows with a `prediction` and, with choices, a `confidence`.
    With it, repeating an interrupted call reuses the answers so far. `compare` adds the base
    model's replies, and `on_answer` receives each answer as soon as it is ready.
    """
    models = models_for(run, options, output_dir, trust_code, compare)
    rows = prompts_for(models, Path(file), column)
    progress_folder = None
    if out:
        out = Path(out)
        progress_folder = storage.inside(out.absolute().parent, f".{out.name}.partial")
        inputs = [Path(file), models.options.tool_file, *files_read_by(models.recipe)]
        check_destination(out, models.runs, filter(None, inputs))
    rows = models.answerable(rows)
    prompts = models.prompts_in(rows)

    # The base model answers first and is then freed, as a device may not hold both models.
    base_replies = []
    if compare:
        base_cache = AnswerCache("Base", progress_folder)
        base_replies = models.replies(prompts, with_base=True, answer_cache=base_cache)
    answers: list[Answer] = []
    is_chat = models.is_chat

    def add_answer(reply: Reply) -> None:
        index = len(answers)
        base_reply = base_replies[index] if compare else None
        answers.append(Answer(prompts[index].text, reply, base_reply, is_chat))
        if on_answer:
            on_answer(answers[-1])

    cache = AnswerCache(models.name, progress_folder)
    models.replies(prompts, answer_cache=cache, on_reply=add_answer)

    if out and progress_folder:
        _write_answers(Path(out), Path(file), rows, answers)
        shutil.rmtree(progress_folder, ignore_errors=True)
        log.info(f"Wrote {count(len(rows), 'row')} to {short_path(out)}.")
    return answers
