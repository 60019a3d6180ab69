"""Writes jobs' answers as OpenAI's responses, whole or as the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.data.rows.row import REASONING
from runner.generation.replies import Reply, TokenLogprob
from runner.serving.jobs import Job
from runner.serving.request_bodies import Body, ChatBody

Json = dict[str, Any]


def _token_json(spelling: bytes, logprob: float) -> Json:
    return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": [*spelling]}


def _chat_logprobs(tokens: list[TokenLogprob]) -> Json:
    content = [
        _token_json(spelling, logprob) | {"top_logprobs": [_token_json(*each) for each in top]}
        for spelling, logprob, top in tokens
    ]
    return {"content": content, "refusal": None}


def _text_logprobs(tokens: list[TokenLogprob], offset: int) -> Json:
    texts = [token.spelling.decode(errors="replace") for token in tokens]
    offsets = []
    for text in texts:
        offsets.append(offset)
        offset += len(text)
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            # Parts of characters have the same text, and the likeliest of them is kept.
            {spelling.decode(errors="replace"): value for spelling, value in reversed(token.top)}
            for token in tokens
        ],
        "text_offset": offsets,
    }


def _tool_calls(reply: Reply) -> list[Json]:
    calls = []
    for call in reply.tool_calls:
        arguments = call["function"].get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": str(call["function"]["name"]), "arguments": arguments}
        calls.append({"id": call["id"], "type": "function", "function": function})
    return calls


def _rest(whole: str, sent: str) -> str:
    """Returns what follows the text that was sent. A reply with tool calls has been stripped."""
    return whole[len(sent if whole.startswith(sent) else sent.lstrip()) :]


@dataclass
class _Sent:
    """What a stream has sent of one answer."""

    tokens: int = 0
    content: str = ""
    reasoning: str = ""
    has_begun: bool = False
    has_ended: bool = False


@dataclass
class Answering:
    """The response to one request, which has a choice for each job."""

    body: Body
    jobs: list[Job]
    model: str
    fingerprint: str
    _id: str = field(default_factory=lambda: secrets.token_hex(12))
    _created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self._is_chat = isinstance(self.body, ChatBody)
        self._sent = [_Sent() for _ in self.jobs]

    @property
    def is_sent(self) -> bool:
        """Whether the stream has sent the end of every answer."""
        return all(sent.has_ended for sent in self._sent)

    def _with(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.body.stream else "chat.completion"
        return {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{self._id}",
            "object": kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "choices": choices,
        }

    def with_usage(self, choices: list[Json]) -> Json:
        prompt = sum(len(job.sequence.prompt) for job in self.jobs[:: self.body.n])
        completion = sum(len(job.sequence.written) for job in self.jobs)
        usage = {"prompt_tokens": prompt, "completion_tokens": completion}
        return self._with(choices) | {"usage": usage | {"total_tokens": prompt + completion}}

    def _choice(self, index: int, message: Json, places: range, is_last: bool) -> Json:
        """Returns a choice with a message or a delta, and the log-probabilities of `places`."""
        job = self.jobs[index]
        tokens = job.logprobs(places)
        choice: Json = {"index": index}
        if self._is_chat:
            choice["delta" if self.body.stream else "message"] = message
            choice["logprobs"] = None if tokens is None else _chat_logprobs(tokens)
        else:
            offset = len(self._sent[index].content)
            choice["text"] = message.get("content") or ""
            choice["logprobs"] = None if tokens is None else _text_logprobs(tokens, offset)
        return choice | {"finish_reason": job.finish_reason if is_last else None}

    def whole(self) -> Json:
        """Returns the response once all jobs have finished."""
        choices = []
        for index, job in enumerate(self.jobs):
            reply = job.reply
            message: Json = {"role": "assistant", "content": reply.content}
            if reply.reasoning:
                message[REASONING] = reply.reasoning
            if reply.tool_calls:
                message |= {"content": reply.content or None, "tool_calls": _tool_calls(reply)}
            choices.append(self._choice(index, message, range(len(job.sequence.written)), True))
        return self.with_usage(choices)

    def new_chunks(self) -> Iterator[Json]:
        """Yields a chunk for each answer that has got on since the last call."""
        for index, (job, sent) in enumerate(zip(self.jobs, self._sent, strict=True)):
            # The other thread may write on, so the end is noted before the tokens are counted.
            is_last = job.is_finished
            length = len(job.sequence.written)
            if sent.has_ended or job.error:
                continue
            reply = job.reply if is_last else job.unfinished_reply(length)
            reasoning = _rest(reply.reasoning or "", sent.reasoning)
            content = _rest(reply.content, sent.content)
            if not (content or reasoning or is_last):
                continue
            delta: Json = {} if sent.has_begun else {"role": "assistant"}
            if content or not sent.has_begun:
                delta["content"] = content
            if reasoning:
                delta[REASONING] = reasoning
            if calls := _tool_calls(reply):
                delta["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)]
            yield self._with([self._choice(index, delta, range(sent.tokens, length), is_last)])
            self._sent[index] = _Sent(
                length, sent.content + content, sent.reasoning + reasoning, True, is_last
            )
