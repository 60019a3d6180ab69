"""Text from a model, for many prompts at once, with each prompt encoded as in training."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np

from runner.config.schema import Data
from runner.data.chat_format import ChatFormat
from runner.data.encoder import Encoder
from runner.data.renderer import QUESTION, Unrenderable, says
from runner.data.rows.row import (
    MAX_ROW_BYTES,
    BadRow,
    Message,
    Prompt,
    Row,
    Tools,
    exceeds_row_limit,
)
from runner.data.templates import first_ids
from runner.errors import UserError
from runner.generation.answer_cache import Journal
from runner.generation.decoder import Decoder
from runner.generation.replies import Reply, ReplyReader
from runner.generation.sampling import Draft, Sampling, draw
from runner.model.base import context_length
from runner.model.loader import LoadedModel
from runner.model.tokenizer import stop_token_ids
from runner.runs.cache import digest_value

Show = Callable[[str], None]
TEXT_TEMPERATURE = 0.8
_JOINING_TOKENS = 8
# Rows are sorted by length within so many, so that answers keep coming in the file's order.
_ROWS_AT_A_TIME = 1024


class Generator:
    """With `choices`, every answer is one of them."""

    def __init__(self, loaded: LoadedModel, choices: Sequence[str] = ()) -> None:
        self.tokenizer, self.chat = loaded.tokenizer, loaded.chat
        self.choices = choices if loaded.chat else ()
        self._decoder = Decoder(loaded.model, loaded.hardware)
        self._context = context_length(loaded.model.config)
        self._stops = stop_token_ids(loaded.model, loaded.tokenizer, loaded.chat)
        self.format = ChatFormat(loaded.tokenizer) if loaded.chat else None
        self._reader = self.format and ReplyReader(loaded.tokenizer, self.format)

    def _text(self, prompt: Prompt) -> str:
        try:
            return self.format.prompt(prompt.messages, prompt.tools) if self.format else prompt.text
        except Unrenderable as error:
            raise UserError(f"This prompt cannot be used: {error}.") from None

    def encode(self, prompt: Prompt) -> list[int]:
        tokenizer = self.tokenizer
        if exceeds_row_limit([text := self._text(prompt)]):
            raise UserError(f"The prompt has more than {MAX_ROW_BYTES // 10**6} MB of text.")
        ids = tokenizer(text, add_special_tokens=False).input_ids
        if not self.chat:  # With no prompt, a text starts where another has ended.
            ids = first_ids(tokenizer) + ids or [tokenizer.eos_token_id]
        choice = max(map(len, self._choice_of), default=1)
        if self._context and len(ids) + choice > self._context:
            raise UserError(
                f"The prompt has {len(ids):,} tokens; the model takes {self._context:,}."
            )
        return ids

    @cached_property
    def _choice_of(self) -> dict[tuple[int, ...], str]:
        """By the tokens that training gives it as an answer, the stop token included."""
        if not self.choices:
            return {}
        encoder = Encoder(self.tokenizer, Data.model_construct(train=[]), 1 << 30, True)
        rows = [Row(each, "messages", messages=[QUESTION, says(each)]) for each in self.choices]
        found: dict[tuple[int, ...], str] = {}
        for choice, encoded in zip(self.choices, encoder.encode(rows), strict=True):
            if isinstance(encoded, BadRow):
                raise UserError(f"data.choices: {choice!r} cannot be an answer: {encoded.reason}.")
            example = encoded.examples[-1]
            found.setdefault(tuple(example.ids[slice(*example.trained[-1])]), choice)
        return found

    def _decode(self, prompt: list[int], written: list[int]) -> str:
        """A chat keeps its special tokens, as they mark its reasoning and its calls."""
        written = written[:-1] if written and written[-1] in self._stops else written
        decode = partial(self.tokenizer.backend_tokenizer.decode, skip_special_tokens=not self.chat)
        # Decoded alone, a text's continuation would lose its first space to SentencePiece.
        before = [] if self.chat else prompt[-_JOINING_TOKENS:]
        return decode(before + written).removeprefix(decode(before))

    def ideal(self, prompt: Prompt, message: Message) -> tuple[str, int]:
        """The `text` of a reply that is this very message, and how many tokens that takes."""
        assert self.format
        assert self._reader
        before = [*map(self.format.spell, prompt.messages)]
        answer = self.format.answer(before, message, prompt.tools)
        ids = self.tokenizer(answer.text, add_special_tokens=False).input_ids
        return self._reader.opened_by(answer.prompt) + self._decode([], ids), len(ids)

    def _draft(self, ids: list[int], sampling: Sampling, sample: int) -> Draft:
        """A row's draws follow from the seed, its prompt, and which sample of that prompt it is."""
        choices = [list(each) for each in self._choice_of]
        limit = max(map(len, choices), default=sampling.max_new_tokens)
        limit = min(limit, self._context - len(ids)) if self._context else limit
        seed = int(digest_value([sampling.seed, ids, sample]), 16)
        return Draft(ids, limit, np.random.default_rng(seed), choices)

    def _finish(self, drafts: list[Draft], sampling: Sampling) -> Iterator[list[Draft]]:
        if sampling.temperature is None:
            sampling = replace(sampling, temperature=0 if self.chat else TEXT_TEMPERATURE)
        return self._decoder.run(drafts, partial(draw, sampling=sampling, stops=self._stops))

    def tokens(
        self, prompts: list[list[int]], sampling: Sampling, journal: Journal | None = None
    ) -> Iterator[list[int]]:
        """What the model writes after each prompt, in order. A repeated prompt is a new sample."""
        samples = Counter[int]()
        job = [prompts, asdict(sampling), list(self._choice_of), self._stops]
        with (journal or Journal()).open(job, len(prompts)) as written:
            for start in range(0, len(prompts), _ROWS_AT_A_TIME):
                rows, row_of = range(len(prompts))[start : start + _ROWS_AT_A_TIME], {}
                for row in rows:
                    samples[key := hash(tuple(prompts[row]))] += 1
                    if row not in written.rows:
                        row_of[self._draft(prompts[row], sampling, samples[key])] = row
                for batch in self._finish(list(row_of), sampling):
                    written.add({row_of[draft]: draft.written for draft in batch})
                yield from (written.rows[row] for row in rows)

    def reply(self, prompt: Prompt, ids: list[int], written: list[int]) -> Reply:
        if self.choices:
            return Reply(choice := self._choice_of[tuple(written)], choice)
        text = self._decode(ids, written)
        if not self._reader:
            return Reply(text, text)
        stop = self.tokenizer.convert_ids_to_tokens(written[-1]) if self.ended(written) else ""
        return self._reader.read(self._text(prompt), text, stop or "")

    def ended(self, written: list[int]) -> bool:
        """Whether the model stopped by itself, and was not cut off."""
        return bool(self.choices) or written[-1] in self._stops

    def answers(
        self, prompts: Sequence[Prompt], sampling: Sampling, journal: Journal | None = None
    ) -> Iterator[Reply]:
        encoded = []
        for prompt in prompts:
            try:
                encoded.append(self.encode(prompt))
            except UserError as error:
                raise UserError(f"{prompt.source}: {error}".removeprefix(": ")) from None
        written = self.tokens(encoded, sampling, journal)
        return (self.reply(*each) for each in zip(prompts, encoded, written, strict=True))

    def answer(self, prompt: Prompt, sampling: Sampling, show: Show | None = None) -> Reply:
        """`show` gets the text piece by piece, as it is written."""
        draft, shown = self._draft(self.encode(prompt), sampling, 1), ""
        opening = self._reader.opened_by(self._text(prompt)) if self._reader else ""

        def show_up_to(text: str) -> None:
            nonlocal shown
            if show and len(text) > len(shown):
                show(text[len(shown) :])
                shown = text

        if show and not self.choices:  # A token may end in the middle of a character.
            draft.on_token = lambda ids: show_up_to(
                opening + self._decode(draft.prompt, ids).rstrip("\ufffd")
            )
        list(self._finish([draft], sampling))
        reply = self.reply(prompt, draft.prompt, draft.written)
        show_up_to(reply.text)
        return reply


class Conversation:
    def __init__(
        self, generator: Generator, sampling: Sampling, system: str | None, tools: Tools
    ) -> None:
        self._generator, self._sampling = generator, sampling
        self._system, self._tools = system, tools
        self._turns: list[Message] = []

    def forget(self) -> None:
        self._turns = []

    def say(self, text: str, show: Show | None = None) -> Reply:
        """What is said after a tool call is that call's result."""
        turn = {"role": "user", "content": text}
        if self._turns and (calls := self._turns[-1].get("tool_calls")):
            turn |= {"role": "tool", "name": calls[0]["function"]["name"]}
        prompt = Prompt([*self._turns, turn]).given(self._system, self._tools)
        reply = self._generator.answer(prompt, self._sampling, show)
        self._turns += [turn, reply.as_message()]
        return reply
