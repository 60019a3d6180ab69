"""What a ranking claims about its winner, in seeded simulations whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from runner.scoring.metrics import LOSS
from runner.scoring.noise import row_noise, seed_noise
from runner.sweeps.ranking import rank

from support.rankings import RANK, csv_rows, ids, scored, shown, trial


def losses(rng, means, seeds, by_seed=0.05, by_row=0.02, rows=30, copies=1):
    """Returns trials whose losses vary with the row, the seed, and each setting's luck by row."""
    difficulty = rng.normal(3, 0.5, rows)
    groups = np.repeat(range(rows), copies).tolist()
    trials = []
    for setting, mean in enumerate(means):
        own = difficulty + mean + rng.normal(0, by_row, rows)
        for seed in range(seeds):
            values = own + rng.normal(0, by_seed) + rng.normal(0, 0.02, rows)
            trials.append(scored(setting, seed, np.repeat(values, copies), groups=groups))
    return trials


def calls_one_worse(ranking):
    return any(ranking.is_tied(each) is False for each in ranking.trials)


def test_the_noise_of_seeds_and_of_rows_gives_scipys_intervals():
    rng = np.random.default_rng(0)
    ours, theirs = rng.normal(0, [[1], [3]], (2, 4)).tolist()
    low, high = stats.ttest_ind(ours, theirs).confidence_interval()
    assert seed_noise(ours, theirs, [ours, theirs]).margin(0.05) == pytest.approx((high - low) / 2)
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    sides = ([[[value, 1] for value in values]] for values in (ours, theirs))
    assert row_noise(LOSS, *sides, np.arange(4)).margin(0.05) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    ("settings", "seeds", "noise"),
    [
        (2, 2, {}),
        (2, 3, {}),
        (2, 3, {"by_seed": 0.0, "by_row": 0.3}),
        (2, 3, {"by_seed": 0.04, "by_row": 0.13}),
        (2, 3, {"by_seed": 0.0, "by_row": 0.3, "rows": 12, "copies": 5}),
        (8, 2, {}),
    ],
    ids=["two seeds", "three seeds", "rows", "rows and seeds", "copies", "eight settings"],
)
@pytest.mark.sampled(3)
def test_equal_settings_are_seldom_called_different(settings, seeds, noise):
    rng = np.random.default_rng(0)
    rankings = [rank(losses(rng, [0] * settings, seeds, **noise)) for _ in range(300)]
    assert np.mean([calls_one_worse(ranking) for ranking in rankings]) <= 0.08


def test_one_seed_claims_nothing_about_settings_however_large_the_gap():
    ranking = rank(losses(np.random.default_rng(0), [0, 1, 2], 1), swept=[RANK])
    assert [ranking.is_tied(each) for each in ranking.trials] == [True, None, None]
    assert not ranking.confirmed
    assert "better" not in ranking.verdict
    assert "add sweep.confirm=2" in ranking.verdict


def test_a_clear_lead_over_seeds_is_confirmed_unless_one_of_them_failed():
    trials = losses(np.random.default_rng(0), [0, 1, 2], 3)
    ranking = rank(trials)
    assert "settings are confirmed" in ranking.verdict
    assert [row["confirmed"] for row in csv_rows(ranking)] == ["true"] + ["false"] * 8
    assert [row["tied_with_winner"] for row in csv_rows(ranking)] == ["true"] * 3 + ["false"] * 6
    trials[0].summary.status = "failed"
    assert not rank(trials).confirmed


def test_one_close_rival_prevents_confirmation_and_a_wild_one_hides_no_gap():
    rng = np.random.default_rng(0)
    wild = [scored(3, seed, np.full(30, loss)) for seed, loss in enumerate([9, 90, 900])]
    ranking = rank([*losses(rng, [0, 0, 2], 3), *wild])
    assert [tied for _, tied in ranking.ties] == [True, False, True]
    assert "not confirmed" in ranking.verdict


def test_two_rows_that_agree_confirm_nothing():
    trials = [scored(size, seed, [size, size]) for size in (1, 2) for seed in range(3)]
    assert not rank(trials).confirmed


def test_a_lucky_rival_neither_overtakes_the_finalists_nor_lets_them_be_confirmed():
    trials = losses(np.random.default_rng(0), [0, 1, -0.5], 3)[:7]
    for further in (*trials[1:3], *trials[4:6]):
        further.confirms = True
    ranking = rank(trials)
    assert (ids(ranking)[-1], ranking.is_tied(trials[6]), ranking.confirmed) == ("2-0", True, False)
    assert "finalists" in shown(ranking)


@pytest.mark.parametrize("shared", [0.0, 0.9], ids=["independent", "alike"])
@pytest.mark.sampled(1)
def test_the_interval_of_the_best_of_16_equal_models_covers_their_accuracy(shared):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        is_right = np.where(rng.random((16, 100)) < shared, rng.random(100), rng.random((16, 100)))
        trials = [scored(n, 0, row < 0.7, "exact_match") for n, row in enumerate(is_right)]
        ranking = rank(trials, "exact_match")
        first = csv_rows(ranking)[0]
        covered.append(float(first["exact_match_low"]) <= 0.7 <= float(first["exact_match_high"]))
        assert ranking.interval_text(ranking.winner) in ranking.verdict
        assert not calls_one_worse(ranking)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_a_winner_far_ahead_keeps_its_own_interval():
    ranking = rank(losses(np.random.default_rng(0), [0, 1, 2], 1))
    assert ranking.summary(ranking.winner) == ranking.winner.summary


def test_overlap_and_a_missing_interval_are_named():
    reason = {"eval_loss": "there are too few rows"}
    ranking = rank([trial("a", 1.0, overlap={"": 7}, no_interval_because=reason), trial("b", 2.0)])
    assert "none, because there are too few rows" in ranking.verdict
    assert "too few rows" in shown(ranking, 200)
    assert any(note.startswith("Up to 7 rows of the held-out set") for note in ranking.notes)
