"""Writes a prompt as the body of a chat request, and reads a `Reply` out of the response."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from runner.data.files.images import Image
from runner.data.rows.row import IMAGES, REASONING, Message, Prompt, parts_of
from runner.data.schemas.answer_json import split_off_reasoning
from runner.data.schemas.json_schema import ALLOWS_REASONING, ALLOWS_TOOL_CALLS, AnswerSchema
from runner.endpoints.connection import CallFailed, Refused
from runner.generation.decoding_settings import Sampling
from runner.generation.replies import Completion, Reply, TokenLogprob, tokens_over

Body = dict[str, Any]
_FENCED = re.compile(r"\s*```(?:json)?\s*(.*?)\s*```\s*", re.DOTALL)
_WORDS_OF_REFUSALS = {
    "max_tokens": ["max_completion_tokens"],
    "logprobs": ["logprobs"],
    "temperature": ["temperature"],
    "seed": ["seed"],
    "strict": ["strict", "response_format"],
}
"""The parameters that a request can do without, each with the words of a server that refuses it."""


def _api_part(part: str | Image) -> Body:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.as_data_url()}}
    return {"type": "text", "text": part}


def _api_messages(messages: list[Message]) -> list[Message]:
    """Returns a conversation in OpenAI's form, in which each tool call and result has an id."""
    converted = []
    unanswered: list[str] = []
    for turn, message in enumerate(messages):
        new = {"role": message["role"], "content": message["content"]}
        if IMAGES in message:
            new["content"] = list(map(_api_part, parts_of(message)))
        if calls := message.get("tool_calls"):
            new["tool_calls"] = [
                {
                    "id": call.get("id") or f"c{turn:05}{number:03}",
                    "type": "function",
                    "function": {
                        "name": call["function"]["name"],
                        "arguments": json.dumps(call["function"].get("arguments") or {}),
                    },
                }
                for number, call in enumerate(calls)
            ]
            unanswered = [call["id"] for call in new["tool_calls"]]
        if message["role"] == "tool":
            next_call = unanswered.pop(0) if unanswered else ""
            new["tool_call_id"] = message.get("tool_call_id") or next_call
        converted.append(new)
    return converted


def _response_format(schema: dict[str, Any]) -> Body:
    named = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def restriction_of(choices: Sequence[str], schema: AnswerSchema | None, is_extended: bool) -> Body:
    """Returns the parameters that keep answers to the choices or the schema.

    OpenAI's API has no parameter for choices, so they become the values of an object's only key.
    `is_extended` says that the server has vLLM's, as the runner's own does.
    """
    if choices and is_extended:
        return {"structured_outputs": {"choice": list(choices)}, "logprobs": True}
    if choices:
        properties = {"answer": {"type": "string", "enum": list(choices)}}
        closed = {"required": ["answer"], "additionalProperties": False}
        as_schema = {"type": "object", "properties": properties, **closed}
        return _response_format(as_schema) | {"logprobs": True}
    if schema:
        own = () if is_extended else (ALLOWS_REASONING, ALLOWS_TOOL_CALLS)
        return _response_format({k: v for k, v in schema.content.items() if k not in own})
    return {}


def body_of(model: str, prompt: Prompt, sampling: Sampling, sample: int) -> Body:
    """Returns the request for a prompt. `sample` numbers the answers to one prompt from 0."""
    body: Body = {
        "model": model,
        "messages": _api_messages(prompt.messages),
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature or 0,
    }
    if prompt.tools:
        body["tools"] = prompt.tools
    if sampling.temperature:
        body["seed"] = sampling.seed + sample
    for name in ("top_p", "top_k", "repetition_penalty"):
        if getattr(sampling, name) != getattr(Sampling, name):
            body[name] = getattr(sampling, name)
    if sampling.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": sampling.top_logprobs}
    return body


def refused_parameter(message: str, body: Body) -> str | None:
    """Returns the parameter of the request that a refusal names, if it can be done without."""
    for name, words in _WORDS_OF_REFUSALS.items():
        if any(word in message.lower() for word in words) and without(body, [name]) != body:
            return name
    return None


def without(body: Body, refused: Collection[str]) -> Body:
    """Returns the request without these parameters, or with `max_tokens` under its newer name."""
    dropped = {*refused, "top_logprobs"} if "logprobs" in refused else refused
    changed = {name: value for name, value in body.items() if name not in dropped}
    if "max_tokens" in refused and "max_tokens" in body:
        changed["max_completion_tokens"] = body["max_tokens"]
    if "strict" in refused and (format := body.get("response_format")):
        lenient = format["json_schema"] | {"strict": False}
        changed["response_format"] = format | {"json_schema": lenient}
    return changed


def _with_logprob(token: dict[str, Any]) -> tuple[bytes, float]:
    spelling = bytes(token["bytes"]) if token.get("bytes") else token["token"].encode()
    return spelling, float(token["logprob"])


def _logprobs_in(choice: dict[str, Any]) -> list[TokenLogprob]:
    """Returns a response's log-probabilities, or none if it lacks them or has another form."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        return [
            TokenLogprob(
                *_with_logprob(token), [*map(_with_logprob, token.get("top_logprobs") or [])]
            )
            for token in choice["logprobs"]["content"]
        ]
    return []


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = call["function"].get("arguments") or {}
    with suppress(ValueError, TypeError):  # A model's malformed arguments stay as it wrote them.
        arguments = json.loads(arguments)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _reply_in(message: dict[str, Any]) -> Reply:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    in_tags, content = split_off_reasoning(content)
    reasoning = message.get(REASONING) or message.get("reasoning")
    reasoning = (reasoning or re.sub("</?think>", "", in_tags)).strip()
    calls = list(map(_tool_call, message.get("tool_calls") or []))
    text = f"<think>\n{reasoning}\n</think>\n\n{content}" if reasoning else content
    for call in calls:
        text += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
    return Reply(text, content, reasoning or None, calls)


def _as_choice(completion: Completion, choices: Sequence[str]) -> Reply:
    """Returns the reply as the choice that it names, or unchanged if it names none."""
    answer = completion.reply.content.strip()
    if answer not in choices:
        with suppress(ValueError, LookupError, TypeError):
            answer = str(json.loads(answer)["answer"])
    if answer not in choices:
        return completion.reply
    tokens = completion.logprobs
    if answer != completion.reply.content.strip():
        spelt = json.dumps(answer, ensure_ascii=False)[1:-1].encode()
        start = b"".join(token.spelling for token in tokens).rfind(spelt)
        tokens = tokens_over(tokens, start, start + len(spelt)) if start >= 0 else []
    logprob = min(0, sum(token.logprob for token in tokens))
    return Reply(answer, answer, confidence=math.exp(logprob) if tokens else None)


def completion_in(response: Any, choices: Sequence[str], wants_json: bool) -> Completion:
    """Reads a chat response, and raises `CallFailed` if it holds no answer."""
    try:
        choice = response["choices"][0]
        reply = _reply_in(choice["message"])
    except (LookupError, TypeError, AttributeError):
        raise CallFailed("the reply holds no message") from None
    ending = choice.get("finish_reason")
    if ending == "content_filter":
        raise Refused("the endpoint's content filter stopped the reply")
    if choice["message"].get("refusal") and not reply.prediction:
        raise Refused("the model refused to answer")
    if ending == "length" and not reply.prediction:
        raise Refused("the reply reached max_new_tokens before any answer; allow more")
    if not reply.prediction:
        raise CallFailed("the reply is empty")
    if (wants_json or choices) and (fenced := _FENCED.fullmatch(reply.content)):
        reply = replace(reply, content=fenced[1])
    completion = Completion(reply, _logprobs_in(choice), ending == "length")
    return completion._replace(reply=_as_choice(completion, choices)) if choices else completion
