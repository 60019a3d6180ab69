"""Turns the body of a request into jobs, with the prompts and settings of `generate`."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from runner.config.answer_schema import schema_text
from runner.data.files.records import RowError
from runner.data.images.finder import ImageFinder
from runner.data.rows.conversations import read_message, require_question
from runner.data.rows.row import Message, Prompt, Tools
from runner.data.rows.row_images import with_images
from runner.data.rows.tools import read_tools
from runner.data.schemas.json_schema import (
    ALLOWS_REASONING,
    ALLOWS_TOOL_CALLS,
    AnswerSchema,
    answer_schema,
)
from runner.data.templates import text_start_ids
from runner.endpoints.endpoint_model import OWNER
from runner.errors import UserError, prefix_errors, with_full_stop
from runner.generation.continuous_decoder import ContinuousDecoder
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator, PromptTooLong
from runner.model.loader import LoadedModel
from runner.model.vision import vision_of
from runner.runs.cache import digest_value
from runner.serving.api_errors import ApiError
from runner.serving.jobs import Job
from runner.serving.request_bodies import MOST_ANSWERS, Body, ChatBody, TextBody
from runner.serving.scheduler import Scheduler

_ONLY_DATA_URLS = ImageFinder("embedded")
_LONGEST_SCHEMA = 100_000
_LOWEST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and gives the greedy answer anyway.


@contextmanager
def _about(param: str) -> Iterator[None]:
    """Turns an error about the user's input into a refusal that names this field of the request."""
    try:
        yield
    except (UserError, RowError) as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        cause = str(error).removeprefix("data.schema: ").removeprefix("data.choices: ")
        raise ApiError(with_full_stop(f"{param}: {cause}"), 400, param, code) from None


def _messages(body: ChatBody, tools: Tools) -> list[Message]:
    messages = []
    tool_by_id = {}
    for number, turn in enumerate(body.messages):
        with prefix_errors(f"message {number}", RowError):
            message = read_message(turn, tools)
        for call in message.get("tool_calls", []):
            tool_by_id[call.get("id")] = call["function"]["name"]
        if message["role"] == "tool" and (name := tool_by_id.get(message.get("tool_call_id"))):
            message.setdefault("name", name)
        # As in a file of prompts, an empty system prompt leaves the run's own in place.
        if message["role"] != "system" or message["content"].strip():
            messages.append(message)
    require_question(messages, "the conversation")
    if messages[-1]["role"] == "assistant":
        raise UserError("the last message is the assistant's, and an answer cannot continue it")
    return with_images(messages, None, _ONLY_DATA_URLS)


def _tools(body: ChatBody) -> Tools:
    tools = read_tools(body.tools, "it", from_arrow=False)
    for function in (tool.get("function") for tool in tools or []):
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError("each tool needs a `function` with a `name`")
    return None if body.tool_choice == "none" else tools


def _as_schema(content: dict[str, Any]) -> AnswerSchema:
    try:
        text = schema_text(content)
    except ValueError:
        raise UserError("the schema holds a value that JSON lacks, such as NaN") from None
    if len(text) > _LONGEST_SCHEMA:
        raise UserError(f"the schema has more than {_LONGEST_SCHEMA:,} characters")
    return answer_schema(text)


def _schema_of_call(choice: str | dict[str, Any], tools: Tools) -> AnswerSchema:
    """Returns the schema of a call of the tool that `tool_choice` names, or else of any tool."""
    functions = [tool["function"] for tool in tools or []]
    if isinstance(choice, dict):
        named = choice.get("function")
        name = named.get("name") if isinstance(named, dict) else None
        functions = [function for function in functions if function["name"] == name]
    if not functions:
        raise UserError("it needs a function that is among `tools`")
    calls = []
    definitions: dict[str, Any] = {}
    for function in functions:
        parameters = function.get("parameters") or {"type": "object", "maxProperties": 0}
        if isinstance(parameters, dict) and isinstance(parameters.get("$defs"), dict):
            definitions |= parameters["$defs"]  # A `$ref` starts from the top of the schema.
        properties = {"name": {"const": function["name"]}, "arguments": parameters}
        closed = {"required": list(properties), "additionalProperties": False}
        calls.append({"type": "object", "properties": properties, **closed})
    return _as_schema({"anyOf": calls, "$defs": definitions})


def _sampling(body: Body, default_temperature: float | None) -> Sampling:
    """Returns `generate`'s settings, except that a temperature without a seed samples anew."""
    temperature = default_temperature if body.temperature is None else body.temperature
    seed = body.seed
    if seed is None and body.temperature:
        seed = secrets.randbits(32)
    settings: dict[str, Any] = {
        "max_new_tokens": body.token_limit,
        "temperature": 0 if temperature and temperature < _LOWEST_TEMPERATURE else temperature,
        "top_p": body.top_p,
        "top_k": body.top_k and max(body.top_k, 0),
        "repetition_penalty": body.repetition_penalty,
        "seed": seed,
        "top_logprobs": body.alternatives,
    }
    return Sampling(**{name: value for name, value in settings.items() if value is not None})


class ServedModel:
    """A loaded model, with the choices or schema that it keeps to unless a request has others."""

    def __init__(
        self, name: str, loaded: LoadedModel, choices: Sequence[str], schema: AnswerSchema | None
    ) -> None:
        self.name = name
        self.takes_images = bool(vision_of(loaded.model))
        self._loaded = loaded
        self._choices = tuple(choices)
        self._schema = schema
        self._created = int(time.time())
        self._decoder = ContinuousDecoder(loaded.model, loaded.hardware)
        self.scheduler = Scheduler(self._decoder)
        self._generator = lru_cache(maxsize=16)(self._new_generator)
        self._of_texts = Generator(replace(loaded, chat=False), decoder=self._decoder)
        self._generator(self._choices, schema)
        prompting = [
            loaded.tokenizer.chat_template,
            repr(loaded.shots),
            choices,
            schema and schema.text,
        ]
        self.digest = digest_value([loaded.stamp, prompting])[:16]
        """A text that changes whenever the answers could, which a client's cache can rely on."""

    def as_json(self) -> dict[str, Any]:
        """Returns the model's entry in `/v1/models`."""
        listed = {"id": self.name, "object": "model", "created": self._created, "owned_by": OWNER}
        return listed | {"max_model_len": self._of_texts.context, "digest": self.digest}

    def _new_generator(self, choices: tuple[str, ...], schema: AnswerSchema | None) -> Generator:
        generator = Generator(self._loaded, choices, self._decoder, schema)
        # Both compile what they need now, so that a fault is this request's and stalls no batch.
        generator.new_sequence([], Sampling(), 1)
        generator.sampler(Sampling())
        return generator

    def _restricted(self, body: ChatBody, tools: Tools) -> Generator:
        """Returns the generator that keeps to the request's restriction, or else to the run's."""
        format = body.response_format
        is_forced = body.tool_choice not in ("auto", "none")
        if not self._loaded.chat and (
            is_forced or body.structured_outputs or format.type != "text"
        ):
            raise ApiError("This model continues plain text, so its answers cannot be restricted.")
        reasons = [ALLOWS_REASONING] if self._schema and self._allows_reasoning else []
        if is_forced:
            with _about("tool_choice"):
                call = _schema_of_call(body.tool_choice, tools)
                return self._generator((), call.allowing(reasons))
        if body.structured_outputs:
            with _about("structured_outputs"):
                choices = (choice.strip() for choice in body.structured_outputs.choice)
                return self._generator(tuple(dict.fromkeys(choices)), None)
        if format.type == "text" or (format.type == "json_object" and self._schema):
            return self._generator(self._choices, self._schema)
        with _about("response_format"):
            if format.type == "json_schema" and not format.json_schema:
                raise UserError("json_schema is missing")
            content = format.json_schema.content if format.json_schema else {"type": "object"}
            calls = [ALLOWS_TOOL_CALLS] if tools else []
            return self._generator((), _as_schema(content).allowing([*reasons, *calls]))

    @property
    def _allows_reasoning(self) -> bool:
        return bool(self._schema and self._schema.content.get(ALLOWS_REASONING))

    def chat_jobs(self, content: bytes) -> tuple[Body, list[Job]]:
        """Returns the validated body of a chat request, and a job for each answer it asks for."""
        body = ChatBody.read(content)
        with _about("tools"):
            tools = _tools(body)
        generator = self._restricted(body, tools)
        with _about("messages"):
            prompt = Prompt(_messages(body, tools), tools)
            ids = generator.encode(prompt)
        jobs = _jobs(body, generator, prompt, ids, _sampling(body, None))
        for job in jobs:
            job.is_forced_call = body.tool_choice not in ("auto", "none")
            job.most_calls = None if body.parallel_tool_calls else 1
        return body, jobs

    def _text_ids(self, prompt: str | list[int]) -> list[int]:
        generator = self._of_texts
        if isinstance(prompt, str):
            ids = generator.encode(Prompt.of(prompt))
            start = text_start_ids(generator.tokenizer)
            # A client that applies the chat template itself has put the start token there already.
            return ids[1:] if start and ids[:2] == start * 2 else ids
        if not prompt or not 0 <= min(prompt) <= max(prompt) < len(generator.tokenizer):
            raise UserError("it is empty, or holds an id that no token has")
        generator.require_room(prompt)
        return prompt

    def text_jobs(self, content: bytes) -> tuple[Body, list[Job]]:
        """Returns the validated body of a request for continuations, and a job for each of them."""
        body = TextBody.read(content)
        if len(body.prompts) * body.n > MOST_ANSWERS:
            raise ApiError(f"A request may ask for {MOST_ANSWERS} answers at most.", param="prompt")
        sampling = _sampling(body, 0 if self._loaded.chat else None)
        jobs = []
        for prompt in body.prompts:
            with _about("prompt"):
                ids = self._text_ids(prompt)
            jobs += _jobs(body, self._of_texts, Prompt.of(""), ids, sampling)
        return body, jobs


def _jobs(
    body: Body, generator: Generator, prompt: Prompt, ids: list[int], sampling: Sampling
) -> list[Job]:
    stops = [] if generator.choices else list(filter(None, body.stop))
    sequences = (generator.new_sequence(ids, sampling, sample + 1) for sample in range(body.n))
    return [
        Job(generator, prompt, sampling, sequence, stops, is_streamed=body.stream)
        for sequence in sequences
    ]
