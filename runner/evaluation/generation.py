"""Text from a model, with the prompt encoded as in training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast, TextStreamer

from runner.data.rows import Message
from runner.data.templates import adds_bos
from runner.errors import UserError
from runner.model.base import context_length
from runner.model.loading import LoadedModel
from runner.model.tokenizer import stop_token_ids
from runner.model.traits import CausalLM

TEXT_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float | None = None
    """0 is greedy. By default, chat models are greedy and text models sample."""
    top_p: float = 1.0
    top_k: int = 50
    repetition_penalty: float = 1.0
    seed: int = 0


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerFast, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)


class Generator:
    def __init__(self, model: CausalLM, tokenizer: PreTrainedTokenizerFast, chat: bool) -> None:
        self.model, self.tokenizer, self.chat = model, tokenizer, chat
        self._stops = stop_token_ids(model, tokenizer, chat)

    @classmethod
    def of(cls, loaded: LoadedModel) -> Self:
        return cls(loaded.model, loaded.tokenizer, loaded.chat)

    def encode(self, messages: list[Message]) -> list[int]:
        tokenizer = self.tokenizer
        if self.chat:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            return tokenizer(text, add_special_tokens=False).input_ids
        ids = tokenizer(messages[-1]["content"], add_special_tokens=False).input_ids
        # With no prompt, a text starts where another has ended.
        return [tokenizer.bos_token_id] * adds_bos(tokenizer) + ids or [tokenizer.eos_token_id]

    def answer(
        self, messages: list[Message], sampling: Sampling, show: Callable[[str], None] | None = None
    ) -> str:
        """`show` gets the text piece by piece, as it is written."""
        ids = self.encode(messages)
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
        prompt = torch.tensor([ids], device=self.model.device)
        torch.manual_seed(sampling.seed)
        output = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=config,
            streamer=show and _Streamer(self.tokenizer, show),
        )[0, len(ids) :].tolist()
        if output[-1] in self._stops:
            output.pop()
        return self.tokenizer.decode(output, skip_special_tokens=True)


class Conversation:
    def __init__(self, loaded: LoadedModel, sampling: Sampling, system: str | None) -> None:
        self._generator, self._sampling = Generator.of(loaded), sampling
        self._start: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns = list(self._start)

    def forget(self) -> None:
        self._turns = list(self._start)

    def say(
        self, prompt: str, show: Callable[[str], None] | None = None, remember: bool = True
    ) -> str:
        turns = [*self._turns, {"role": "user", "content": prompt}]
        answer = self._generator.answer(turns, self._sampling, show)
        if remember:
            self._turns = [*turns, {"role": "assistant", "content": answer}]
        return answer
