"""Conversations, tool definitions and tool calls in their common spellings."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows

from support import tiny
from support.chats import TOOLS, says, user
from support.data_files import ANSWER, USER, jsonl, read


def test_openai_and_sharegpt_tool_calls_give_the_same_messages(here):
    call = {"name": "add", "arguments": {"x": 1}}
    expected = [
        {"role": "system", "content": "s"},
        USER,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "2"},
        ANSWER,
    ]
    openai = [
        {"role": "developer", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}]},
        *expected[3:],
    ]
    turns = {"system": "s", "human": "q", "function_call": json.dumps(call), "observation": "2"}
    sharegpt = [{"from": role, "value": text} for role, text in (turns | {"gpt": "a"}).items()]
    for fields in [{"messages": openai}, {"conversations": sharegpt}]:
        [row] = read("a.jsonl", jsonl(fields | {"tools": '[{"name": "add"}]'}))
        assert (row.messages, row.tools) == (
            expected,
            [{"type": "function", "function": {"name": "add"}}],
        )


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER, ANSWER | {"content": None}], "turn 2: the assistant's content is null"),
        ([USER, ANSWER | {"content": " "}], "is empty"),
        ([USER, ANSWER | {"content": "\ud83d"}], "lone surrogate"),
        ([USER, ANSWER | {"content": [{"type": "image_url"}]}], "not text"),
        ([USER, ANSWER | {"weight": 0.5}], "`weight`"),
        ([USER, ANSWER | {"tool_calls": [{"name": "f", "arguments": "{"}]}], "not valid JSON"),
        ([USER, USER, ANSWER], "two user turns in a row"),
        ([USER, {"from": "narrator", "value": "x"}], "'narrator' is unknown"),
        ([USER, {"role": "tool", "content": "x"}, ANSWER], "follows no assistant"),
        ([USER, ANSWER, USER], "ends with a user turn"),
        ([], "no user turn"),
        (None, "is null"),
    ],
)
def test_a_bad_conversation_is_reported_by_line(here, messages, reason):
    [row] = read("a.jsonl", "\n" + json.dumps({"messages": messages}))
    assert row.source == "a.jsonl:2"
    assert reason in row.reason


def test_a_call_has_only_its_own_arguments(here):
    def row(name, arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        parameters = {"properties": {key: {"type": "string"} for key in arguments}}
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
        return {"messages": [user("go"), says("") | {"tool_calls": [call]}], "tools": tools}

    rows = [row("seek", {"place": "barn"}), row("dim", {"level": "low"})]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), "calls.parquet")
    tiny.write_rows("exported.jsonl", table.to_pylist())
    clean = list(read_rows(Source(path=str(tiny.write_rows("clean.jsonl", rows)))))
    for file in ("calls.parquet", "exported.jsonl"):
        found = [(each.messages, each.tools) for each in read_rows(Source(path=file))]
        assert found == [(each.messages, each.tools) for each in clean]
    (meant,) = read_rows(Source(path=str(tiny.write_rows("null.jsonl", [row("f", {"a": None})]))))
    assert meant.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": None}


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_call_keeps_its_arguments_and_its_reasoning(here, key):
    call = says("", "Hm.") | {"tool_calls": [{"name": "seek", key: {"place": "barn"}}]}
    file = tiny.write_rows("call.jsonl", [{"messages": [user("a"), says("I look."), call]}])
    (row,) = read_rows(Source(path=str(file)))
    whole = {"type": "function", "function": {"name": "seek", "arguments": {"place": "barn"}}}
    assert row.messages[1] == says("I look.", "Hm.") | {"tool_calls": [whole]}


def test_older_spellings_of_tools_are_normalised(here):
    bare = TOOLS[0]["function"]
    renamed = {"input_schema" if key == "parameters" else key: bare[key] for key in bare}
    spellings = [{"tools": [bare]}, {"functions": json.dumps([bare])}, {"tools": [renamed]}]
    for spelling in [*spellings, {"tools": [json.dumps(TOOLS[0])]}]:
        file = tiny.write_rows("tools.jsonl", [{"messages": [USER, ANSWER]} | spelling])
        assert [row.tools for row in read_rows(Source(path=str(file)))] == [TOOLS]
