"""`json_f1` against counts by hand and by brute force."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.scoring.intervals import interval, p_value, score
from runner.scoring.json_fields import FieldCounts, path_text
from runner.scoring.metrics import metric_named

from support.metric_rows import row_scores_for, rows_for

JSON_F1 = metric_named("json_f1")
LEAVES = st.sampled_from([1, 1.0, 2, True, "1", "x", None])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=10,
)


def flat(value, path=()):
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, child in children for leaf in flat(child, (*path, key))}
    return {(path, json.dumps(float(value) if type(value) is int else value))}


def best_matches(answer, reference):
    """Tries every order of every list."""
    if isinstance(answer, dict) and isinstance(reference, dict):
        return sum(best_matches(answer[key], reference[key]) for key in answer if key in reference)
    if isinstance(answer, list) and isinstance(reference, list):
        short, long = sorted([answer, reference], key=len)
        return max(sum(map(best_matches, short, order)) for order in itertools.permutations(long))
    return len(flat(answer) & flat(reference))


@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=4))
def test_the_score_pools_the_fields_of_all_rows(pairs):
    texts = [(json.dumps(said), json.dumps(wanted)) for said, wanted in pairs]
    fields = sum(len(flat(said)) + len(flat(wanted)) for said, wanted in pairs) or 1
    in_any_order = sum(itertools.starmap(best_matches, pairs))
    assert score(JSON_F1, rows_for("json_f1", texts)) == 2 * in_any_order / fields
    by_index = sum(len(flat(said) & flat(wanted)) for said, wanted in pairs)
    ordered = {"name": "json_f1", "args": {"ordered_lists": True}}
    assert score(JSON_F1, rows_for(ordered, texts)) == 2 * by_index / fields


@pytest.mark.parametrize(
    ("answer", "reference", "sums", "own"),
    [
        ('{"b": 2, "a": 1.0}', '{"a": 1, "b": 2}', [4, 4], 1),
        ('{"a": true, "b": "1"}', '{"a": 1, "b": 1}', [0, 4], 0),
        ('{"a": ["y", "x", "x"]}', '{"a": ["x", "y"]}', [4, 5], 0.8),
        ('{"a": ["x"]}', '{"a": "x"}', [0, 2], 0),
        (
            '[{"a": 1, "b": 4}, {"a": 3, "b": 2}]',
            '[{"a": 1, "b": 2}, {"a": 3, "b": 4}]',
            [4, 8],
            0.5,
        ),
        ('{"a.b": 1}', '{"a": {"b": 1}}', [0, 2], 0),
        ('{"a": 1}', '{"a": 1, "b": null}', [2, 3], 2 / 3),
        ('{"a": 2, "a": 1, "a": 1}', '{"a": 1}', [2, 2], 1),
        ('{"a": 1, "b": {}, "c": []}', '{"a": 1}', [2, 2], 1),
        ("{}", "{}", [0, 0], 1),
        ("no JSON", "{}", [0, 0], 0),
        ('{"a": 1, "b": ', '{"a": 1, "b": 2}', [0, 2], 0),
        ('{"a": NaN}', '{"a": 1}', [0, 1], 0),
        ("[" * 500 + "]" * 500, "[1]", [0, 1], 0),
        ("[" * 100_000, "[1]", [0, 1], 0),
        ("[" * 100 + "1" + "]" * 100, "[" * 100 + "1, 2" + "]" * 100, [2, 3], 2 / 3),
    ],
    ids=lambda value: str(value)[:20],
)
def test_known_counts(answer, reference, sums, own):
    assert row_scores_for("json_f1", [(answer, reference)]) == [(own, sums, None)]


def test_nulls_can_count_as_absent():
    entry = {"name": "json_f1", "args": {"ignore_null": True}}
    assert rows_for(entry, [('{"a": null, "b": null, "c": 1}', '{"a": null, "c": 1}')]) == [[2, 2]]


def test_counts_are_kept_for_each_path():
    counts = FieldCounts()
    counts.add('{"a": [{"n": 1}, {"n": 5}], "x.y": 1}', '{"a": [{"n": 2}, {"n": 1}, {"n": 3}]}')
    counts.add("7", "7")
    by_text = {
        path_text(path): (counts.matched[path], counts.predicted[path], counts.expected[path])
        for path in counts.predicted
    }
    assert by_text == {"a[].n": (1, 2, 3), '"x.y"': (0, 1, 0), "(the whole answer)": (1, 1, 1)}


def test_a_row_without_fields_counts_only_when_one_model_invents_some():
    rows = [[2 * (n % 3), 4 + n % 2] for n in range(30)]
    assert interval(JSON_F1, rows + [[0, 0]] * 30) == interval(JSON_F1, rows)
    assert interval(JSON_F1, [[0, 0]] * 30) is None
    assert p_value(JSON_F1, [rows + [[0, 0]] * 10], [rows + [[0, 3]] * 10]) == 2 / 2**10
