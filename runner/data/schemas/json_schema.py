"""Defines `AnswerSchema`, a JSON Schema that is known to be valid and possible to enforce."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from runner.config.answer_schema import schema_text
from runner.data.rows.row import Row
from runner.data.schemas.answer_json import (
    BadAnswer,
    parse_answer,
    split_off_reasoning,
    trained_turns,
)
from runner.data.schemas.spelling import ITEM_SEPARATOR, KEY_SEPARATOR, Pointer, Speller
from runner.errors import UserError, first_line

ALLOWS_REASONING, ALLOWS_TOOL_CALLS = "x-allow-reasoning", "x-allow-tool-calls"
"""Keywords at the top of a schema, which say what else than JSON the model may write."""
_DESCRIBING_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref",
                        "anyOf", "oneOf", "allOf", "additionalProperties", "patternProperties",
                        "required"}  # fmt: skip
# These replace any options that the schema has for llguidance, some of which would ignore keywords.
_GRAMMAR_OPTIONS = {
    "item_separator": ITEM_SEPARATOR,
    "key_separator": KEY_SEPARATOR,
    "whitespace_flexible": False,
}
_LONGEST_MESSAGE = 200


def _described(error: Any) -> str:
    """Returns a validation error's message, with the place of the value that it is about."""
    message = error.message
    if len(message) > _LONGEST_MESSAGE:  # It starts with the value, and ends with the cause.
        message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
    path = ".".join(map(str, error.instance_path))
    return f"at {path:.80}, {message}" if path else message


def grammar_error(matcher: Any) -> str:
    """Returns the error of an llguidance matcher on one line, without its quote of the grammar."""
    reason = re.split(r"\n +\d+ \| |\n<state>|Tokens:", matcher.get_error())[0]
    reason = reason.rpartition("failed to compile JSON schema: ")[2]
    reason = re.sub(r"Enable 'coerce_one_of'.*", "Write anyOf instead", reason)
    return " ".join(reason.split())[:_LONGEST_MESSAGE]


class AnswerSchema:
    """Checks and spells answers by a JSON Schema. Get one from `answer_schema`."""

    def __init__(self, text: str) -> None:
        import jsonschema_rs

        self.text = text
        """The schema as JSON."""
        self.content: dict[str, Any] = json.loads(text)
        if not self.content.keys() & _DESCRIBING_KEYWORDS:
            raise UserError(
                "it has no `type`, `properties` or the like at its top, so it allows any answer. "
                "Give the JSON Schema itself, or use auto to infer one from the answers."
            )
        try:
            # Being offline, the library reads no `$ref` from the network or from another file.
            self._validators = jsonschema_rs.validator_map_for(
                self.content, validate_formats=True, offline=True
            )
        except jsonschema_rs.ValidationError as error:
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing):
                raise UserError(
                    f"a `$ref` or `$schema` points to nothing within the schema, and no other file "
                    f"or address is read. {error.message:.{_LONGEST_MESSAGE}}"
                ) from None
            # The `anyOf` in such a message is the standard's own, which would mislead the user.
            fault = re.sub(r"is not valid under any of .*", "is not allowed", _described(error))
            raise UserError(f"this is no valid JSON Schema: {fault}.") from None
        except ValueError as error:
            raise UserError(f"this is no valid JSON Schema: {first_line(error)}.") from None
        self._validator = self._validators["#"]
        self._speller = Speller(self.content, self._is_valid_at)

    def _is_valid_at(self, pointer: Pointer, value: Any) -> bool:
        validator = self._validators.get(pointer)
        return bool(validator and validator.is_valid(value))

    @property
    def lark(self) -> str:
        """The schema as an expression of llguidance's grammars, which fixes the white space."""
        return f"%json {json.dumps(self.content | {'x-guidance': _GRAMMAR_OPTIONS})}"

    @cached_property
    def _byte_matcher(self) -> Any:
        """The grammar's matcher for a tokenizer of single bytes, which needs no model."""
        from llguidance import LLMatcher, LLTokenizer

        return LLMatcher(LLTokenizer("byte"), f"start: {self.lark}", log_level=0)

    def require_enforceable(self) -> None:
        """Raises if generation cannot be restricted to the schema."""
        if self._byte_matcher.is_error():
            reason = grammar_error(self._byte_matcher)
            raise UserError(f"llguidance cannot restrict answers to this schema: {reason}.")

    def allowing(self, keywords: list[str]) -> "AnswerSchema":
        """Returns the schema with these keywords set to true, unless it sets them itself."""
        added = {keyword: True for keyword in keywords if keyword not in self.content}
        return answer_schema(schema_text(self.content | added))

    def check(self, content: str) -> None:
        """Raises `BadAnswer` unless restricted generation can give an answer, once respelt."""
        value = parse_answer(split_off_reasoning(content)[1])
        if not self._validator.is_valid(value):
            error = next(self._validator.iter_errors(value))
            raise BadAnswer(f"breaks data.schema: {_described(error)}")
        spelt = self._speller.spell(value).encode()
        accepted = self._byte_matcher.validate_tokens(list(spelt))
        if accepted < len(spelt):
            near = spelt[max(accepted - 30, 0) : accepted + 10].decode(errors="ignore")
            raise BadAnswer(f"cannot be generated under data.schema, near {near!r}")

    def allows(self, content: str) -> bool:
        try:
            self.check(content)
        except BadAnswer:
            return False
        return True

    def respell(self, content: str) -> str:
        """Returns an answer as generation would spell it. One that is not JSON stays as it is."""
        reasoning, answer = split_off_reasoning(content)
        with suppress(BadAnswer):
            return reasoning + self._speller.spell(parse_answer(answer))
        return content

    def with_needed_nulls(self, row: Row) -> Row:
        """Returns the row with the null keys of an answer from Arrow, if it needs them."""
        if not (row.messages and row.answer_with_nulls):
            return row
        *before, answer = row.messages
        has_nulls = answer["content"] != row.answer_with_nulls
        if (
            not has_nulls
            or self.allows(answer["content"])
            or not self.allows(row.answer_with_nulls)
        ):
            return row
        return replace(row, messages=[*before, answer | {"content": row.answer_with_nulls}])

    def respell_row(self, row: Row, loss_on: str) -> Row:
        """Returns a copy of the row with its trained answers respelt.

        That includes a rejected answer, so that a preference is never learnt from the spacing.
        """
        if not row.messages:
            return row
        messages = list(self.with_needed_nulls(row).messages or [])
        for turn in trained_turns(row, loss_on):
            messages[turn] = messages[turn] | {"content": self.respell(messages[turn]["content"])}
        rejected = row.rejected and self.respell_row(row.rejected, loss_on)
        return replace(row, messages=messages, rejected=rejected)

    def __reduce__(self) -> tuple[Any, ...]:
        """Sends only the text to another process, because the validators cannot be pickled."""
        return answer_schema, (self.text,)

    def __repr__(self) -> str:
        return f"AnswerSchema({self.text})"


@lru_cache(maxsize=16)
def answer_schema(text: str) -> AnswerSchema:
    """Returns the schema that this JSON text holds, or raises if it is invalid or unenforceable."""
    schema = AnswerSchema(text)
    schema.require_enforceable()
    return schema
