"""Has a model behind an endpoint answer many prompts, and keeps each answer that was paid for."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from runner.data.rows.row import Prompt
from runner.data.schemas.json_schema import AnswerSchema
from runner.endpoints.chat_bodies import (
    Body,
    body_of,
    completion_in,
    refused_parameter,
    restriction_of,
    without,
)
from runner.endpoints.concurrent_calls import ConcurrentCalls
from runner.endpoints.connection import CallFailed, Connection, Refused
from runner.errors import RunFailed
from runner.generation.decoding_settings import Sampling
from runner.generation.replies import Completion
from runner.generation.row_progress import RowProgress
from runner.runs.cache import Cache, digest_value
from runner.system.console import count, warn_once

OWNER = "recipe-runner"
"""The `owned_by` of the model that the runner's own server lists."""
_CACHE_KIND = "endpoint"
_MOST_NAMED_ROWS = 20
Check = Callable[[Completion], None]
"""A function that raises `CallFailed` for an answer that cannot be used."""


class RowsFailed(RunFailed):
    """Raised if some rows got no answer. It holds the answers to the others."""

    def __init__(
        self, message: str, completions: Sequence[Completion | None] = (), is_whole: bool = False
    ) -> None:
        super().__init__(message)
        self.completions = completions
        self.is_whole = is_whole
        """Whether every row was tried, and some were answered."""


def _any_answer(completion: Completion) -> None:
    """Is the check that accepts every answer."""


@dataclass(frozen=True)
class EndpointModel:
    """A model behind an OpenAI-compatible API, whose answers keep to any choices or schema."""

    url: str
    name: str
    cache: Cache
    choices: Sequence[str] = ()
    schema: AnswerSchema | None = None

    def require_restricted(self, completion: Completion) -> None:
        """Is the check that refuses an answer outside the choices or the schema."""
        reply = completion.reply
        if self.choices and reply.content not in self.choices:
            raise CallFailed(f"the answer {reply.content!r:.60} is not among data.choices")
        if self.schema and not reply.tool_calls and not self.schema.allows(reply.content):
            if completion.is_cut_off:
                raise Refused("the answer was cut off at max_new_tokens; allow more")
            raise CallFailed(f"the answer {reply.content!r:.60} does not follow the schema")

    def completions(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        title: str = "",
        check: Check = _any_answer,
    ) -> list[Completion]:
        """Returns the answer to each prompt, from the cache where it has one.

        Raises `RowsFailed` if any row keeps failing. `title` labels the progress messages.
        """
        with closing(Connection(self.url)) as connection:
            return _Job(self, connection, check).answers(prompts, sampling, title)


class _Job:
    """The calls for one list of prompts."""

    def __init__(self, model: EndpointModel, connection: Connection, check: Check) -> None:
        self._model = model
        self._connection = connection
        self._check = check
        self._served = self._served_model()
        is_extended = self._served.get("owned_by") in (OWNER, "vllm")
        self._restriction = restriction_of(model.choices, model.schema, is_extended)
        self._refused: set[str] = set()
        self._answers: dict[str, Completion] = {}

    def _served_model(self) -> dict[str, Any]:
        """Returns what the endpoint says of its model now, or else what it said last.

        A server of one model may take any name for it, and later serve another under that name.
        """
        model = self._model
        key = ["served", model.url, model.name]
        remembered = model.cache.read(_CACHE_KIND, key) or {}
        listed = self._connection.models()
        if listed is None:
            return remembered
        named = listed if len(listed) == 1 else [m for m in listed if m.get("id") == model.name]
        served = {
            field: named[0].get(field) for field in ("id", "root", "owned_by", "digest") if named
        }
        if served != remembered:
            model.cache.write(_CACHE_KIND, key, served)
        return served

    def _accept(self, key: str, response: Any) -> None:
        model = self._model
        completion = completion_in(response, model.choices, bool(model.schema))
        self._check(completion)
        self._answers[key] = completion

    def _send(self, body: Body) -> Any:
        """Sends a request, leaving out any optional parameter that the endpoint does not take."""
        refused = set(self._refused)
        while True:
            sent = without(body, refused)
            try:
                response = self._connection.complete(sent)
            except Refused as refusal:
                if not (name := refused_parameter(str(refusal), sent)):
                    raise
                refused.add(name)
            else:
                self._refused |= refused
                return response

    def answers(
        self, prompts: Sequence[Prompt], sampling: Sampling, title: str
    ) -> list[Completion]:
        model = self._model
        keys, bodies = [], {}
        samples = Counter[str]()
        for prompt in prompts:
            digest = digest_value(repr([prompt.messages, prompt.tools]))
            body = body_of(model.name, prompt, sampling, samples[digest]) | self._restriction
            samples[digest] += 1
            # A schema's own text keeps the order of its keys, which a digest would not notice.
            key = digest_value([model.url, self._served, body, model.schema and model.schema.text])
            keys.append(key)
            bodies[key] = body
        for key in bodies:
            with suppress(CallFailed):
                self._accept(key, model.cache.read(_CACHE_KIND, key))
        progress = RowProgress(title, "asking the endpoint for", len(bodies), len(self._answers))

        def call(key: str) -> None:
            response = self._send(bodies[key])
            self._accept(key, response)
            model.cache.write(_CACHE_KIND, key, {"choices": response["choices"][:1]})
            progress.advance(1)

        calls = ConcurrentCalls(model.url, call, has_succeeded=bool(self._answers))
        failures = calls.run([key for key in bodies if key not in self._answers])
        if "temperature" in self._refused:
            warn_once(f"{model.name} takes no temperature, so it sampled as it does by default.")
        if failures:
            raise self._failure(prompts, keys, failures)
        return [self._answers[key] for key in keys]

    def _failure(
        self, prompts: Sequence[Prompt], keys: list[str], failures: dict[str, str]
    ) -> RowsFailed:
        rows = [
            f"{prompt.source or 'the prompt'}: {failures[key]}."
            for prompt, key in zip(prompts, keys, strict=True)
            if key in failures
        ]
        lines = [f"{self._model.name} at {self._model.url} failed on {count(len(rows), 'row')}:"]
        lines += [f"  {row}" for row in rows[:_MOST_NAMED_ROWS]]
        if len(rows) > _MOST_NAMED_ROWS:
            lines.append(f"  and {len(rows) - _MOST_NAMED_ROWS:,} more.")
        completions = [self._answers.get(key) for key in keys]
        untried = completions.count(None) - len(rows)
        if untried:
            lines.append(f"As it kept failing, {count(untried, 'further row')} went unasked.")
        if self._answers:
            lines.append("The other answers are kept, and are not asked for again.")
        return RowsFailed("\n".join(lines), completions, bool(self._answers) and not untried)
