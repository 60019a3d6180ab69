"""Text from a model, with the prompt encoded as in training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.generation import BaseStreamer

from runner.data.chat_format import ChatFormat
from runner.data.rendering import Unrenderable
from runner.data.rows import Message, Prompt, Tools
from runner.data.templates import adds_bos
from runner.errors import UserError
from runner.evaluation.replies import Reply, ReplyReader
from runner.model.base import context_length
from runner.model.loading import LoadedModel, blank_generation_config
from runner.model.tokenizer import stop_token_ids
from runner.model.traits import CausalLM

Show = Callable[[str], None]
TEXT_TEMPERATURE = 0.8
_JOINING_TOKENS = 8


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float | None = None
    """0 is greedy. By default, chat models are greedy and text models sample."""
    top_p: float = 1.0
    top_k: int = 50
    repetition_penalty: float = 1.0
    seed: int = 0


class _Streamer(BaseStreamer):
    """Shows what each token adds to the text, once it is a whole character."""

    def __init__(self, decode: Callable[[list[int]], str], show: Show) -> None:
        self._decode, self._show, self._shown = decode, show, 0
        self._ids: list[int] | None = None

    def put(self, value: torch.Tensor) -> None:
        if self._ids is None:  # The first call brings the prompt.
            self._ids = []
        else:
            self._ids += value.flatten().tolist()
            self._show_new(self._decode(self._ids).rstrip("\ufffd"))

    def end(self) -> None:
        self._show_new(self._decode(self._ids or []))

    def _show_new(self, text: str) -> None:
        self._show(text[self._shown :])
        self._shown = max(self._shown, len(text))


class Generator:
    def __init__(self, model: CausalLM, tokenizer: PreTrainedTokenizerFast, chat: bool) -> None:
        self.model, self.tokenizer, self.chat = model, tokenizer, chat
        self._stops = stop_token_ids(model, tokenizer, chat)
        self.format = ChatFormat(tokenizer) if chat else None
        self._reader = self.format and ReplyReader(tokenizer, self.format)

    @classmethod
    def of(cls, loaded: LoadedModel) -> Self:
        return cls(loaded.model, loaded.tokenizer, loaded.chat)

    def _text(self, prompt: Prompt) -> str:
        try:
            return self.format.prompt(prompt.messages, prompt.tools) if self.format else prompt.text
        except Unrenderable as error:
            raise UserError(f"This prompt cannot be used: {error}.") from None

    def encode(self, prompt: Prompt) -> list[int]:
        tokenizer = self.tokenizer
        ids = tokenizer(self._text(prompt), add_special_tokens=False).input_ids
        if self.chat:
            return ids
        # With no prompt, a text starts where another has ended.
        return [tokenizer.bos_token_id] * adds_bos(tokenizer) + ids or [tokenizer.eos_token_id]

    def _decode(self, prompt: list[int], written: list[int]) -> str:
        """A chat keeps its special tokens, as they mark its reasoning and its calls."""
        written = written[:-1] if written and written[-1] in self._stops else written
        decode = partial(self.tokenizer.backend_tokenizer.decode, skip_special_tokens=not self.chat)
        # Decoded alone, a text's continuation would lose its first space to SentencePiece.
        before = [] if self.chat else prompt[-_JOINING_TOKENS:]
        return decode(before + written).removeprefix(decode(before))

    def ideal_text(self, prompt: Prompt, message: Message) -> str:
        """The `text` of a reply that is this very message."""
        assert self.format
        assert self._reader
        answer = self.format.answer(
            [*map(self.format.spell, prompt.messages)], message, prompt.tools
        )
        ids = self.tokenizer(answer.text, add_special_tokens=False).input_ids
        return self._reader.opened_by(answer.prompt) + self._decode([], ids)

    def answer(self, prompt: Prompt, sampling: Sampling, show: Show | None = None) -> Reply:
        """`show` gets the text piece by piece, as it is written."""
        ids, text = self.encode(prompt), self._text(prompt)
        context = context_length(self.model.config) or len(ids) + sampling.max_new_tokens
        if len(ids) >= context:
            raise UserError(f"The prompt has {len(ids):,} tokens; the model takes {context:,}.")
        temperature = sampling.temperature
        if temperature is None:
            temperature = 0 if self.chat else TEXT_TEMPERATURE
        draws = {"temperature": temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        config = GenerationConfig(
            max_new_tokens=min(sampling.max_new_tokens, context - len(ids)),
            repetition_penalty=sampling.repetition_penalty,
            eos_token_id=self._stops,
            pad_token_id=self._stops[0],
            use_cache=True,
            do_sample=temperature > 0,
            **(draws if temperature > 0 else {}),
        )
        inputs = torch.tensor([ids], device=self.model.device)
        if show and self._reader:
            show(self._reader.opened_by(text))
        torch.manual_seed(sampling.seed)
        with blank_generation_config(self.model):
            output = self.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                generation_config=config,
                streamer=show and _Streamer(partial(self._decode, ids), show),
            )[0, len(ids) :].tolist()
        written = self._decode(ids, output)
        if not self._reader:
            return Reply(written, written)
        stop = self.tokenizer.convert_ids_to_tokens(output[-1]) if output[-1] in self._stops else ""
        return self._reader.read(text, written, stop or "")


class Conversation:
    def __init__(
        self, loaded: LoadedModel, sampling: Sampling, system: str | None, tools: Tools
    ) -> None:
        self._generator, self._sampling, self._tools = Generator.of(loaded), sampling, tools
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def forget(self) -> None:
        self._turns = []

    def say(self, prompt: Prompt, show: Show | None = None, remember: bool = True) -> Reply:
        """What is said after a tool call is that call's result."""
        turns = prompt.messages
        if self._turns and (calls := self._turns[-1].get("tool_calls")):
            turns = [{"role": "tool", "name": calls[0]["function"]["name"], "content": prompt.text}]
        turns = [*self._turns, *turns]
        system = [] if turns[0]["role"] == "system" else self._system
        whole = Prompt([*system, *turns], prompt.tools or self._tools)
        reply = self._generator.answer(whole, self._sampling, show)
        if remember:
            self._turns = [*turns, reply.as_message()]
        return reply
