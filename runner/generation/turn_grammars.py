"""Writes the grammars of a whole turn of the assistant, whose answer follows `data.schema`.

A chat template may put text around an answer, such as an empty think block. That text is found by
tokenizing short conversations as training would, so the grammars allow exactly what was trained.
"""

import json

from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data
from runner.data.encoder import Encoder
from runner.data.files.records import BadRow
from runner.data.renderer import (
    ANSWER,
    QUESTION,
    THOUGHT,
    TOOL,
    Template,
    assistant_turn,
    tool_call_turn,
)
from runner.data.rows.row import REASONING, Message, Row, Tools
from runner.data.schemas.json_schema import ALLOWS_REASONING, ALLOWS_TOOL_CALLS, AnswerSchema
from runner.errors import UserError

_ANY_TEXT = "/(?s:.*)/"
_A_LITTLE_SPACE = r"/[ \n]{0,4}/"


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""


def _grammar(opening: str, rest: str) -> str:
    """Returns the grammar of a turn's opening text, which the rules in `rest` continue.

    Any text may stand where the opening has the marker of reasoning. The white space around its
    tags may vary, as it does in data that holds the tags itself.
    """
    # llguidance would force its own tokenization of a key, which may not be the trained one.
    options = '%llguidance {"no_forcing": true}'
    if THOUGHT not in opening:
        return f"{options}\nstart: {_literal(opening)} {rest}"
    start_tag, end_tag = (_literal(tag.strip()) for tag in opening.split(THOUGHT, 1))
    reasoning = f"reasoning[lazy]: {_A_LITTLE_SPACE} {start_tag} {_ANY_TEXT} {end_tag}"
    return f"{options}\n{reasoning}\nstart: reasoning {_A_LITTLE_SPACE} {rest}"


def _rest_of_call(opening: str, answer_openings: list[str]) -> str:
    """Returns the rules for a tool call after its opening: any text that does not open an answer.

    Some templates address the user in the place where a call names its tool.
    """
    conditions = [_ANY_TEXT]
    for other in answer_openings:
        if other.startswith(opening) and (more := other[len(opening) :].partition(THOUGHT)[0]):
            conditions.append(f"~({_literal(more)} {_ANY_TEXT})")
    return f"CALL\nCALL: {' & '.join(conditions)}"


def turn_grammars(
    schema: AnswerSchema, tokenizer: PreTrainedTokenizerFast, bytes_of: list[bytes]
) -> list[str]:
    """Returns a grammar in llguidance's Lark for each form that a turn may take.

    They are not joined into one, because llguidance's lexer never backtracks, and a tool call may
    start like an answer. `bytes_of` has each token's bytes.
    """
    encoder = Encoder(tokenizer, Data.model_construct(train=[]), 1 << 30, True)

    def trained_text(turn: Message, tools: Tools = None) -> str:
        """Returns a turn's trained text without its stop token, or "" if it cannot be trained."""
        (row,) = encoder.encode([Row("", "messages", messages=[QUESTION, turn], tools=tools)])
        if isinstance(row, BadRow):
            return ""
        example = row.examples[-1]
        tokens = example.ids[slice(*example.trained[-1])][:-1]
        return b"".join(bytes_of[token] for token in tokens).decode(errors="replace")

    def openings(turn: Message, marker: str, tools: Tools = None) -> list[str]:
        """Returns the text before a turn's marker, without reasoning and with it if allowed."""
        turns = [turn]
        if schema.content.get(ALLOWS_REASONING):
            turns.append(turn | {REASONING: THOUGHT})
        parts = [trained_text(each, tools).partition(marker) for each in turns]
        return list(dict.fromkeys(opening for opening, found, _ in parts if found))

    of_answers = openings(assistant_turn(ANSWER), ANSWER)
    if not of_answers:
        raise UserError("data.schema: this tokenizer does not give back an answer as it was given.")
    closing = _literal(trained_text(assistant_turn(ANSWER)).rpartition(ANSWER)[2])
    grammars = [_grammar(opening, f"{schema.lark} {closing}") for opening in of_answers]
    if schema.content.get(ALLOWS_TOOL_CALLS):
        of_calls = openings(tool_call_turn(1), TOOL, Template(tokenizer).probe_tools)
        grammars += [_grammar(opening, _rest_of_call(opening, of_answers)) for opening in of_calls]
    return grammars
