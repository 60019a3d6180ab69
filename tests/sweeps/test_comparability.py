"""On real runs, a sweep, `report`, `diff` and `eval` agree on which scores can be compared."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from runner.runs.folder import list_runs

from support import tiny
from support.preference_rows import DPO, PAIRS

QUICK = ["merge=false", "train.max_steps=2", "sweep.workers=1"]
JUDGED = ["metrics=[token_f1]", "data.max_new_tokens=2"]
CUT = "data.max_length=24,128"


def words(text):
    return " ".join(text.split())


@pytest.fixture
def other_tokenizer(here, models):
    """The folder of the tiny Llama with a tokenizer that spells each byte alone."""
    shutil.copytree(models("llama"), "bytes")
    file = Path("bytes/tokenizer.json")
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["merges"] = []
    file.write_text(json.dumps(tokenizer))
    config = Path("bytes/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    return "bytes"


def comparable_scores(cli, ids):
    """Returns the scores on which two runs can be compared, once all commands have agreed."""
    by_diff = cli("diff", *ids, "--json").json["scores"]
    compared = {name for name, row in by_diff.items() if row["p_value"] is not None}
    assert set(cli("eval", *ids, "--json").json[-1]["p_values"][ids[0]]) == compared
    for name in by_diff:
        verdict = cli("report", *ids, f"--metric={name}", "--json").json["verdict"]
        assert verdict.startswith("Best: " if name in compared else "No winner."), name
    return compared


@pytest.mark.parametrize(
    ("settings", "verdict", "by_diff", "comparable"),
    [
        (["data.split_seed=1,2"], "different held-out data", "on different rows", set()),
        (
            ["model.source={llama},{other}"],
            "so the scores are bits per byte",
            "over different tokens",
            {"eval_bits_per_byte"},
        ),
        (
            ["data.loss_on=all,responses"],
            "If the rows have answers, rank them by a metric such as sweep.metric=token_f1.",
            "over different tokens",
            set(),
        ),
        (
            [CUT, *JUDGED],
            "data.max_length, data.loss_on and the template decide which tokens count. "
            "Rank them by token_f1,",
            "over different tokens",
            {"token_f1"},
        ),
        (
            [*DPO, "objective.beta=0.1,0.5"],
            "with preference_accuracy",
            "under different objectives",
            {"preference_accuracy", "eval_bits_per_byte"},
        ),
    ],
    ids=["rows", "tokenizer", "loss_on", "max_length", "objective"],
)
def test_all_commands_refuse_the_same_losses(
    settings, verdict, by_diff, comparable, sweep, cli, models, other_tokenizer
):
    tiny.write_rows("pairs.jsonl", PAIRS)
    settings = [each.format(llama=models("llama"), other=other_tokenizer) for each in settings]
    answer = sweep(*QUICK, *settings)
    assert verdict in words(answer.err)
    ids = [trial["id"] for trial in answer.json]
    assert cli("diff", *ids, "--json").json["scores"]["eval_loss"]["verdict"] == (
        f"not compared: {by_diff}"
    )
    assert comparable_scores(cli, ids) == comparable


def advised_eval(cli, answer):
    """Types the `eval` command that a sweep without a winner advises, and returns its last row."""
    (command,) = re.findall(r"`python -m runner (eval .*?)`", answer.err)
    return cli(*shlex.split(command), "--json").json[-1]


@pytest.mark.parametrize(
    "settings",
    [
        ["data.max_length=16,256"],
        ["data.max_length=16,null", "output_dir=elsewhere"],
        ["data.max_length=16,32", "data.blocks=true"],
        ["data.blocks=false,true"],
    ],
    ids=" ".join,
)
@pytest.mark.sampled(1)
def test_text_that_is_split_differently_has_no_winner_until_it_is_scored_alike(
    sweep, cli, settings
):
    tiny.write_rows("rows.jsonl", [{"text": row["text"] + " old owl" * 10} for row in tiny.TEXTS])
    answer = sweep(*QUICK, "train.learning_rate=1e-12", *settings)
    assert "No winner." in answer.err
    assert "token_f1" not in answer.err
    first, second = answer.json
    folders = first["path"], second["path"]
    assert all(
        row["p_value"] is None for row in cli("diff", *folders, "--json").json["scores"].values()
    )
    assert cli("eval", *folders, "--json").json[-1]["p_values"][first["id"]] == {}
    assert "No winner." in cli("report", *folders, "--metric=eval_bits_per_byte").out
    alike = advised_eval(cli, answer)
    assert "eval_loss" in alike["p_values"][first["id"]]
    assert min(abs(alike["eval_loss"] - run["eval_loss"]) for run in answer.json) < 1e-4


@pytest.mark.slow
def test_only_the_splitting_of_a_scored_set_keeps_its_losses_apart(sweep, cli):
    tiny.write_rows("rows.jsonl", tiny.TEXTS)
    tiny.write_rows("short.jsonl", [{"text": word} for word in tiny.WORDS])
    sets = ["data.eval=short.jsonl", "data.also_eval.long=rows.jsonl"]
    answer = sweep(*QUICK, *sets, "data.max_length=16,256")
    assert "Best: " in answer.err
    ids = [trial["id"] for trial in answer.json]
    assert comparable_scores(cli, ids) == {"eval_loss", "eval_bits_per_byte"}


def test_pairs_that_are_truncated_differently_have_no_winner(sweep, cli):
    long_ends = [pair | {"rejected": pair["rejected"] + " old owl" * 30} for pair in PAIRS]
    tiny.write_rows("pairs.jsonl", long_ends)
    answer = sweep(*QUICK, *DPO, "data.max_length=80,90")
    assert "No winner." in answer.err
    assert comparable_scores(cli, [trial["id"] for trial in answer.json]) == {"eval_bits_per_byte"}
    assert "eval_loss" in advised_eval(cli, answer)["p_values"][answer.json[0]["id"]]
    tiny.write_rows("pairs.jsonl", PAIRS)
    assert "Best: " in sweep(*QUICK, *DPO, "data.max_length=110,120").err


@pytest.mark.parametrize("axis", ["data.max_length=128,200", "data.loss_on=last,responses"])
@pytest.mark.sampled(1)
def test_all_commands_compare_runs_whose_other_settings_leave_the_same_tokens(axis, sweep, cli):
    answer = sweep(*QUICK, axis)
    assert "Best: " in answer.err
    ids = [trial["id"] for trial in answer.json]
    assert comparable_scores(cli, ids) == {"eval_loss", "eval_bits_per_byte"}


def test_all_commands_name_the_same_better_run(sweep, cli):
    answer = sweep("data.eval=rows.jsonl", "train.learning_rate=1e-5,1e-2", "merge=false")
    best, worst = ids = [trial["id"] for trial in answer.json]
    assert "only the best model of those tried" in words(answer.err)
    assert f"{best} is better" in cli("diff", *ids).out
    assert f"{worst} against {best}: worse in eval_loss" in words(cli("eval", *ids).out)
    assert 'class="wrap better"' in Path(cli("report", best, "--json").json["path"]).read_text()

    # A run of the first release has no row scores. It is ranked, but its gap is not tested.
    Path(answer.json[1]["path"], "row_scores.json").unlink()
    report = words(cli("report", *ids).out)
    assert (best in report.split(", with")[0], "1 run could not be" in report) == (True, True)
    assert "no scores by row" in cli("diff", *ids).out


def test_no_command_calls_two_seeds_different_even_if_the_data_has_moved(train, cli):
    shutil.copy("rows.jsonl", "moved.jsonl")
    first = train("merge=false", "seed=1")
    for more in (["seed=2"], ["seed=3", "data.train=moved.jsonl"]):
        ids = [first.id, train("merge=false", *more).id]
        assert "cannot be told apart" in words(cli("report", *ids).out)
        assert "only the seed differs" in cli("diff", *ids).out
        assert "differ only in their seed" in words(cli("eval", *ids).out)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["data.loss_on=all,responses"], "over different tokens"),
        ([*DPO, "objective.beta=0.1,0.5", "sweep.metric=eval_loss"], "by preference_accuracy"),
    ],
)
def test_halving_refuses_before_training_what_the_recipes_show(settings, cause, sweep):
    tiny.write_rows("pairs.jsonl", PAIRS)
    answer = sweep("sweep=halving", *settings)
    assert (answer.status, list_runs(Path("outputs"))) == (2, [])
    assert cause in words(answer.err)


@pytest.mark.parametrize(
    "strategy", [["sweep=halving"], ["sweep=tpe", "sweep.trials=6"]], ids=["halving", "tpe"]
)
@pytest.mark.sampled(1)
def test_a_rung_refuses_losses_over_other_tokens_and_a_metric_goes_on(strategy, sweep):
    settings = [*QUICK, *strategy, "sweep.rungs=[0.5]", CUT, "data.max_new_tokens=2"]
    refused = sweep(*settings)
    assert (refused.status, "over different tokens" in words(refused.err)) == (2, True)
    paused = {run.id for run in list_runs(Path("outputs")) if run.summary.status == "paused"}
    answer = sweep(*settings, "sweep.metric=token_f1")
    assert (answer.status, "Best: " in answer.err) == (0, True)
    assert paused
    assert paused <= {trial["id"] for trial in answer.json}


@pytest.mark.parametrize("kind", ["grid", "halving"])
def test_short_texts_rank_models_with_and_without_a_start_token(sweep, models, kind):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    sources = f"model.source={models('llama')},{models('gpt2')}"
    answer = sweep(*QUICK, sources, "data.train=texts.jsonl", "data.holdout=0.3", f"sweep={kind}")
    assert answer.status == 0
    assert "Best: " in answer.err
