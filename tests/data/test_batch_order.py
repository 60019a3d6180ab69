"""Which rows each step gets, and how they are divided among ranks and micro-batches."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.data.batches import Batches, packed_micro_batches, padded_micro_batches, share_of
from runner.data.store import Example, Group

RECIPE = compose([]).recipe


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_has_each_row_once_and_any_step_stands_alone(size, batch_size, seed):
    recipe = RECIPE.replace(seed=seed).replace("train", batch_size=batch_size, epochs=3.0)
    plan = Batches(recipe, [size])
    steps = [plan.rows(step) for step in range(plan.steps)]
    for epoch in np.array_split(np.arange(plan.steps), 3):
        assert sorted(row for step in epoch for row in steps[step]) == list(range(size))
    assert Batches(recipe, [size]).rows(plan.steps - 1) == steps[-1]


def test_weights_set_each_sources_share():
    recipe = compose(["data.train=[{path:a,weight:3},{path:b,weight:1}]", "train.epochs=4"]).recipe
    plan = Batches(recipe, [20, 80])
    sampled = Counter(row for step in range(plan.steps) for row in plan.rows(step))
    assert {sampled[row] for row in range(20)} == {15}
    assert sum(sampled[row] for row in range(20, 100)) == 100
    assert {sampled[row] for row in range(20, 100)} == {1, 2}


@given(
    st.lists(st.integers(2, 50), min_size=1, max_size=12), st.integers(1, 120), st.integers(1, 5)
)
def test_micro_batches_lose_no_row_and_keep_their_limit(lengths, limit, ranks):
    rows = [Group((Example(np.zeros(length), np.zeros(length)),)) for length in lengths]
    shares = [share_of(rows, rank, ranks) for rank in range(ranks)]
    for parts in (shares, packed_micro_batches(rows, limit), padded_micro_batches(rows, limit)):
        assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    assert all(
        len(part) == 1 or sum(map(len, part)) <= limit for part in packed_micro_batches(rows, limit)
    )
    for part in padded_micro_batches(rows, limit):
        assert len(part) == 1 or len(part) * max(map(len, part)) <= limit
    loads = [sum(map(len, share)) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
