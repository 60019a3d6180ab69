"""A chat with a model, turn by turn."""

from collections.abc import Callable

from runner.data.rows import Message
from runner.evaluation.generation import Generator, Sampling
from runner.model.loading import LoadedModel


class Conversation:
    def __init__(self, loaded: LoadedModel, sampling: Sampling, system: str | None) -> None:
        self._generator, self._sampling = Generator.of(loaded), sampling
        self._start: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns = list(self._start)

    def forget(self) -> None:
        self._turns = list(self._start)

    def answer_each(self, prompts: list[str]) -> list[str]:
        """Each as the first turn of a conversation."""
        answers = []
        for prompt in prompts:
            self.forget()
            answers.append(self.say(prompt))
        return answers

    def say(self, prompt: str, show: Callable[[str], None] | None = None) -> str:
        turns = [*self._turns, {"role": "user", "content": prompt}]
        answer = self._generator.answer(turns, self._sampling, show)
        self._turns = [*turns, {"role": "assistant", "content": answer}]
        return answer
