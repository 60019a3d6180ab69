"""GRPO: prompts, rewards, what is logged, and runs that are stopped."""

from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.errors import UserError
from runner.resolve import resolve

from support import tiny
from support.interruptions import NOISY, assert_unbroken, stopped
from support.ranks import STEADY, TWO, assert_matches
from support.reward_rows import CODE, PROMPTS, grpo


@pytest.fixture(autouse=True)
def files(here):
    Path("own.py").write_text(CODE)
    tiny.write_rows("prompts.jsonl", PROMPTS)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.sampled(1)
def test_the_held_out_reward_rises(train, cli, seed):
    run = train(*grpo("spaces"), f"seed={seed}", "train.max_steps=25", "adapter=none")
    before, after = (each["reward"] for each in (run.summary.initial_scores, run.summary.scores))
    assert after > before + 2
    base, again = cli("eval", run.path, "--json").json
    assert [base["reward"], again["reward"]] == pytest.approx([before, after])
    assert tiny.losses(run, "reward") == pytest.approx([before, after])
    assert cli("report", run.path, "--out=page.html").status == 0
    assert "Worst rows" in Path("page.html").read_text()


def test_the_log_has_each_reward_their_weighted_sum_and_the_lengths(cli, basics):
    rewards = grpo(
        "{_target_:own.noted,weight:0.5,lower_is_better:true}", "{_target_:own.spaces,weight:2}"
    )
    answer = cli(
        *basics, *rewards, "data.holdout=0", "train.max_steps=2", "train.log_every=2", "--json"
    )
    calls = list(map(eval, Path("calls.jsonl").read_text().splitlines()))
    assert (len(calls), len({n for n, _, _ in calls})) == (32, 8)
    length, spaces = (sum(call[column] for call in calls) / 32 for column in (1, 2))
    (row,) = map(eval, Path(answer.json["path"], "metrics.jsonl").read_text().splitlines())
    expected = {
        "train_noted": length,
        "train_spaces": spaces,
        "train_reward": 2 * spaces - length / 2,
    }
    expected |= {"answer_tokens": answer.json["trained_tokens"] / 32, "equal_groups": 0}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert all(name in answer.err for name in expected)
    assert not answer.json["alerts"]


def test_a_run_without_a_signal_says_so_and_learns_nothing(train):
    run = train(*grpo("flat"), "train.max_steps=3")
    assert [alert.title for alert in run.summary.alerts] == ["No learning signal"]
    assert tiny.losses(run, "equal_groups") == [1, 1, 1]
    assert not any(weight.any() for name, weight in tiny.weights(run).items() if "lora_B" in name)


@pytest.mark.parametrize(
    "settings",
    [[*NOISY, "objective.beta=0.1"], ["adapter=none", "trainer=sft", "objective.beta=0.1"]],
    ids=["lora", "whole"],
)
@pytest.mark.sampled(1)
def test_a_stopped_run_ends_as_an_unbroken_one(train, settings):
    settings = [*grpo("reward"), *settings, "train.max_steps=8", "data.holdout=0"]
    stopped(train, 5, *settings)
    run = train(*settings)
    assert_unbroken(run, train(*settings, "output_dir=unbroken"))
    assert (run.summary.resumed_from, tiny.losses(run, "kl")[-1] > 1e-4) == (5, True)


def test_two_processes_match_one_even_on_a_repeated_prompt(train):
    tiny.write_rows("prompts.jsonl", PROMPTS[:4] * 2)
    settings = [*grpo("spaces"), *STEADY, "objective.beta=0.1", "train.batch_size=5"]
    assert_matches(train(*settings, *TWO), train(*settings))


@pytest.mark.parametrize(
    ("outcome", "cause"), [("1/0", "raised ZeroDivisionError"), ("None", "returned None")]
)
@pytest.mark.sampled(1)
def test_a_failing_reward_names_the_row_and_the_run_resumes(train, cli, basics, outcome, cause):
    settings = [*grpo("flaky"), "data.holdout=0"]
    Path("broken").write_text(f"7 {outcome}")
    answer = cli(*basics, *settings)
    assert (answer.status, f"prompts.jsonl:8: the reward own.flaky {cause}" in answer.err) == (
        2,
        True,
    )
    Path("broken").unlink()
    run = train(*settings)
    assert run.summary.resumed_from
    assert_unbroken(run, train(*settings, "output_dir=unbroken"))


def test_rewards_count_in_the_id_by_their_meaning_and_code(basics):
    def id_of(*settings):
        return resolve(compose([*basics, *settings]).recipe).id

    built_in = ["objective=grpo", "data.train=rows.jsonl"]
    spellings = ["chrf", "[chrf]", "[{name:chrf}]", "[{_target_:chrf,weight:1}]"]
    assert len({id_of(*built_in, f"objective.rewards={each}") for each in spellings}) == 1
    first = id_of(*grpo("spaces"))
    assert id_of(*grpo("spaces"), "metrics=[valid_json]") == first
    assert id_of(*grpo("{_target_:own.spaces,weight:2}")) != first
    Path("own.py").write_text(CODE.replace("70", "71"))
    assert id_of(*grpo("spaces")) != first


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["objective.rewards=[]"], "GRPO needs a reward"),
        (["objective.rewards=[exact_match]"], "prompts.jsonl:1: exact_match compares with"),
        (["objective.rewards=[macro_f1]"], "take exact_match"),
        (["objective.rewards=[{name:chrf,weight:much}]"], "weight is a number"),
        (grpo("nothing"), "objective.rewards: own.nothing: own has no nothing"),
        (grpo("{_target_:own.flat,name:kl}"), "already has a `kl`"),
        (["objective.samples=1"], "objective.samples"),
        (["sweep.metric=eval_loss"], "no score is called eval_loss"),
        (["data.train=sample:stories.jsonl"], "data.columns.prompt=NAME"),
        (["data.train=begun.jsonl"], "a sample cannot continue one"),
    ],
)
def test_a_mistake_is_named_before_any_weight_loads(cli, basics, settings, cause):
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    tiny.write_rows("begun.jsonl", [{"prompt": turns}])
    answer = cli("check", *basics, *grpo("spaces"), *settings)
    assert (answer.status, cause in answer.err) == (2, True), answer.err


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "answer": "So.", "solution": "Because."},
        {"problem": "Why?", "answer": [1, 2]},
        {"prompt": [{"role": "user", "content": "Why?"}]},
        {"messages": [{"role": "user", "content": "Why?"}]},
        {
            "messages": [
                {"role": "user", "content": "Why?"},
                {"role": "assistant", "content": "So."},
            ]
        },
        {"instruction": "Why?", "input": ""},
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
    ],
)
def test_any_row_with_a_prompt_gives_the_served_prompt(cli, basics, row):
    tiny.write_rows("prompts.jsonl", [row])
    (found,) = cli("preview", *basics, *grpo("spaces"), "data.template=chatml", "--json").json
    prompt = "<s><|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    assert (tiny.tokenizer().decode(found["input_ids"]), max(found["labels"])) == (prompt, -100)


def test_built_in_rewards_on_a_padded_model_with_a_set_of_plain_text(train, models):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    rewards = "objective.rewards=[chrf,{name:token_f1,weight:10}]"
    more = ["data.also_eval.general=texts.jsonl", "train.keep_best=true", "train.eval_every=2"]
    run = train(
        *grpo("flat"), rewards, "data.train=rows.jsonl", f"model.source={models('lfm2')}", *more
    )
    scores = run.summary.scores
    assert scores["reward"] == pytest.approx(scores["chrf"] + 10 * scores["token_f1"])
    assert scores["reward"] == pytest.approx(max(tiny.losses(run, "reward")[1:]))
    assert scores["general/eval_loss"] != run.summary.initial_scores["general/eval_loss"]


def test_eval_runs_no_strangers_reward(train, cli):
    run = train(*grpo("{_target_:operator.is_}"), "train.max_steps=1")
    assert "--trust-code" in cli("eval", run.path, "metrics=[]").err
    assert cli("eval", run.path, "--trust-code", "--json").json[-1]["reward"] == 0
    with pytest.raises(UserError, match="a reward is called"):
        train(*grpo("spaces"), "metrics=[{_target_:own.flat,name:spaces}]")


@pytest.mark.parametrize(
    "kind", [["sweep=halving", "train.learning_rate=1e-5,1e-2"], ["sweep=auto", "sweep.budget=1.5"]]
)
@pytest.mark.sampled(1)
def test_a_sweep_goes_by_the_reward(sweep, kind):
    found = sweep(*grpo("{name:chrf}"), "data.train=rows.jsonl", "train.max_steps=10", *kind).json
    finished = [each["reward"] for each in found if each["status"] == "finished"]
    assert (found[0]["tied_with_winner"], found[0]["reward"]) == (True, max(finished))
