"""Loads a run's model or its base for generation, here or sharded over ranks, and has it reply."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from runner.api.generation_options import GenerationOptions, sampling_for
from runner.config.schema import Hardware
from runner.data.rows.row import Prompt
from runner.distributed.resident import Report, Resident
from runner.export.rebuild import make_loadable
from runner.generation.answer_cache import AnswerCache
from runner.runs.folder import Run
from runner.scoring.restrictions import stored_choices, stored_schema

if TYPE_CHECKING:
    from runner.generation.generator import Conversation, Generator
    from runner.generation.replies import Reply


@dataclass(frozen=True)
class _Loaded:
    generator: "Generator"
    stamp: object


class RunModels:
    """Loads a run's trained model or its base model for generation, with the same options."""

    def __init__(self, run: Run, options: GenerationOptions | None) -> None:
        make_loadable(run)
        self.run = run
        self.options = options or GenerationOptions()
        # These are read at once, so that a problem with them is reported before a model loads.
        self._choices = [] if self.options.any_answer else stored_choices(run)
        self._schema = None if self.options.any_answer else stored_schema(run)

    def conversation(self, with_base: bool) -> Resident["Conversation"]:
        """Loads the base model or the trained one, and returns a new conversation with it."""
        hardware = self._hardware()
        return Resident(partial(self._new_conversation, hardware, with_base), hardware)

    def replies(
        self,
        prompts: list[Prompt],
        with_base: bool = False,
        *,
        answer_cache: AnswerCache | None = None,
        on_reply: Callable[["Reply"], None] | None = None,
    ) -> list["Reply"]:
        """Loads the base model or the trained one, and returns its reply to each prompt.

        `on_reply` receives each reply as soon as it is ready.
        """
        hardware = self._hardware()
        loaded = Resident(partial(self._load, hardware, with_base), hardware)
        return loaded.call(partial(self._reply, prompts, answer_cache or AnswerCache()), on_reply)

    def _hardware(self) -> Hardware:
        import runner.system.preload  # noqa: F401
        from runner.model.loader import hardware_for

        return hardware_for(self.run.recipe, self.options.hardware)

    def _load(self, hardware: Hardware, with_base: bool) -> _Loaded:
        from runner.generation.generator import Generator
        from runner.model.loader import load_base, load_trained

        loaded = (load_base if with_base else load_trained)(self.run, hardware)
        return _Loaded(Generator(loaded, self._choices, schema=self._schema), loaded.stamp)

    def _new_conversation(self, hardware: Hardware, with_base: bool) -> "Conversation":
        from runner.generation.generator import Conversation

        options = self.options
        generator = self._load(hardware, with_base).generator
        return Conversation(generator, sampling_for(options), options.system, options.tools)

    def _reply(
        self, prompts: list[Prompt], cache: AnswerCache, loaded: _Loaded, report: Report | None
    ) -> list["Reply"]:
        replies = []
        cache = replace(cache, model=loaded.stamp)
        for reply in loaded.generator.answers(prompts, sampling_for(self.options), cache):
            replies.append(reply)
            if report:
                report(reply)
        return replies
