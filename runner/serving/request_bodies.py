"""Validates the bodies of requests. A field that would have no effect is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from runner.config.scores import MOST_CHOICES
from runner.errors import did_you_mean
from runner.serving.api_errors import ApiError

MOST_ANSWERS = 64
"""The most answers that one request may ask for, over all its prompts."""
_MOST_STOPS = 16
# These fields only label a request for OpenAI's own records.
_LABELS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# Many clients always send these fields. Only the values that change nothing are accepted.
_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "echo": False,
            "suffix": "", "best_of": 1, "modalities": ["text"]}  # fmt: skip
_Stop = Annotated[str, Field(max_length=200)]
_TokenLimit = Annotated[int, Field(ge=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Part):
    include_usage: bool | None = None


class NamedSchema(_Part):
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(_Part):
    """The choices for an answer, in vLLM's extension of the API."""

    model_config = ConfigDict(extra="forbid")
    choice: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1000)]],
        Field(min_length=1, max_length=MOST_CHOICES),
    ]


class Body(_Part):
    """The fields that both kinds of request have. A null counts as a field that is left out."""

    model_config = ConfigDict(extra="forbid")
    model: str = ""
    max_tokens: _TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stop: Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ApiError("The body is no JSON object.")
        kept = {k: v for k, v in fields.items() if v is not None and k not in _LABELS}
        for name, neutral in _NEUTRAL.items():
            if kept.pop(name, neutral) != neutral:
                raise ApiError(f"{name} is not supported.", 400, name, "unsupported_parameter")
        if isinstance(kept.get("stop"), str):
            kept["stop"] = [kept["stop"]]
        return kept

    @classmethod
    def read(cls, content: bytes) -> Self:
        """Returns the validated body, or raises an `ApiError` that names the first fault."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        if not fault["loc"]:
            raise ApiError(f"The body cannot be read: {fault['msg']}.")
        name = str(fault["loc"][0])[:80]
        place = ".".join(map(str, fault["loc"]))[:120]
        if fault["type"] == "extra_forbidden":
            hint = did_you_mean(name, cls.model_fields) if place == name else ""
            raise ApiError(f"{place} is not supported.{hint}", 400, name, "unknown_parameter")
        raise ApiError(f"{place}: {fault['msg']}.", 400, name)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many alternatives to list for each token, or None without log-probabilities."""
        raise NotImplementedError


class ChatBody(Body):
    """A request to `/v1/chat/completions`."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: _TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


class TextBody(Body):
    """A request to `/v1/completions`."""

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: _Alternatives | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts, each a text or a list of token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt
