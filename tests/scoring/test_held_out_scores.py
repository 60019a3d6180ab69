"""Metrics, choices and further sets, from the recipe to the summary, the sweep and the report."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

import runner
from runner.runs import checkpoints
from runner.runs.folder import list_runs, read_json
from runner.scoring.intervals import interval
from runner.scoring.metrics import LOSS

from support import tiny
from support.interruptions import signalled
from support.tickets import ANIMALS, table, write_tickets

MINE = """
def length(answer, row):
    print("scoring")
    return len(answer) + len(row.pop("id"))

def raises(answer, row):
    return 1 / (row["id"] != "004")

def says_nothing(answer, row):
    return None

def takes_one(answer):
    return 1
"""


@pytest.fixture
def task(basics):
    write_tickets("train.csv", 48)
    write_tickets("test.csv", 24, seed=1)
    Path("mine.py").write_text(MINE)
    tiny.write_rows("general.jsonl", tiny.TEXTS)
    return [
        *basics,
        *("data.train=train.csv", "data.eval=test.csv", "data.template=chatml", "adapter=none"),
        *("data.columns={prompt:text,completion:category}", "train.learning_rate=2e-3"),
    ]


LEARNS = ["train.max_steps=60", "train.log_every=30"]
WITH_USER_METRIC = "metrics=[exact_match,{_target_:mine.length,lower_is_better:true}]"


def test_scores_are_stored_for_base_and_result_and_match_plain_answers(task, cli):
    answer = cli(
        *task,
        "train.max_steps=25",
        WITH_USER_METRIC,
        "data.also_eval.general=general.jsonl",
        "--json",
    )
    summary, (run,) = answer.json, list_runs(Path("outputs"))
    names = ["eval_loss", "eval_bits_per_byte", "exact_match", "length", "general/eval_loss"]
    for field in ("scores", "initial_scores", "intervals", "initial_intervals"):
        assert list(summary[field]) == [*names, "general/eval_bits_per_byte"]
    assert all(low <= summary[name] <= high for name, (low, high) in summary["intervals"].items())

    base, result = cli("eval", run.id, "--out=answers.csv", "--json").json
    assert {name: base[name] for name in names} == pytest.approx(
        {n: summary["initial_scores"][n] for n in names}, abs=1e-5
    )
    assert {name: result[name] for name in names} == pytest.approx(
        {n: summary[n] for n in names}, abs=1e-5
    )
    plain, answers = (
        pipeline("text-generation", str(run.model_dir), device="cpu"),
        table("answers.csv"),
    )
    for row in answers[:6]:
        turns = plain(
            [{"role": "user", "content": row["text"]}], do_sample=False, max_new_tokens=20
        )
        assert row["prediction"] == turns[0]["generated_text"][-1]["content"].strip()
    assert (
        summary["exact_match"] == sum(row["prediction"] == row["category"] for row in answers) / 24
    )
    assert summary["length"] == pytest.approx(
        sum(len(row["prediction"]) + 3 for row in answers) / 24
    )
    added = ("prediction", "exact_match", "length")
    assert [{key: row[key] for key in row if key not in added} for row in answers] == table(
        "test.csv"
    )
    alone = cli("eval", run.id, "data.eval=general.jsonl", "~data.columns", "--json").json[1]
    assert alone["eval_loss"] == pytest.approx(summary["general/eval_loss"])
    assert "| exact_match |" in (run.model_dir / "README.md").read_text()


def test_each_rows_loss_is_that_of_plain_transformers(train, cli, basics):
    run = train("data.eval=rows.jsonl", "hardware.tokens_per_pass=64")
    model = runner.load(run)[0]
    expected = []
    for row in cli(
        "preview", *basics, "data.eval=rows.jsonl", "--held-out", "--rows=all", "--json"
    ).json:
        tokens = sum(label >= 0 for label in row["labels"][1:])
        loss = model(**tiny.padded_batch([(row["input_ids"], row["labels"])])).loss.item()
        expected.append([loss * tokens, tokens])
    stored = run.row_scores.rows["eval_loss"]
    assert sum(sorted(stored), []) == pytest.approx(sum(sorted(expected), []), rel=1e-4)  # noqa: RUF017
    assert run.summary.intervals["eval_loss"] == interval(LOSS, stored, run.row_scores.groups[""])
    # Rows pair up by their content, wherever they stand in a file, and on any number of ranks.
    tiny.write_rows("reversed.jsonl", tiny.CONVERSATIONS[::-1])
    other = train(
        "data.eval=reversed.jsonl", "hardware.devices=2", "hardware.padded=true", "metrics=[chrf]"
    )
    assert [x for x, _ in other.row_scores.rows["eval_loss"]] == pytest.approx(
        [x for x, _ in stored], rel=1e-3
    )
    assert "chrf" in other.summary.initial_scores


def test_changed_metrics_score_a_finished_run_again_without_training(task, cli):
    first = cli(*task, "--json").json
    (run,) = list_runs(Path("outputs"))
    weights = (run.model_dir / "model.safetensors").stat().st_mtime_ns
    scored = cli(*task, WITH_USER_METRIC, "data.choices=auto", "--json").json
    assert (scored["id"], scored["eval_loss"]) == (first["id"], first["eval_loss"])
    assert cli(*task, WITH_USER_METRIC, "data.choices=auto").err.count("scoring") == 0
    Path("mine.py").write_text(MINE.replace("return len(answer)", "return 10 + len(answer)"))
    assert cli(*task, WITH_USER_METRIC, "data.choices=auto", "--json").json[
        "length"
    ] == pytest.approx(scored["length"] + 10)
    Path("train.csv").rename("gone.csv")
    assert cli("generate", run.id, "fox").out.strip() in ANIMALS.values()
    assert (
        cli("generate", run.id, "fox", "--any-answer", "--max-new-tokens=2").out.strip()
        not in ANIMALS.values()
    )
    assert cli("eval", run.id, "--json").json[1]["exact_match"] == scored["exact_match"]
    Path("gone.csv").rename("train.csv")
    assert cli(*task, "--json").json["scores"] == first["scores"]
    assert (run.model_dir / "model.safetensors").stat().st_mtime_ns == weights


def test_a_run_of_the_first_release_can_be_given_metrics(task, cli):
    run_id = cli(*task, "--json").json["id"]
    (run,) = list_runs(Path("outputs"))
    (run.path / "row_scores.json").unlink()
    assert cli("report", run_id).status == 0
    assert set(cli(*task, "metrics=token_f1", "--json").json["initial_intervals"]) >= {
        "eval_loss",
        "token_f1",
    }


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("metrics=[rouge]", "Did you mean rouge_l?"),
        ("metrics=[accuracy]", "Did you mean exact_match?"),
        ("metrics=[mine.length]", "{_target_: module.function}"),
        ("metrics=[{_target_:yours.length}]", "there is no module yours"),
        ("metrics=[{_target_:mine.lenght}]", "Did you mean length?"),
        ("metrics=[{_target_:mine.takes_one}]", "no function of (answer, row)"),
        ("metrics=[{_target_:mine.length,name:steps}]", "already has a `steps`"),
        ("metrics=[{_target_:mine.length,lower:true}]", "lower is no key"),
        ("metrics=[{_target_:mine.length,args:{n:1}}]", "has no parameter n, which args sets"),
        ("metrics=[{name:chrf,args:{n:1}}]", "chrf has no n, and takes no args"),
        ("metrics=[{name:number_match,args:{tolerance:-1}}]", "is a number of at least 0"),
        ("metrics=[{name:json_f1,args:{ignore_null:1}}]", "is true or false"),
        ("metrics=[json_f1]", "test.csv:2: json_f1 compares with the row's answer, which is not"),
        ("metrics=[chrf,chrf]", "two metrics are called chrf"),
        ("metrics=[chrf] data.eval=null data.holdout=0", "no row with an answer is held out"),
        ("metrics=[chrf] data.eval={path:general.jsonl,columns:{}}", "plain text, with no answers"),
        ("train.best_by=exact", "no score is called exact"),
        ("sweep.metric=general/eval_loss", "has no set general"),
        (
            "data.also_eval.general=general.jsonl train.best_by=general/chrf",
            "not of the task's kind",
        ),
        ("data.also_eval.general=none.jsonl", "data.also_eval.general: No file"),
        ("data.choices=[]", "list 1 to 1,000"),
        ("data.choices=red", "write auto, or a list"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(task, cli, setting, cause):
    for command in ([], ["check"]):
        answer = cli(*command, *task, *setting.split())
        assert (answer.status, cause in answer.err) == (2, True), answer.err
    assert not list_runs(Path("outputs"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "test.csv:6: the metric mine.raises raised ZeroDivision"),
        ("says_nothing", "test.csv:2: the metric mine.says_nothing returned None"),
    ],
)
def test_a_failing_function_names_the_row_and_keeps_the_run(task, cli, name, cause):
    answer = cli(*task, f"metrics={{_target_:mine.{name}}}")
    assert (answer.status, cause in answer.err) == (2, True), answer.err
    Path("mine.py").write_text(f"def {name}(answer, row):\n    return True\n")
    again = cli(*task, f"metrics={{_target_:mine.{name}}}", "--json")
    assert (again.json[name], "already trained" in again.err) == (1, True)


def test_eval_runs_only_the_users_own_code_unless_told(task, cli):
    run_id = cli(*task, "--json").json["id"]
    (run,) = list_runs(Path("outputs"))
    recipe = run.path / "recipe.yaml"
    recipe.write_text(
        recipe.read_text().replace("metrics: []", "metrics: {_target_: operator.is_}")
    )
    assert "--trust-code" in cli("eval", run_id).err
    assert cli("eval", run_id, "--trust-code", "--json").json[1]["is_"] == 0
    assert cli("eval", run_id, "metrics=[]").status == 0


def test_best_by_keeps_the_best_weights_across_a_resume_and_counts_in_the_id(task, cli):
    Path("mine.py").write_text("def shorter(answer, row):\n    return -len(answer)\n")
    metric = "metrics={_target_:mine.shorter,lower_is_better:true}"
    settings = [
        *task,
        metric,
        "train.best_by=shorter",
        "train.keep_best=true",
        "train.eval_every=6",
        "train.max_steps=24",
    ]
    run = runner.run(None, settings)
    scores = {row["step"]: row["shorter"] for row in run.metrics[1:] if "shorter" in row}
    assert run.summary.best_step == min(scores, key=scores.get) < 24
    assert run.summary.scores["shorter"] == min(scores.values())
    with signalled(15), pytest.raises(KeyboardInterrupt):
        runner.run(None, [*settings, "output_dir=broken"])
    resumed = runner.run(None, [*settings, "output_dir=broken"])
    tiny.assert_same_weights(run, resumed)
    assert resumed.row_scores == run.row_scores

    def run_id(*more):
        return cli("check", *settings, *more, "--json").json["id"]

    assert run_id("data.also_eval.general=general.jsonl") == run.id != run_id("data.choices=auto")
    Path("mine.py").write_text("def shorter(answer, row):\n    return 0\n")
    assert run_id() != run.id


def test_early_stopping_can_go_by_any_score(task):
    stopping = (
        "train.callbacks={_target_:transformers.EarlyStoppingCallback,early_stopping_patience:2}"
    )
    never_better = runner.run(
        None,
        [*task, "train.best_by=valid_json", "train.eval_every=1", "data.choices=auto", stopping],
    )
    assert never_better.summary.steps == 3
    forgetting = ["data.also_eval.general=general.jsonl", "train.best_by=general/eval_loss"]
    run = runner.run(None, [*task, *forgetting, "train.eval_every=2", "train.keep_best=true"])
    logged = tiny.losses(run, "general/eval_loss")
    assert run.summary.scores["general/eval_loss"] == pytest.approx(min(logged[1:]), abs=1e-5)


def test_a_sweep_picks_by_its_metric_and_names_what_it_cannot_tell_apart(task, cli):
    grid = ["-m", *task, *LEARNS, "data.choices=auto", "train.learning_rate=1e-7,2e-3,3e-3"]
    answer = cli(*grid, "sweep.metric=exact_match", "--json")
    assert [(row["exact_match"] > 0.9, row["tied_with_winner"]) for row in answer.json] == [
        (True, True),
        (True, True),
        (False, None),
    ]
    assert "cannot be told apart from learning_rate=0.00" in answer.err
    (board,) = Path("outputs/sweeps").glob("*/leaderboard.csv")
    assert [row["tied_with_winner"] for row in table(board)] == ["true", "true", ""]
    best, second, worst = (row["id"] for row in answer.json)
    assert cli("runs", "--sort=exact_match", "--json").json[-1]["id"] == worst
    compared = cli("eval", best, second, worst).out
    assert (
        f"{worst} against {best}: worse in eval_loss, eval_bits_per_byte, exact_match." in compared
    )

    # The same runs, by a score that the loss has no say in.
    Path("mine.py").write_text("def wrong(answer, row):\n    return answer != row['category']\n")
    contrary = cli(*grid, "metrics={_target_:mine.wrong}", "sweep.metric=wrong", "--json").json
    assert contrary[0]["id"] == worst


def test_halving_pauses_by_the_metric(task, cli):
    Path("mine.py").write_text("def wrong(answer, row):\n    return answer != row['category']\n")
    settings = [
        *task,
        *LEARNS,
        "metrics={_target_:mine.wrong}",
        "sweep=halving",
        "sweep.metric=wrong",
    ]
    rungs = ["sweep.rungs=[0.7]", "sweep.try_higher_rate=false", "data.choices=auto"]
    first, second = cli("-m", *settings, *rungs, "train.learning_rate=1e-7,2e-3", "--json").json
    assert (first["status"], second["status"]) == ("finished", "paused")
    assert (first["wrong"] > second["wrong"], first["eval_loss"] > second["eval_loss"]) == (
        True,
        True,
    )


def test_two_seeds_are_not_called_different(task, cli):
    answer = cli("-m", *task, "seed=1,2", "sweep.metric=exact_match", "--json")
    assert [row["tied_with_winner"] for row in answer.json] == [True, True]
    assert "differ only in their seed" in answer.err
    assert "differ only in their seed" in cli("eval", *(row["id"] for row in answer.json)).out


def test_check_counts_held_out_rows_that_are_trained_on(task, cli):
    trained = table("train.csv")
    rows = [
        trained[0],
        trained[1] | {"category": "new"},
        trained[2] | {"text": trained[2]["text"].upper()},
        {"id": "x", "text": "other", "category": "red"},
    ]
    tiny.write_rows("leaky.jsonl", rows)
    shutil.copy("leaky.jsonl", "copy.jsonl")
    answer = cli(
        "check",
        *task,
        "data.eval=leaky.jsonl",
        "data.also_eval={copy:copy.jsonl,general:general.jsonl}",
        "data.choices=auto",
        "metrics=macro_f1",
        "--json",
    )
    assert (answer.json["overlap"], answer.json["prompt_overlap"]) == (1, 3)
    found = answer.json["also_eval"]
    assert [each.pop("losses")[0] for each in found.values()] == [f"{x}/eval_loss" for x in found]
    assert found == {
        "copy": {"rows": 4, "overlap": 3, "metrics": ["copy/macro_f1"]},
        "general": {"rows": 25, "overlap": 0, "metrics": []},
    }
    assert answer.json["choices"] == sorted(ANIMALS.values())
    assert "1 held-out answer not among data.choices" in answer.err


def test_the_report_on_one_run_shows_its_mistakes_as_text(task, cli):
    markup = "<script>alert(1)</script>"
    tiny.write_rows(
        "hard.jsonl",
        [*table("test.csv"), {"id": "x", "text": f"{markup} fox", "category": "<i>blue</i>"}],
    )
    settings = [*task, *LEARNS, "data.eval=hard.jsonl"]
    run_id = cli(*settings, "--json").json["id"]
    by_loss = Path(cli("report", run_id, "--json").json["path"]).read_text()
    cli(*settings, "data.choices=auto", "metrics=[exact_match,macro_f1]")
    page = Path(cli("report", run_id, "--json").json["path"]).read_text()
    for each in (by_loss, page):
        assert "hard.jsonl:25" in each.partition("Worst rows")[2].partition("</article>")[0]
        assert ("<script" in each, "<i>blue" in each, "&lt;script&gt;" in each) == (
            False,
            False,
            True,
        )
    assert ('id="matrix"' in by_loss, 'id="matrix"' in page) == (False, True)
    stored = json.loads(next(Path("outputs").glob("*/*/predictions.json")).read_text())
    wrong = [row for row in stored if row["prediction"] != row["reference"]]
    assert page.count("<article>") == page.count("<dt>base</dt>") == len(wrong)


def test_a_faulty_further_set_is_named_before_training(task, cli):
    Path("march.csv").write_text("id,text,category\n1,fox,red\n2,owl,\n")
    assert "march.csv:3" in cli(*task, "data.also_eval.march=march.csv").err
    tiny.write_rows("long.jsonl", [{"text": "fox " * 300}])
    assert "long.jsonl:1" in cli(*task, "data.also_eval.long=long.jsonl", "data.too_long=stop").err
    assert not list_runs(Path("outputs"))


def test_held_out_text_beside_trained_chats_has_no_answers(basics, cli):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    tiny.write_rows("chat.jsonl", tiny.CONVERSATIONS[:1])
    settings = [*basics, "data.train=[texts.jsonl,chat.jsonl]", "data.holdout=0.05", "metrics=chrf"]
    assert "plain text, with no answers" in cli(*settings).err


def test_a_failing_best_by_function_leaves_weights_to_start_from(task, cli):
    Path("mine.py").write_text(
        "calls = iter(range(24))\n\ndef once(a, row):\n    return next(calls)\n"
    )
    answer = cli(
        *task, "metrics={_target_:mine.once}", "train.best_by=once", "train.keep_best=true"
    )
    assert (answer.status, "test.csv:2" in answer.err) == (2, True)
    going_on = cli(*task, answer.err.split()[-1], "--json").json
    assert going_on["initial_eval_loss"] == pytest.approx(cli(*task, "--json").json["eval_loss"])


@pytest.mark.slow
def test_trials_that_another_score_paused_are_scored_and_compared(task, cli):
    sweep = ["-m", *task, "sweep=halving", "sweep.rungs=[0.5]", "sweep.try_higher_rate=false"]
    sweep += ["train.learning_rate=1e-7,2e-3", "--json"]
    assert [row["status"] for row in cli(*sweep).json] == ["finished", "paused"]
    assert all("chrf" in row["scores"] for row in cli(*sweep, "sweep.metric=chrf").json)
    assert "cannot be swept" in cli("-m", *task, "data.choices=auto,null").err


def test_losses_over_other_tokens_are_not_compared_but_answers_are(task, cli):
    ids = [
        cli(*task, "metrics=chrf", f"data.loss_on={on}", "--json").json["id"]
        for on in ("all", "last")
    ]
    assert list(cli("eval", *ids, "--json").json[-1]["p_values"][ids[0]]) == ["chrf"]
    assert "No winner" in cli("report", *ids).out
    assert "Best: " in cli("report", *ids, "--metric=chrf").out


def test_eval_goes_on_without_a_further_set_that_is_gone(task, cli):
    run_id = cli(*task, "data.also_eval.general=general.jsonl", "--json").json["id"]
    assert "an input file" in cli("eval", run_id, "--out=general.jsonl").err
    Path("general.jsonl").unlink()
    answer = cli("eval", run_id)
    assert (answer.status, "general is left out" in answer.err) == (0, True)


def test_the_base_answers_rows_that_fit_only_with_the_added_tokens(train):
    token = "<zq_category_marker_with_a_long_name>"
    rows = [{"prompt": f"{token * 3} {n}", "completion": "fox"} for n in range(20)]
    tiny.write_rows("rows.jsonl", rows)
    run = train(
        f"vocab.tokens=['{token}']",
        "data.max_length=64",
        "data.template=chatml",
        "metrics=[exact_match]",
    )
    assert "exact_match" in run.summary.initial_scores
    assert len(list(Path("outputs/.cache/tokens").glob("[!.]*"))) == 1


def test_copies_count_once_in_the_summary_and_in_eval(task, cli):
    header, *lines = Path("test.csv").read_text().splitlines()
    Path("copies.csv").write_text("\n".join([header, *lines * 5]))
    keys = ["train.max_steps=5", "metrics=[exact_match,macro_f1]", "data.eval=copies.csv"]
    trained = cli(*task, *keys)
    (run,) = list_runs(Path("outputs"))
    _, copied = cli("eval", run.id, "--json").json
    _, plain = cli("eval", run.id, "data.eval=test.csv", "--json").json
    for name in ("eval_loss", "exact_match"):
        expected = pytest.approx(plain["intervals"][name], abs=1e-4)
        assert list(run.summary.intervals[name]) == expected
        assert copied["intervals"][name] == expected
    assert copied["p_values"]["base"] == pytest.approx(plain["p_values"]["base"], abs=0.02)

    reason = run.summary.no_interval_because["macro_f1"]
    assert reason == copied["no_interval_because"]["macro_f1"]
    assert reason in " ".join((trained.out + trained.err).split())
    assert reason in cli("eval", run.id).out
    assert reason in (run.model_dir / "README.md").read_text()


def test_a_metric_on_a_set_with_plain_text_has_the_groups_of_the_answered_rows(basics):
    chats = [{"prompt": f"question {number % 6}", "completion": "yes"} for number in range(12)]
    tiny.write_rows("chats.jsonl", chats)
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    keys = ["data.train=chats.jsonl", "data.eval=[texts.jsonl,chats.jsonl]", "data.template=chatml"]
    run = runner.run(None, [*basics, *keys, "train.max_steps=1", "metrics=[exact_match]"])
    stored = run.row_scores
    assert sorted(stored.groups_of("exact_match")) == sorted([*range(6)] * 2)
    assert len(stored.groups_of("eval_loss")) == 12 + len(tiny.TEXTS)
    assert "exact_match" in run.summary.intervals


def test_the_groups_of_data_group_by_reach_the_checkpoint_the_summary_and_eval(task, cli):
    run = runner.run(None, [*task, "train.max_steps=2", "data.group_by=category"])
    rows, groups = run.row_scores.rows["eval_loss"], run.row_scores.groups_of("eval_loss")
    assert sorted(groups) == sorted([0, 1, 2] * 8)
    state = read_json(checkpoints.last_checkpoint(run) / checkpoints.STATE)
    assert state["row_scores"]["groups"] == {"": groups}
    expected = interval(LOSS, rows, groups)
    assert run.summary.intervals["eval_loss"] == expected != interval(LOSS, rows)
    _, evaluated = cli("eval", run.id, "--json").json
    assert evaluated["intervals"]["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert evaluated["p_values"]["base"]["eval_loss"] >= 2 / 2**3
