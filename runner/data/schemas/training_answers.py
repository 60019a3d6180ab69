"""Works out a run's schema from `data.schema` and its training rows, and checks their answers."""

from collections.abc import Iterable, Iterator

from runner.config.answer_schema import AUTO, schema_file, schema_text
from runner.config.input_files import schema_setting
from runner.config.schema import Data
from runner.data.rows.row import REASONING, Row
from runner.data.schemas.answer_json import (
    BadAnswer,
    parse_answer,
    split_off_reasoning,
    trained_turns,
)
from runner.data.schemas.inference import Shape
from runner.data.schemas.json_schema import (
    ALLOWS_REASONING,
    ALLOWS_TOOL_CALLS,
    AnswerSchema,
    answer_schema,
)
from runner.errors import UserError, prefix_errors


def given_schema(data: Data) -> AnswerSchema | None:
    """Returns the schema that the recipe or its file holds, or None if there is none or `auto`."""
    text = schema_setting(data)
    if not text or text == AUTO:
        return None
    file = schema_file(data.schema)
    with prefix_errors(f"data.schema: {file}" if file else "data.schema"):
        return answer_schema(text)


def inferred_schema(rows: Iterable[Row], loss_on: str) -> AnswerSchema:
    """Returns the schema of those answers that are JSON."""
    shape = Shape()
    first_fault = ""
    for row in rows:
        for turn in trained_turns(row, loss_on):
            assert row.messages
            try:
                shape.add(parse_answer(split_off_reasoning(row.messages[turn]["content"])[1]))
            except BadAnswer as fault:
                first_fault = first_fault or f" {row.source}: the answer {fault}."
    if not shape.types:
        raise UserError(f"data.schema=auto: no training answer is JSON.{first_fault}")
    with prefix_errors("data.schema=auto"):
        return answer_schema(schema_text(shape.schema()))


def needed_keywords(row: Row, data: Data) -> Iterator[str]:
    """Yields the keywords that let the model write what the row's answers hold besides JSON."""
    for turn in row.answers:
        assert row.messages
        message = row.messages[turn]
        if message.get("tool_calls"):
            yield ALLOWS_TOOL_CALLS
        has_reasoning = message.get(REASONING) or split_off_reasoning(message["content"])[0]
        if has_reasoning and data.reasoning != "drop":
            yield ALLOWS_REASONING


def fault_of(row: Row, schema: AnswerSchema, loss_on: str) -> str | None:
    """Returns why a row cannot be trained under the schema, or None if it can.

    The rejected side of a preference pair is free to break the schema.
    """
    row = schema.with_needed_nulls(row)
    for turn in trained_turns(row, loss_on):
        assert row.messages
        try:
            schema.check(row.messages[turn]["content"])
        except BadAnswer as fault:
            if row.answer_with_nulls not in (None, row.messages[turn]["content"]):
                return f"the answer, without the null keys that Arrow may have added, {fault}"
            if turn == row.answers[-1]:
                return f"the answer {fault}"
            return (
                f"the answer in turn {turn + 1} {fault} (with data.loss_on=last, only the last "
                "answer has to follow data.schema)"
            )
    return None
