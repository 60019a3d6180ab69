"""Generates text for many prompts at once, with each prompt encoded as it was in training."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial

import numpy as np

from runner.config.schema import Data
from runner.data.chat_format import ChatFormat
from runner.data.encoder import Encoder
from runner.data.files.records import MAX_ROW_BYTES, BadRow
from runner.data.images.tokens import ImageTokens, with_own_ids
from runner.data.renderer import QUESTION, Unrenderable, assistant_turn
from runner.data.rows.row import Message, Prompt, Row, exceeds_row_limit, images_of
from runner.data.schemas.json_schema import ALLOWS_TOOL_CALLS, AnswerSchema
from runner.data.templates import text_start_ids
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache, Generated
from runner.generation.conversation import Show
from runner.generation.decoder import Decoder, SampleTokens
from runner.generation.decoding_settings import Sampling
from runner.generation.replies import Reply, TokenLogprob
from runner.generation.reply_reader import ReplyReader
from runner.generation.sampling import Mask, SequenceState, sample_next_tokens
from runner.generation.token_bytes import token_bytes
from runner.model.base import context_length
from runner.model.loader import LoadedModel
from runner.model.tokenizer import stop_token_ids
from runner.model.vision import required_vision
from runner.runs.cache import digest_value
from runner.system.console import warn_once

TEXT_TEMPERATURE = 0.8
_JOINING_TOKENS = 8
_CHARACTERS_PER_TOKEN = 16
# Prompts are sorted by length only within a block, so that answers keep coming in the file's order.
_ROWS_AT_A_TIME = 1024


class PromptTooLong(UserError):
    """Raised for a prompt that leaves no room for an answer in the model's context."""


class Generator:
    """Turns prompts into replies. If `choices` are given, every reply is one of them.

    If a `schema` is given, the content of every reply that ends by itself is valid against it.
    Training and scoring pass `Engine.new_decoder()`. By default, this process alone generates.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        choices: Sequence[str] = (),
        decoder: Decoder | None = None,
        schema: AnswerSchema | None = None,
    ) -> None:
        self.tokenizer = loaded.tokenizer
        self.chat = loaded.chat
        self.choices = choices if loaded.chat else ()
        self.schema = schema if loaded.chat else None
        self.format = ChatFormat(loaded.tokenizer, loaded.reasoning) if loaded.chat else None
        self.shots = loaded.shots
        self._model = loaded.model
        self._decoder = decoder or Decoder(loaded.model, loaded.hardware)
        self.context = context_length(loaded.model.config)
        self._stops = stop_token_ids(loaded.model, loaded.tokenizer, loaded.chat)
        reads_calls = not schema or bool(schema.content.get(ALLOWS_TOOL_CALLS))
        self.reader = (
            ReplyReader(loaded.tokenizer, self.format, reads_calls) if self.format else None
        )

    def prompt_text(self, prompt: Prompt) -> str:
        """Returns the text that the model continues, with any few-shot examples before it."""
        if not self.format:
            return prompt.text
        try:
            return self.format.prompt(prompt.after(self.shots).messages, prompt.tools)
        except Unrenderable as error:
            raise UserError(f"This prompt cannot be used: {error}.") from None

    def encode(self, prompt: Prompt) -> list[int]:
        """Returns the prompt's token ids, or raises `UserError` if the model cannot take it."""
        tokenizer = self.tokenizer
        text = self.prompt_text(prompt)
        if exceeds_row_limit([text]):
            raise UserError(f"The prompt has more than {MAX_ROW_BYTES // 10**6} MB of text.")
        text, images = self._with_image_tokens(text, prompt)
        self._refuse_far_too_long(text)
        ids = with_own_ids(tokenizer(text, add_special_tokens=False).input_ids, images)
        if not self.chat:
            # An empty prompt becomes the end-of-text token, after which a text starts.
            ids = text_start_ids(tokenizer) + ids or [tokenizer.eos_token_id]
        self.require_room(ids)
        return ids

    def _with_image_tokens(self, text: str, prompt: Prompt) -> tuple[str, list[ImageTokens]]:
        """Returns the prompt's text with each image's tokens for its mark, and those images."""
        images = images_of(prompt.after(self.shots).messages)
        if not images:
            return text, []
        try:
            expanded = required_vision(self._model).processor.expand(text, images)
        except Unrenderable as error:
            raise UserError(f"This prompt cannot be used: {error}.") from None
        return expanded.text, expanded.images

    def _refuse_far_too_long(self, text: str) -> None:
        """Refuses a text whose start alone overfills the context, without tokenizing the rest."""
        if self.context and len(text) > (enough := _CHARACTERS_PER_TOKEN * self.context):
            start = self.tokenizer(text[:enough], add_special_tokens=False).input_ids
            if len(start) > self.context + _JOINING_TOKENS:
                raise self._too_long(f"more than {self.context:,}")

    def require_room(self, ids: list[int]) -> None:
        """Refuses a prompt that leaves no room for an answer in the model's context."""
        choice = max(map(len, self._choice_of), default=1)
        if self.context and len(ids) + choice > self.context:
            raise self._too_long(f"{len(ids):,}")

    def _too_long(self, tokens: str) -> PromptTooLong:
        shots = " with data.shots" if self.shots else ""
        return PromptTooLong(
            f"The prompt has {tokens} tokens{shots}; the model takes {self.context:,}."
        )

    @cached_property
    def _choice_of(self) -> dict[tuple[int, ...], str]:
        """Maps the token ids of each allowed answer in `choices` to that answer's text.

        The ids are those that training would give the answer, including its stop token.
        """
        if not self.choices:
            return {}
        encoder = Encoder(self.tokenizer, Data.model_construct(train=[]), 1 << 30, True)
        rows = [
            Row(each, "messages", messages=[QUESTION, assistant_turn(each)])
            for each in self.choices
        ]
        found: dict[tuple[int, ...], str] = {}
        for choice, encoded in zip(self.choices, encoder.encode(rows), strict=True):
            if isinstance(encoded, BadRow):
                raise UserError(f"data.choices: {choice!r} cannot be an answer: {encoded.reason}.")
            example = encoded.examples[-1]
            found.setdefault(tuple(example.ids[slice(*example.trained[-1])]), choice)
        return found

    @cached_property
    def _mask(self) -> Mask | None:
        if not self.schema:
            return None
        from runner.generation.schema_mask import SchemaMask

        return SchemaMask(self.schema, self.tokenizer, self._stops)

    def decode(self, prompt: list[int], written: list[int]) -> str:
        """Returns the generated text without its stop token.

        A chat model's other special tokens stay, because they mark reasoning and tool calls.
        """
        if written and written[-1] in self._stops:
            written = written[:-1]
        decode = partial(self.tokenizer.backend_tokenizer.decode, skip_special_tokens=not self.chat)
        # Decoded alone, a text's continuation would lose its first space to SentencePiece.
        before = [] if self.chat else prompt[-_JOINING_TOKENS:]
        return decode(before + written).removeprefix(decode(before))

    def render_answer(self, prompt: Prompt, message: Message) -> tuple[str, int]:
        """Returns the text that the model would write to give this message, and its token count."""
        assert self.format
        assert self.reader
        before = [*map(self.format.for_template, prompt.messages)]
        answer = self.format.answer(before, message, prompt.tools)
        ids = self.tokenizer(answer.text, add_special_tokens=False).input_ids
        return self.reader.reasoning_prefix(answer.prompt) + self.decode([], ids), len(ids)

    def new_sequence(self, ids: list[int], sampling: Sampling, sample: int) -> SequenceState:
        """Returns the state from which one answer to the prompt `ids` is generated.

        Its random numbers depend only on the seed, the prompt and `sample`, which numbers the
        answers to the same prompt.
        """
        choices = [list(each) for each in self._choice_of]
        limit = max(map(len, choices), default=sampling.max_new_tokens)
        if self.context:
            limit = min(limit, self.context - len(ids))
        seed = int(digest_value([sampling.seed, ids, sample]), 16)
        return SequenceState(ids, limit, np.random.default_rng(seed), choices)

    def sampler(self, sampling: Sampling) -> SampleTokens:
        """Returns the function that picks the next tokens, within any choices or schema."""
        if sampling.temperature is None:
            sampling = replace(sampling, temperature=0 if self.chat else TEXT_TEMPERATURE)
        return partial(sample_next_tokens, sampling=sampling, stops=self._stops, mask=self._mask)

    def finish(
        self, sequences: list[SequenceState], sampling: Sampling
    ) -> Iterator[list[SequenceState]]:
        """Generates until every sequence has ended, and yields each batch as it finishes."""
        return self._decoder.run(sequences, self.sampler(sampling))

    @cached_property
    def _token_bytes(self) -> dict[int, bytes]:
        return dict(enumerate(token_bytes(self.tokenizer)))

    def logprobs(self, sequence: SequenceState, places: range) -> list[TokenLogprob]:
        """Returns the log-probabilities of the generated tokens at these indices.

        A token that `choices` settle without sampling is certain. The stop token is left out, but
        after a choice it counts towards the last token, so that the sum is the log of `confidence`.
        """

        def spelt(token: int) -> bytes:
            return self._token_bytes.get(token, b"")

        found: list[TokenLogprob] = []
        for place in places:
            token = sequence.written[place]
            logprob, top = sequence.logprobs.get(place, (0.0, [(token, 0.0)]))
            if token not in self._stops:
                found.append(TokenLogprob(spelt(token), logprob, [(spelt(t), p) for t, p in top]))
            elif self.choices and found:
                found[-1] = found[-1]._replace(logprob=found[-1].logprob + logprob)
        return found

    def tokens(
        self, prompts: list[list[int]], sampling: Sampling, answer_cache: AnswerCache | None = None
    ) -> Iterator[list[int]]:
        """Yields only the token ids of each answer that `generate` yields."""
        return (answer.tokens for answer in self.generate(prompts, sampling, answer_cache))

    def _generated(self, sequence: SequenceState) -> Generated:
        return Generated(sequence.written, sequence.confidence if self.choices else None)

    def generate(
        self, prompts: list[list[int]], sampling: Sampling, answer_cache: AnswerCache | None = None
    ) -> Iterator[Generated]:
        """Yields the generated answer to each prompt, in order.

        A prompt that occurs several times gets an independent sample for each occurrence.
        """
        samples = Counter[int]()
        job = [prompts, asdict(sampling), list(self._choice_of), self._stops]
        if self.schema:
            job.append(self.schema.text)
        with (answer_cache or AnswerCache()).open(job, len(prompts)) as answers:
            block_size = _ROWS_AT_A_TIME * self._decoder.ranks
            for start in range(0, len(prompts), block_size):
                rows = range(start, min(start + block_size, len(prompts)))
                row_of = {}
                for row in rows:
                    key = hash(tuple(prompts[row]))
                    samples[key] += 1
                    if row not in answers.rows:
                        row_of[self.new_sequence(prompts[row], sampling, samples[key])] = row
                for batch in self.finish(list(row_of), sampling):
                    answers.add({row_of[each]: self._generated(each) for each in batch})
                yield from (answers.rows[row] for row in rows)

    def reply(self, prompt: Prompt, ids: list[int], written: list[int]) -> Reply:
        if self.choices:
            choice = self._choice_of[tuple(written)]
            return Reply(choice, choice)
        return self.read(prompt, self.decode(ids, written), written)

    def read(self, prompt: Prompt, text: str, written: list[int]) -> Reply:
        """Splits the text of the generated tokens `written`, or a start of it, into its parts."""
        if not self.reader:
            return Reply(text, text)
        stop = self.tokenizer.convert_ids_to_tokens(written[-1]) if self.ended(written) else ""
        return self.reader.read(self.prompt_text(prompt), text, stop or "")

    def _reply_or_warn(self, prompt: Prompt, ids: list[int], written: list[int]) -> Reply:
        """Returns the reply, and warns if it was cut off before it could satisfy the schema."""
        if self.schema and not self.ended(written):
            warn_once(
                f"An answer was cut off after {len(written):,} tokens, so it may not be valid "
                "against data.schema. Allow more with max_new_tokens."
            )
        return self.reply(prompt, ids, written)

    def ended(self, written: list[int]) -> bool:
        """Returns whether the answer ended with a stop token, rather than at the token limit."""
        return bool(self.choices) or written[-1] in self._stops

    def answers(
        self, prompts: Sequence[Prompt], sampling: Sampling, answer_cache: AnswerCache | None = None
    ) -> Iterator[Reply]:
        """Returns the replies in order. All prompts are checked before any is answered."""
        encoded = []
        for prompt in prompts:
            try:
                encoded.append(self.encode(prompt))
            except UserError as error:
                raise UserError(f"{prompt.source}: {error}".removeprefix(": ")) from None
        answers = self.generate(encoded, sampling, answer_cache)
        return (
            replace(self._reply_or_warn(prompt, ids, answer.tokens), confidence=answer.confidence)
            for prompt, ids, answer in zip(prompts, encoded, answers, strict=True)
        )

    def answer(self, prompt: Prompt, sampling: Sampling, show: Show | None = None) -> Reply:
        """Returns the reply to one prompt, and streams its text to `show` while it is generated."""
        sequence = self.new_sequence(self.encode(prompt), sampling, 1)
        shown = ""
        opening = self.reader.reasoning_prefix(self.prompt_text(prompt)) if self.reader else ""

        def show_up_to(text: str) -> None:
            nonlocal shown
            if show and len(text) > len(shown):
                show(text[len(shown) :])
                shown = text

        if show and not self.choices:  # A token may end in the middle of a character.
            sequence.on_token = lambda ids: show_up_to(
                opening + self.decode(sequence.prompt, ids).rstrip("\ufffd")
            )
        list(self.finish([sequence], sampling))
        reply = self._reply_or_warn(prompt, sequence.prompt, sequence.written)
        show_up_to(reply.text)
        return replace(reply, confidence=self._generated(sequence).confidence)
