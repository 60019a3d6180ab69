"""JSON Lines, and JSON documents that hold their rows inside one object."""

import json
from pathlib import Path

import pandas as pd
import pytest

from runner.config.sources import Source
from runner.errors import UserError
from runner.series.reader import read_series

from support import tiny
from support.data_files import ROWS, jsonl, read, read_as_dicts

FRAME = pd.DataFrame(ROWS)


def test_invalid_json_names_its_line_and_the_rest_is_read(here):
    rows = read("a.jsonl", jsonl({"text": "x"}) * 16 + '{"text": \n' + jsonl({"text": "y"}))
    assert (rows[16].source, rows[17].text) == ("a.jsonl:17", "y")
    assert "not valid JSON" in rows[16].reason


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "orient", ["columns", "index", "split", "table", "list", "data", "examples"]
)
def test_json_that_holds_its_rows_inside(here, orient, indent):
    own = {"list": FRAME.to_dict("list"), "data": {"version": "1", "data": ROWS}}
    whole = (own | {"examples": {"examples": ROWS}}).get(orient)
    Path("r.json").write_text(
        json.dumps(whole or json.loads(FRAME.to_json(orient=orient)), indent=indent)
    )
    assert read_as_dicts("r.json") == ROWS


def test_an_object_that_is_one_row_stays_one(here):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tools = [{"name": "f", "parameters": {}}]
    for row in (
        {"messages": turns, "tools": tools},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"prompt": "a", "completion": "b", "sources": [{"url": "c"}]},
        {"messages": [turns]},
        {"conversations": [{"messages": turns}]},
    ):
        assert read_as_dicts(tiny.write_rows("r.json", [row])) == [
            {"prompt": "a", "completion": "b"}
        ]
    (series,) = read_series(Source(path=tiny.write_rows("s.json", [{"values": [1, 2, 3]}])))
    assert series.values == [1, 2, 3]
    tiny.write_rows("r.json", [{"train": ROWS[:7], "test": ROWS[7:]}])
    assert read_as_dicts("r.json", notes := []) == ROWS[:7]
    assert ("not those under 'test'" in notes[0], read_as_dicts("r.json", split="test")) == (
        True,
        ROWS[7:],
    )
    with pytest.raises(UserError, match="columns of 1 and of 2 values"):
        read_as_dicts(tiny.write_rows("r.json", [{"prompt": ["a", "b"], "completion": ["c"]}]))
