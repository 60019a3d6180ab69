"""The rules of a ranking."""

import pytest

from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_to_yaml
from runner.errors import UserError
from runner.runs.folder import Run
from runner.sweeps.ranking import rank
from runner.sweeps.trial_results import settings_of, trial_of

from support.rankings import RANK, RATE, csv_rows, ids, seeds, shown, trial, unopened


def test_finished_trials_come_first_then_the_furthest_paused():
    ranking = rank([
        unopened("out of memory", {}),
        trial("broken", 0.1, status="interrupted"),
        trial("early", 0.5, status="paused", steps=45),
        trial("late-worse", 2.6, status="paused", steps=105),
        trial("late", 2.5, status="paused", steps=105),
        trial("diverged", float("nan")),
        trial("second", 3.1),
        trial("first", 3.0, steps=200),
    ])  # fmt: skip
    order = ["first", "second", "diverged", "late", "late-worse", "early", "broken", None]
    assert ids(ranking) == order
    assert (ranking.winner.summary.id, ranking.refusal) == ("first", None)
    assert "3.0000" in ranking.verdict
    assert ranking.notes == ["Not ranked, for want of a held-out score: 1 finished run."]


def test_ties_keep_their_order_and_zero_is_a_score():
    assert ids(rank([trial("b", 1.0), trial("a", 1.0), trial("c", 0.0)])) == ["c", "b", "a"]


def test_seeds_rank_by_their_mean_and_not_by_a_lucky_run():
    ranking = rank(seeds("lucky", [1.0, 4.0], {RANK: 2}) + seeds("even", [2.1, 1.9], {RANK: 4}))
    assert ids(ranking) == ["even1", "even0", "lucky0", "lucky1"]
    assert ranking.winner.summary.id == "even1"
    assert "2.0000 ± 0.1414" in ranking.verdict
    assert "2.0000 ± 0.1414" in shown(ranking)
    assert [row["rank"] for row in csv_rows(ranking)] == ["1", "1", "2", "2"]


def test_a_paused_seed_stays_out_of_the_mean():
    paused = trial("p", 9.0, {RANK: 2, "seed": 7}, status="paused", steps=45)
    ranking = rank([paused, *seeds("a", [2.0, 2.2], {RANK: 2})])
    assert ranking.groups[0].mean == pytest.approx(2.1)
    assert ranking.notes == ["The winner's score leaves out 1 seed that did not finish."]


@pytest.mark.parametrize(("seed", "data"), [(1, {}), (2, {"a.jsonl": "edited"})])
def test_only_another_seed_on_the_same_data_joins_a_group(seed, data):
    other = trial("b", 2.0, {"seed": seed}, lineage={"data_hashes": data})
    assert len(rank([trial("a", 1.0, {"seed": 1}), other]).groups) == 2


@pytest.mark.parametrize(("gap", "noisy"), [(0.05, True), (0.5, False)])
def test_a_lead_within_the_noise_is_noted(gap, noisy):
    losses = [2.0, 2.1, 2.2]
    trials = seeds("a", losses, {RANK: 2}) + seeds("b", [x + gap for x in losses], {RANK: 4})
    notes = rank(trials, swept=[RANK, "seed"]).notes
    assert ["noise" in note for note in notes] == ([True] if noisy else [])


@pytest.mark.parametrize(
    ("losses", "end"),
    [([1, 2, 3], "smallest"), ([3, 2, 1], "largest"), ([2, 1, 3], None), ([1, 2], None)],
)
def test_a_winner_on_the_edge_is_noted(losses, end):
    trials = [trial(f"r{n}", loss, {RANK: 2**n}) for n, loss in enumerate(losses)]
    notes = rank(trials, swept=[RANK, "adapter"]).notes
    assert [RANK in note and end in note for note in notes] == ([True] if end else [])
    assert rank(trials).notes == []


def test_a_failed_value_is_an_edge_that_was_tried():
    trials = [trial(f"r{n}", 5 - n, {RATE: n}) for n in (1, 2, 3)]
    assert rank([*trials, unopened("diverged", {RATE: 4})], swept=[RATE]).notes == []


@pytest.mark.parametrize(
    ("trials", "reason"),
    [
        ([trial("a", 2), trial("b", 1, lineage={"held_out_hash": "x"})], "different held-out data"),
        ([trial("a", None), trial("b", None)], "data.holdout"),
        ([trial("a", 1.0, status="paused")], "No run has finished"),
        ([unopened("no such file", {})], "Every run failed"),
        ([], "No run has finished"),
    ],
)
def test_refusals_say_why(trials, reason):
    ranking = rank(trials)
    assert ranking.winner is None
    assert reason in ranking.refusal
    assert ranking.refusal in ranking.verdict
    assert ranking.trials == trials
    assert shown(ranking)


def test_different_tokenizers_rank_by_bits_per_byte():
    trials = [
        trial("bytes", 1.0, eval_bits_per_byte=1.5, lineage={"tokenizer_hash": "bytes"}),
        trial("words", 3.0, eval_bits_per_byte=1.2),
    ]
    ranking = rank(trials)
    assert (ranking.metric.name, ranking.winner.summary.id) == ("eval_bits_per_byte", "words")
    assert "tokenizers" in rank(trials, "eval_loss").refusal
    with pytest.raises(UserError, match="accuracy"):
        rank(trials, "accuracy")


def test_settings_that_change_no_result_do_not_differ():
    inert = ["name", "output_dir", "merge", "tracker.kind", "backup.dir", "hardware.threads"]
    keys = [*inert, "train.log_every", "train.eval_every", "train.save_every", RANK]
    trials = [trial(f"r{n}", n, dict.fromkeys(keys, n) | {RATE: 0.1}) for n in (1, 2)]
    assert rank([*trials, unopened("no such file", {RANK: 3})]).differing == [RANK]


def test_a_trial_is_read_from_a_run_folder(tmp_path):
    recipe = Recipe.model_validate({
        "model": {"source": "gpt2"},
        "data": {"train": str(tmp_path / "rows.jsonl")},
        "adapter": {"kind": "lora", "rank": 4},
        "optimizer": {"kind": "adamw"},
    })  # fmt: skip
    (tmp_path / "recipe.yaml").write_text(recipe_to_yaml(recipe))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    Run(tmp_path).save_summary(trial("a", 1.0).summary)
    read = trial_of(Run(tmp_path))
    assert read.settings == settings_of(recipe)
    assert (read.settings[RANK], read.metrics) == (4, [{"step": 1, "loss": 2.0}])


@pytest.mark.parametrize(("examples", "noted"), [(2, True), (10, False)])
def test_a_score_on_few_examples_says_so(examples, noted):
    notes = rank([trial("one", 3.0, eval_examples=examples)]).notes
    assert ["only 2 held-out examples" in note for note in notes] == ([True] if noted else [])
