"""`data.max_rows` samples the training rows."""

import random
from collections import Counter
from pathlib import Path

import pytest

from runner import api
from runner.errors import UserError

from support import tiny
from support.scans import scan_of, sides_of

SHARES = {"common": 600, "middling": 300, "rare": 90, "hardly any": 10}
LABELS = Counter(SHARES).elements()
ROWS = [{"prompt": f"q{n}", "completion": label, "n": n} for n, label in enumerate(LABELS)]


def numbers(rows):
    return {row["n"] for row in rows}


@pytest.mark.parametrize("seed", range(3))
def test_samples_are_nested_keep_the_shares_and_leave_the_held_out_rows(here, seed):
    everything, held_out = sides_of(scan_of(ROWS, split_seed=seed))
    totals = Counter(row["completion"] for row in everything)
    smaller = set()
    for size in (1, 10, 50, 333, 899, 900, 5000):
        sample, same_held_out = sides_of(scan_of(ROWS, split_seed=seed, max_rows=size))
        assert (len(sample), same_held_out) == (min(size, 900), held_out)
        assert smaller <= numbers(sample) <= numbers(everything)
        found = Counter(row["completion"] for row in sample)
        assert all(abs(found[label] - totals[label] * len(sample) / 900) < 2 for label in totals)
        smaller = numbers(sample)


def test_the_sample_follows_split_seed_and_not_the_order_of_the_file(here):
    tiny.write_rows("test.jsonl", [{"prompt": "other", "completion": "rare"}])

    def sample(rows, **keys):
        return numbers(sides_of(scan_of(rows, max_rows=100, eval="test.jsonl", **keys))[0])

    assert sample(ROWS) == sample(random.Random(0).sample(ROWS, 1000)) != sample(ROWS, split_seed=1)


def test_free_text_is_sampled_evenly_beside_a_frequent_answer(here):
    rows = [row | {"completion": f"a{row['n']}"} if row["n"] >= 100 else row for row in ROWS]
    sample, _ = sides_of(scan_of(rows, holdout=0.0, max_rows=200))
    assert sum(row["n"] < 100 for row in sample) == pytest.approx(20, abs=1)
    assert sum(row["n"] >= 550 for row in sample) == pytest.approx(90, abs=20)


def test_dropped_rows_do_not_shift_the_sample(here):
    with_bad_rows = [each for row in ROWS for each in (row, {"prompt": "q", "completion": ""})]
    expected = sides_of(scan_of(ROWS, max_rows=30))
    assert sides_of(scan_of(with_bad_rows, max_rows=30, bad_rows="drop")) == expected


def test_only_the_sample_is_tokenized_and_the_choices_stay_whole(basics):
    tiny.write_rows("rows.jsonl", ROWS)
    tiny.write_rows("test.jsonl", ROWS[:40])
    sampled = ["data.max_rows=2", "data.choices=auto", "data.also_eval.more=test.jsonl"]
    found = api.check(None, [*basics, *sampled])
    assert (found.train_examples, found.eval_examples, found.also_eval["more"].rows) == (2, 200, 40)
    assert found.choices == sorted(SHARES)


def test_too_small_a_sample_for_the_weighted_sources_names_max_rows(here):
    tiny.write_rows("more.jsonl", tiny.CONVERSATIONS)
    sources = [{"path": path, "weight": 1} for path in ("split.jsonl", "more.jsonl")]
    with pytest.raises(UserError, match=r"data\.max_rows=1 is too few"):
        scan_of(ROWS, train=sources, max_rows=1)
    assert scan_of(ROWS, train=sources, max_rows=2).training_rows == 2


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["data.max_rows=20", "data.max_held_out=5"], None),
        (["data.max_rows=21"], "data.max_rows=21 has no effect, as the data has only 20 training"),
        (["data.train=one.txt", "data.max_length=16", "data.max_rows=5"], "before they are split"),
        (["data.eval=rows.jsonl", "data.max_held_out=5"], "data.max_held_out has no effect"),
        (["data.holdout=0", "data.max_held_out=5"], "data.max_held_out has no effect"),
    ],
)
def test_a_limit_without_effect_is_named(cli, basics, settings, warning):
    Path("one.txt").write_text("the red fox " * 100)
    printed = cli("check", *basics, *settings).err
    assert warning in printed if warning else "no effect" not in printed
