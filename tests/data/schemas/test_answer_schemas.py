"""How `data.schema` is inferred, and how it checks and spells the answers of the data."""

import json
import random
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest

from runner.data.schemas.inference import Shape
from runner.data.schemas.json_schema import ALLOWS_REASONING, ALLOWS_TOOL_CALLS, answer_schema
from runner.errors import UserError

from support.chats import TOOLS, calls, result, says, user
from support.json_schemas import random_schema
from support.scans import scan_of

NUMBER = {"type": "number"}
POINT = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}, "required": ["x"]}
Y_FIRST = {"properties": {"y": NUMBER, "x": NUMBER}}
pytestmark = pytest.mark.usefixtures("here")


def inferred(values):
    shape = Shape()
    for value in values:
        shape.add(value)
    return shape.schema()


def rows_with(*answers):
    return [{"prompt": f"q{index}", "completion": each} for index, each in enumerate(answers)]


def answers_of(scan, held_out=False):
    return [row.messages[-1]["content"] for _, row, side in scan.rows() if side == held_out]


def test_types_and_optional_keys_are_inferred():
    values = [
        {"id": 1, "size": 1, "tags": [], "owner": None},
        {"id": 2, "note": "a", "size": 2.5, "tags": ["a", True], "owner": {"name": "b"}},
    ]
    owner = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    expected = {
        "type": "object",
        "properties": {
            "id": {"type": "integer"},
            "note": {"type": "string"},
            "size": NUMBER,
            "tags": {"type": "array", "items": {"type": ["string", "boolean"]}},
            "owner": {"type": ["object", "null"], **owner, "additionalProperties": False},
        },
        "required": ["id", "size", "tags", "owner"],
        "additionalProperties": False,
    }
    assert json.dumps(inferred(values)) == json.dumps(expected)


def test_the_order_of_keys_follows_most_answers_whatever_the_order_of_rows():
    values = [dict.fromkeys(keys) for keys in ["zb", "ba", "zyb", "ac", "ac", "ca"]]
    for seed in range(5):
        random.Random(seed).shuffle(values)
        assert "".join(inferred(values)["properties"]) == "zybac"


@pytest.mark.parametrize("rows", [10, 2000])
def test_keys_that_are_data_are_left_free(rows):
    values = [{"stock": {f"item {row}": {"count": row}, "pen": {}}} for row in range(rows)]
    stock = inferred(values)["properties"]["stock"]
    count = {"properties": {"count": {"type": "integer"}}, "additionalProperties": False}
    assert stock == {"type": "object", "additionalProperties": {"type": "object", **count}}


@pytest.mark.parametrize("seed", range(40))
def test_any_valid_answer_is_accepted_and_keeps_its_value(seed):
    content, sample = random_schema(random.Random(seed))
    values = [sample() for _ in range(10)]
    for each in (content, inferred(values)):
        schema, independent = answer_schema(json.dumps(each)), jsonschema.Draft202012Validator(each)
        for value in values:
            independent.validate(value)
            text = json.dumps(value, indent=2)
            schema.check(text)
            assert json.loads(schema.respell(text)) == value
            assert schema.respell(schema.respell(text)) == schema.respell(text)


@pytest.mark.parametrize(
    ("content", "answer", "expected"),
    [
        (POINT, '{"z":"\\u00e9\\/",\n"y":2, "x":1.50}', '{"x": 1.5, "y": 2, "z": "é/"}'),
        (POINT, '```json\n{"y":2,"x":1}\n```', '{"x": 1, "y": 2}'),
        (POINT, '<think>{"y"</think>\n{"y":2,"x":1}', '<think>{"y"</think>\n{"x": 1, "y": 2}'),
        ({"allOf": [Y_FIRST, POINT]}, '{"x":1,"y":2}', '{"y": 2, "x": 1}'),
        ({"anyOf": [POINT, Y_FIRST]}, '{"y":2,"x":1}', '{"x": 1, "y": 2}'),
        ({"prefixItems": [Y_FIRST], "items": POINT}, '[{"x":1,"y":2},{"y":2,"x":1}]',
         '[{"y": 2, "x": 1}, {"x": 1, "y": 2}]'),
        ({"patternProperties": {"^p": POINT}}, '{"p":{"y":2,"x":1}}', '{"p": {"x": 1, "y": 2}}'),
        ({"$ref": "#p", "$defs": {"a": {"$anchor": "p", **POINT}}}, '{"y":2,"x":1}',
         '{"x": 1, "y": 2}'),
        ({"type": "integer"}, "1.0e2", "100"),
        ({"type": "number", "minimum": 0}, "1e-7", "0.0000001"),
    ],
)  # fmt: skip
def test_an_answer_is_spelt_as_generation_spells_it(content, answer, expected):
    schema = answer_schema(json.dumps(content))
    schema.check(answer)
    assert schema.respell(answer) == expected


@pytest.mark.parametrize("number", ["0.12345678901234567890123", "1e400", "-1e-400", "9" * 30])
def test_a_number_that_no_float_holds_keeps_its_value(number):
    schema = answer_schema(json.dumps(NUMBER))
    schema.check(number)
    assert Decimal(schema.respell(number)) == Decimal(number)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ('{"y": 1}', 'breaks data.schema: "x" is a required property'),
        ('{"x": "1"}', 'breaks data.schema: at x, "1" is not of type "number"'),
        ("{'x': 1}", "is not JSON, near"),
        ('{"x": NaN}', "holds NaN"),
        ('{"x": 1, "x": 2}', "has the key 'x' twice"),
        ('{"x": 1, "z": "\\ud800"}', "holds half of a surrogate pair"),
        ("[" * 50 + "]" * 50, "nests objects and lists more than 40 deep"),
    ],
)
def test_a_training_answer_that_breaks_the_schema_is_named_or_dropped(answer, cause):
    rows = rows_with('{"x":1}', answer, '{"x":3}')
    with pytest.raises(UserError) as error:
        scan_of(rows, schema=POINT, holdout=0.0)
    assert f"split.jsonl:2: the answer {cause}" in str(error.value)
    scan = scan_of(rows, schema=POINT, holdout=0.0, bad_rows="drop")
    assert answers_of(scan) == ['{"x": 1}', '{"x": 3}']
    assert (scan.bad_rows, sum(scan.formats.values()), scan.not_sampled) == (1, 2, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"type": "objec"}, 'no valid JSON Schema: at type, "objec" is not allowed'),
        ({"name": "string"}, "allows any answer"),
        ({"type": "array", "uniqueItems": True}, r'cannot restrict .*\["uniqueItems"\]\.$'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/gone"}, "points to nothing within the schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_file(content, cause):
    Path("shape.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=rf"data\.schema: .*shape\.json: .*{cause}"):
        scan_of(rows_with("[]"), schema="shape.json")


def test_a_syntax_error_in_a_schema_file_is_named_with_its_line():
    Path("shape.json").write_text('{\n  // The answer\n  "type": "array"\n}')
    with pytest.raises(UserError, match=r"shape\.json:2: not valid JSON"):
        scan_of(rows_with("[]"), schema="shape.json")


def test_a_reference_to_another_file_is_not_read(here):
    (here / "point.json").write_text(json.dumps(POINT))
    for reference in ("point.json", (here / "point.json").as_uri()):
        with pytest.raises(UserError, match="no other file or address is read"):
            scan_of(rows_with('{"x": 1}'), schema={"$ref": reference})


def test_auto_sees_all_training_answers_and_no_held_out_one():
    rows = rows_with(*(f'{{"n":{index}}}' for index in range(20)))
    plain = scan_of(rows, holdout=0.2)
    assert scan_of(rows, holdout=0.2, schema="auto").held_out_hash == plain.held_out_hash

    Path("test.jsonl").write_text(json.dumps({"prompt": "q", "completion": '{"new":1,"n":2}'}))
    rows += rows_with('{"n": 1, "rare": true}')
    for max_rows in (None, 2):
        scan = scan_of(rows, eval="test.jsonl", schema="auto", max_rows=max_rows)
        assert list(scan.schema.content["properties"]) == ["n", "rare"]
        assert answers_of(scan, held_out=True) == ['{"n": 2, "new": 1}']


def test_auto_needs_an_answer_that_is_json():
    with pytest.raises(UserError, match=r"no training answer is JSON\. .*split\.jsonl:1"):
        scan_of(rows_with("a fox"), schema="auto", holdout=0.0)


def test_every_trained_turn_follows_the_schema_unless_it_calls_a_tool():
    turns = [user("a"), calls("barn"), result("found"), says('{"x":1}', "hmm")]
    scan = scan_of([{"messages": turns, "tools": TOOLS}], schema=POINT, holdout=0.0)
    assert scan.schema.content == POINT | {ALLOWS_REASONING: True, ALLOWS_TOOL_CALLS: True}

    rows = [{"messages": [user("a"), says("Which one?"), user("b"), says('{"x":1}')]}]
    with pytest.raises(UserError, match=r"the answer in turn 2 is not JSON.*data\.loss_on=last"):
        scan_of(rows, schema=POINT, holdout=0.0)
    scan = scan_of(rows, schema=POINT, holdout=0.0, loss_on="last")
    assert (answers_of(scan), scan.schema.content) == (['{"x": 1}'], POINT)


def test_a_rejected_answer_may_break_the_schema():
    rejected = ["no idea", '{"y":2,"x":"one"}']
    rows = [{"prompt": each, "chosen": '{"y":2,"x":1}', "rejected": each} for each in rejected]
    scan = scan_of(rows, "dpo", schema=POINT, holdout=0.0)
    assert answers_of(scan) == ['{"x": 1, "y": 2}'] * 2
    found = [row.rejected.messages[-1]["content"] for _, row, _ in scan.rows()]
    assert found == ["no idea", '{"x": "one", "y": 2}']
