"""Rows are padded to a few lengths, at a bounded cost in memory."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.model.length_buckets import bucket_rows


@given(st.lists(st.integers(1, 40) | st.integers(1, 4096), min_size=1, max_size=64))
def test_each_row_starts_a_padded_row_and_the_padding_is_bounded(lengths):
    buckets = bucket_rows(lengths)
    assert (buckets.sources[buckets.places] == np.arange(sum(lengths))).all()
    room = dict(zip(np.cumsum([0, *buckets.lengths]), buckets.lengths, strict=False))
    for places in np.split(buckets.places, np.cumsum(lengths)[:-1]):
        assert len(places) <= room.pop(places[0])
        assert (np.diff(places) == 1).all()
    calls = len(set(buckets.lengths))
    assert calls <= 1 + math.log(max(lengths) / min(lengths), 1.25)
    assert sum(buckets.lengths) <= 1.25 * sum(lengths) + 256 * calls


def test_short_chats_of_32_lengths_take_3_calls():
    assert len(set(bucket_rows(list(range(20, 212, 6))).lengths)) <= 3
