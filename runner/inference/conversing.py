"""Prompts from a file, and answers as they are written."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TextStreamer

from runner.config.text import read_text
from runner.data.rows import Message
from runner.errors import UserError
from runner.model.generation import Sampling, Writer


def read_prompts(path: Path) -> list[str]:
    """One on each line. In a `.jsonl` file, each line is a string or has a `prompt`."""
    prompts = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        prompt: Any = line
        if line.strip() and path.suffix.lower() == ".jsonl":
            try:
                prompt = json.loads(line)
            except ValueError:
                raise UserError(f"{path}:{number}: not valid JSON.") from None
            if isinstance(prompt, dict):
                prompt = prompt.get("prompt", prompt.get("question"))
            if not isinstance(prompt, str):
                raise UserError(f'{path}:{number}: expected {{"prompt": "..."}}.')
        if prompt.strip():
            prompts.append(prompt)
    if not prompts:
        raise UserError(f"{path} holds no prompt.")
    return prompts


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


class Conversation:
    def __init__(self, writer: Writer, sampling: Sampling, system: str | None) -> None:
        self._writer, self._sampling = writer, sampling
        self._start: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns = list(self._start)

    def forget(self) -> None:
        self._turns = list(self._start)

    def say(self, prompt: str, show: Callable[[str], None] | None = None) -> str:
        turns = [*self._turns, {"role": "user", "content": prompt}]
        streamer = show and _Streamer(self._writer.tokenizer, show)
        answer = self._writer.answer(turns, self._sampling, streamer)
        self._turns = [*turns, {"role": "assistant", "content": answer}]
        return answer
