"""The rules of `compare`, on made-up scores."""

from dataclasses import replace

import pytest

from runner.scoring import comparison
from runner.scoring.comparison import Measurement, Obstacle, Verdict, compare, obstacle_among
from runner.scoring.intervals import score
from runner.scoring.metrics import ACCURACY, BITS_PER_BYTE, LOSS, metric_named
from runner.scoring.scored_length import ScoredLength

CHRF, REWARD = metric_named("chrf"), metric_named("reward")
DPO = {"kind": "dpo", "beta": 0.1}


def measured(per_token=2.0, tokens=10, rows=20, **facts):
    values = [[per_token * (tokens + n), tokens + n] for n in range(rows)]
    return Measurement([score(LOSS, values)], [values], **facts)


def grpo(*rewards):
    return {"kind": "grpo", "rewards": list(rewards)}


@pytest.mark.parametrize(
    ("metric", "ours", "theirs", "verdict"),
    [
        (LOSS, measured(1), measured(2), Verdict.BETTER),
        (CHRF, measured(1), measured(2), Verdict.WORSE),
        (LOSS, measured(), measured(), Verdict.TIED),
        (LOSS, Measurement([1.0]), Measurement([2.0]), Verdict.UNTESTED),
        (LOSS, Measurement([1.0]), Measurement([1.0]), Verdict.TIED),
        (LOSS, Measurement([1.0, 3.0]), Measurement([1.5, 3.5]), Verdict.TIED),
        (LOSS, replace(measured(1), scores=[0.1, 1.9]), measured(2), Verdict.TIED),
        (
            LOSS,
            measured(1, experiment="a", seed=1),
            measured(2, experiment="a", seed=2),
            Verdict.SEED_ONLY,
        ),
        (
            LOSS,
            measured(1, experiment="a", seed=1),
            measured(2, experiment="b", seed=2),
            Verdict.BETTER,
        ),
    ],
)
def test_what_a_gap_means(metric, ours, theirs, verdict):
    assert compare(metric, ours, theirs).verdict is verdict


def test_a_tie_on_few_rows_says_so():
    assert compare(LOSS, measured(1, rows=4), measured(2, rows=4)).text == (
        "cannot be told apart (too few rows: 4)"
    )


@pytest.mark.parametrize(
    ("metric", "ours", "theirs", "obstacle"),
    [
        (LOSS, measured(), Measurement(), Obstacle.MISSING_SCORE),
        (CHRF, measured(set_digest="a"), measured(set_digest="b"), Obstacle.OTHER_ROWS),
        (CHRF, measured(rows=5), measured(rows=6), Obstacle.OTHER_ROWS),
        (LOSS, measured(set_digest="a"), measured(), None),
        (LOSS, Measurement(held_out_hash="a"), Measurement(held_out_hash="b"), Obstacle.OTHER_ROWS),
        (LOSS, measured(tokens=10), measured(tokens=9), Obstacle.OTHER_TOKENS),
        (ACCURACY, measured(tokens=1), measured(tokens=0), Obstacle.OTHER_TOKENS),
        (CHRF, measured(tokens=10), measured(tokens=9), None),
        (BITS_PER_BYTE, measured(tokens=1000), measured(tokens=990), None),
        (BITS_PER_BYTE, measured(tokens=1000), measured(tokens=900), Obstacle.OTHER_TOKENS),
        (BITS_PER_BYTE, measured(tokens=30), measured(tokens=26), Obstacle.OTHER_TOKENS),
        (
            BITS_PER_BYTE,
            measured(tokens=30, tokenizer_hash="a"),
            measured(tokens=26, tokenizer_hash="b"),
            None,
        ),
        (
            BITS_PER_BYTE,
            measured(tokens=30, tokenizer_hash="a"),
            measured(tokens=15, tokenizer_hash="b"),
            Obstacle.OTHER_TOKENS,
        ),
        (
            REWARD,
            measured(objective=grpo("a")),
            measured(objective=grpo()),
            Obstacle.OTHER_OBJECTIVE,
        ),
        (LOSS, measured(objective=DPO), measured(objective=DPO | {"beta": 1}), None),
        (metric_named("seasonal_error"), measured(), measured(), Obstacle.NO_DIRECTION),
    ],
)
def test_what_cannot_be_compared(metric, ours, theirs, obstacle):
    assert compare(metric, ours, theirs).obstacle is obstacle
    assert compare(metric, theirs, ours).obstacle is obstacle


@pytest.mark.parametrize("fact", ["tokenizer_hash", "loss_on"])
def test_settings_decide_only_where_the_rows_do_not_show_the_tokens(fact):
    ours, theirs = measured(**{fact: "a"}), measured(**{fact: "b"})
    assert compare(LOSS, ours, theirs).obstacle is None
    assert compare(LOSS, replace(ours, rows=[]), theirs).obstacle is Obstacle.OTHER_TOKENS
    assert compare(CHRF, replace(ours, rows=[]), theirs).obstacle is None


def test_the_loss_on_pairs_needs_one_tokenizer_and_one_objective():
    ours = measured(has_pairs=True, tokenizer_hash="a", objective=DPO)
    for change, obstacle in (
        ({"tokenizer_hash": "b"}, Obstacle.OTHER_TOKENS),
        ({"objective": DPO | {"beta": 1}}, Obstacle.OTHER_OBJECTIVE),
    ):
        assert compare(LOSS, ours, replace(ours, **change)).obstacle is obstacle
        assert compare(ACCURACY, ours, replace(ours, **change)).obstacle is None


def test_many_are_checked_in_linear_time_and_without_a_test(monkeypatch):
    calls = []
    monkeypatch.setattr(comparison, "p_value", None)
    monkeypatch.setattr(comparison, "compare", lambda *a, **k: calls.append(1) or compare(*a, **k))
    sides = [Measurement([1.0]), *(measured(n) for n in range(50))]
    assert obstacle_among(LOSS, sides) is None
    assert len(calls) <= 2 * len(sides)
    assert obstacle_among(LOSS, [*sides, measured(tokens=9)]) is Obstacle.OTHER_TOKENS


def test_tolerances_do_not_add_up_among_many():
    sides = [measured(tokens=tokens) for tokens in (1000, 985, 1015)]
    assert obstacle_among(BITS_PER_BYTE, sides) is Obstacle.OTHER_TOKENS


def test_split_text_is_found_among_many_and_keeps_only_the_losses_apart():
    whole = [measured(length=ScoredLength(limit)) for limit in (256, 512)]
    split = measured(length=ScoredLength(256, splits=True))
    assert obstacle_among(LOSS, whole) is None
    assert obstacle_among(LOSS, [whole[0], split]) is None
    for metric in (LOSS, BITS_PER_BYTE):
        assert obstacle_among(metric, [*whole, split]) is Obstacle.OTHER_CONTEXT
    assert obstacle_among(CHRF, [*whole, split]) is None
