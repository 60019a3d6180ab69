"""Has a run, its base or any other model reply: here, sharded over ranks, or at an endpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from runner.api.calls import RunReference
from runner.api.generation_options import GenerationOptions, sampling_for
from runner.api.named_models import (
    open_models,
    prompted_model,
    recipe_for_models,
    refuse_local_settings,
)
from runner.config.python_values import as_override_arguments
from runner.config.schema import Hardware
from runner.data.rows.prompts import PromptRow
from runner.data.rows.row import Prompt, images_of
from runner.data.rows.row_images import with_given_images
from runner.data.schemas.json_schema import AnswerSchema
from runner.data.schemas.training_answers import given_schema
from runner.distributed.resident import Report, Resident
from runner.endpoints.endpoint_model import EndpointModel, RowsFailed
from runner.errors import UserError
from runner.export.rebuild import make_loadable
from runner.generation.answer_cache import AnswerCache
from runner.generation.conversation import Conversation, Show
from runner.generation.replies import Reply
from runner.runs import hub
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.runs.prompted_model import PromptedModel
from runner.scoring.restrictions import choices_of, schema_of, stored_choices, stored_schema
from runner.system.console import log

if TYPE_CHECKING:
    from runner.generation.generator import Generator
    from runner.model.loader import LoadedModel


class Models(ABC):
    """The model that a call names, and a run's base, with the options that they answer by."""

    def __init__(self, model: Run | PromptedModel, options: GenerationOptions) -> None:
        self.model = model
        self.options = options
        self.recipe = model.recipe
        self.runs = [model] if isinstance(model, Run) else []
        self.name = model.id if isinstance(model, Run) else model.name
        # These are read at once, so that a problem with them is reported before a model loads.
        self.choices: list[str] = []
        self.schema: AnswerSchema | None = None
        if options.any_answer:
            return
        if isinstance(model, Run):
            self.choices, self.schema = stored_choices(model), stored_schema(model)
        else:
            self.choices = choices_of(self.recipe)
            self.schema = given_schema(self.recipe.data) or schema_of(self.recipe)

    @property
    @abstractmethod
    def is_chat(self) -> bool:
        """Whether the model answers conversations. If not, a reply continues the prompt's text."""

    @abstractmethod
    def conversation(self, with_base: bool) -> Resident[Conversation]:
        """Loads the base model or the named one, and returns a new conversation with it."""

    @abstractmethod
    def replies(
        self,
        prompts: list[Prompt],
        with_base: bool = False,
        *,
        answer_cache: AnswerCache | None = None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> list[Reply]:
        """Loads the base model or the named one, and returns its reply to each prompt.

        `on_reply` receives each reply in turn.
        """

    @property
    def takes_images(self) -> bool:
        """Whether a field such as `image` in a file of prompts is meant for the model."""
        if isinstance(self.model, Run):
            folder = (
                self.model.model_dir if self.model.model_dir.is_dir() else self.model.adapter_dir
            )
            has_processor = any((folder / name).exists() for name in hub.PROCESSOR_FILES)
            return has_processor and self.recipe.data.images != "refuse"
        return bool(self.model.endpoint) or hub.has_vision_tower(self.recipe.model)

    def prompts_in(self, rows: list[PromptRow]) -> list[Prompt]:
        """Returns the prompts that are not empty, with what the options add to each."""
        options = self.options
        prompts = (with_given_images(prompt, options.found_images) for _, prompt in rows if prompt)
        complete = [prompt.with_defaults(options.system, options.tools) for prompt in prompts]
        expects_images = any(run.summary.has_images for run in self.runs)
        if expects_images and not any(images_of(each.messages) for each in complete):
            log.warning(f"{self.name} was trained on images, and no prompt has one in `image`.")
        return complete

    def answerable(self, rows: list[PromptRow]) -> list[PromptRow]:
        """Returns the rows, without those that fail and that the user allows to be dropped."""
        return rows


@dataclass(frozen=True)
class _Loaded:
    generator: "Generator"
    stamp: object


class LocalModels(Models):
    """Loads a model on this machine for generation."""

    @cached_property
    def is_chat(self) -> bool:
        if isinstance(self.model, Run):
            return self.model.is_chat
        import runner.system.preload  # noqa: F401
        from runner.model.loader import prompted_tokenizer

        return prompted_tokenizer(self.recipe.model, None, self.model.needs_template)[1]

    def conversation(self, with_base: bool) -> Resident[Conversation]:
        hardware = self.hardware()
        return Resident(partial(self._new_conversation, hardware, with_base), hardware)

    def replies(
        self,
        prompts: list[Prompt],
        with_base: bool = False,
        *,
        answer_cache: AnswerCache | None = None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> list[Reply]:
        hardware = self.hardware()
        loaded = Resident(partial(self._load_generator, hardware, with_base), hardware)
        return loaded.call(partial(self._reply, prompts, answer_cache or AnswerCache()), on_reply)

    def hardware(self) -> Hardware:
        import runner.system.preload  # noqa: F401
        from runner.model.loader import hardware_for

        return hardware_for(self.recipe, self.options.hardware)

    def load(self, hardware: Hardware, with_base: bool = False) -> "LoadedModel":
        from runner.model.loader import load_base, load_prompted, load_trained

        if isinstance(self.model, PromptedModel):
            return load_prompted(self.model, hardware)
        return (load_base if with_base else load_trained)(self.model, hardware)

    def _load_generator(self, hardware: Hardware, with_base: bool) -> _Loaded:
        from runner.generation.generator import Generator

        loaded = self.load(hardware, with_base)
        return _Loaded(Generator(loaded, self.choices, schema=self.schema), loaded.stamp)

    def _new_conversation(self, hardware: Hardware, with_base: bool) -> Conversation:
        options = self.options
        generator = self._load_generator(hardware, with_base).generator

        def answer(prompt: Prompt, show: Show | None) -> Reply:
            return generator.answer(prompt, sampling_for(options), show)

        return Conversation(answer, options.system, options.tools, options.found_images)

    def _reply(
        self, prompts: list[Prompt], cache: AnswerCache, loaded: _Loaded, report: Report | None
    ) -> list[Reply]:
        replies = []
        cache = replace(cache, model=loaded.stamp)
        for reply in loaded.generator.answers(prompts, sampling_for(self.options), cache):
            replies.append(reply)
            if report:
                report(reply)
        return replies


class EndpointModels(Models):
    """Asks a model behind an endpoint, and refuses answers outside any choices or schema."""

    model: PromptedModel

    @property
    def is_chat(self) -> bool:
        return True

    def conversation(self, with_base: bool) -> Resident[Conversation]:
        def answer(prompt: Prompt, show: Show | None) -> Reply:
            (reply,) = self.replies([prompt])
            if show:
                show(reply.text)
            return reply

        options = self.options
        new = partial(Conversation, answer, options.system, options.tools, options.found_images)
        return Resident(new, Hardware())

    def replies(
        self,
        prompts: list[Prompt],
        with_base: bool = False,
        *,
        answer_cache: AnswerCache | None = None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> list[Reply]:
        remote = EndpointModel(
            str(self.model.endpoint), self.name, cache_of(self.recipe), self.choices, self.schema
        )
        system = self.recipe.data.system
        sent = [prompt.with_defaults(system, None).after(self.model.shots) for prompt in prompts]
        title = answer_cache.title if answer_cache else ""
        sampling = sampling_for(self.options)
        completions = remote.completions(sent, sampling, title, remote.require_restricted)
        replies = [completion.reply for completion in completions]
        if on_reply:
            for reply in replies:
                on_reply(reply)
        return replies

    def answerable(self, rows: list[PromptRow]) -> list[PromptRow]:
        if self.recipe.data.bad_rows != "drop":
            return rows
        try:
            self.replies(self.prompts_in(rows), answer_cache=AnswerCache(self.name))
        except RowsFailed as failed:
            if not failed.is_whole:
                raise
            log.warning(f"{failed}\nThe rows that failed are left out.")
            answers = iter(failed.completions)
            return [row for row in rows if not row[1] or next(answers)]
        return rows


def models_for(
    reference: RunReference,
    options: GenerationOptions | None,
    output_dir: str | Path,
    trust_code: bool,
    compare: bool = False,
) -> Models:
    """Opens the run or the model that a call names. With `compare`, it must have a base."""
    options = options or GenerationOptions()
    (model,) = open_models([reference], output_dir, trust_code, options.endpoint)
    lines = options.prompting
    if isinstance(model, Run):
        if lines:
            raise UserError(
                f"{lines[0]}: a run keeps its own settings, and takes only keys under hardware. "
                f"To prompt it otherwise, name its folder {model.model_dir} as a model."
            )
        make_loadable(model)
        return LocalModels(model, options)
    if compare:
        raise UserError(f"--compare shows a run's base model, and {model.name} is no run.")
    if model.endpoint:
        refuse_local_settings(as_override_arguments(options.overrides))
    recipe = recipe_for_models(model.name, lines, output_dir, trust_code, is_eval=False)
    prompted = prompted_model(model, recipe, lines, trust_code)
    return (EndpointModels if model.endpoint else LocalModels)(prompted, options)
