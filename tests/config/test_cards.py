"""The names by which `check --on` takes a card."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.cli.completion import completions
from runner.config.cards import CARDS, read_rental
from runner.errors import UserError


@pytest.mark.parametrize(
    ("typed", "key", "count"),
    [
        *((key, key, None) for key in CARDS),
        ("Tesla T4", "t4", None),
        ("NVIDIA GeForce RTX 4090", "rtx4090", None),
        ("4090", "rtx4090", None),
        ("NVIDIA A100-SXM4-40GB", "a100", None),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb", None),
        ("a100_80G", "a100-80gb", None),
        ("NVIDIA H100 80GB HBM3", "h100", None),
        ("8xH100", "h100", 8),
        ("2 x rtx4090", "rtx4090", 2),
        ("rtx4090x2", "rtx4090", 2),
        ("T4 x2", "t4", 2),
        ("a100-80gb:4", "a100-80gb", 4),
    ],
)
def test_a_card_is_read_as_people_type_it(typed, key, count):
    rental = read_rental(typed)
    assert (rental.card.key, rental.count) == (key, count)


@pytest.mark.parametrize("typed", ["l40", "a10", "h100 pcie", "h100-nvl", "rtx3090", "", "0xt4"])
def test_another_card_is_never_taken_for_a_known_one(typed):
    with pytest.raises(UserError, match="--on"):
        read_rental(typed)


def test_an_unknown_card_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean rtx4090\? The cards are t4, l4"):
        read_rental("RTX 3090")


@given(st.text("ahltrx0148: -gb", max_size=12))
def test_any_text_is_a_card_or_a_user_error(typed):
    with suppress(UserError):
        rental = read_rental(typed)
        assert rental.card in CARDS.values()
        assert rental.count != 0


def test_cards_are_completed():
    assert completions("runner check --o") == ["--on"]
    assert completions("runner check recipe=x --on h") == ["h100", "h200"]
    assert completions("runner check --on=t") == ["--on=t4"]
    assert completions("runner preview --o") == []
