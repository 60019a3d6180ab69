"""A user's metrics and rewards: `args`, `reasoning`, and TRL's signature."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import runner
from runner.config.compose import compose
from runner.errors import UserError
from runner.resolve import resolve
from runner.runs.recipe_code import entry_permissions
from runner.scoring import metrics
from runner.scoring.answer_scores import score_answers
from runner.scoring.metrics import metrics_of
from runner.scoring.scored_answer import Prediction
from runner.system.console import warn_once

from support import tiny
from support.reward_rows import PROMPTS, grpo

CODE = """
import json, re

TAGS = re.compile("<think>.+</think>")

def near(answer, row, target=5):
    return -abs(len(answer) - target)

def needs_limit(answer, row, limit):
    return limit

def thought(answer, row, reasoning):
    return len(reasoning)

def blind(answer, row):
    return bool(TAGS.match(answer))

def lengths(prompts, completions, **kwargs):
    return [len(each) for each in completions]

def thoughts(completions, reasoning):
    return [len(each) for each in reasoning]

async def scaled(completions, n, **kwargs):
    return [kwargs["scale"] * each for each in n]

def spaces(answer, row):
    return answer.count(" ")

def all_spaces(completions, **kwargs):
    return [each.strip().count(" ") for each in completions]

def odd_rows(prompts, completion_ids, n, trainer_state, **kwargs):
    scores = [sum(ids) % 7 if number % 2 else None for ids, number in zip(completion_ids, n)]
    assert all(prompt.endswith(f" {number}") for prompt, number in zip(prompts, n))
    with open("calls.jsonl", "a") as file:
        print(json.dumps([trainer_state.global_step, scores]), file=file)
    return scores

def never(completions, **kwargs):
    return [None] * len(completions)

def too_few(completions, **kwargs):
    return [1]

def needs_solution(completions, solution, **kwargs):
    return solution
"""
PLAIN = Prediction("f:1", {"n": 3}, "Why?", "", "so", text="so")
REASONED = replace(PLAIN, source="f:2", reasoning="hmm", text="<think>hmm</think>so")


@pytest.fixture(autouse=True)
def files(here):
    Path("own.py").write_text(CODE)
    tiny.write_rows("prompts.jsonl", PROMPTS)


def values(target, rows=(PLAIN, REASONED), /, **args):
    (metric,) = metrics_of([{"_target_": target, "args": args}])
    return [score.value for score in metric.score_rows(rows)]


@pytest.mark.parametrize(
    ("target", "args", "expected"),
    [
        ("own.near", {}, [-3, -3]),
        ("own.near", {"target": 12}, [-10, -10]),
        ("own.thought", {}, [0, 3]),
        ("own.thoughts", {}, [0, 3]),
        ("own.lengths", {}, [2, 20]),
        ("own.scaled", {"scale": 2}, [6, 6]),
        ("own.never", {}, [None, None]),
        ("trl.rewards.think_format_reward", {}, [0, 1]),
    ],
)
def test_a_function_gets_what_it_asks_for(target, args, expected):
    assert values(target, **args) == expected


def test_completions_are_turns_if_the_datas_prompts_are():
    rows = [replace(REASONED, messages=[{"role": "user", "content": "Why?"}])]
    assert values("own.lengths", rows) == [1]


@pytest.mark.parametrize(
    ("target", "args", "cause"),
    [
        (
            "own.near",
            {"targte": 1},
            "has no parameter targte, which args sets. Did you mean target?",
        ),
        ("own.near", {"row": 1}, "args cannot set row"),
        ("own.needs_limit", {}, "missing a required argument: 'limit'"),
        ("own.scaled", {"scael": 2}, "has no parameter scael"),
        ("own.TAGS", {}, "is no function"),
        ("own.too_few", {}, "f:1: the metric own.too_few returned [1], and not a list of 2"),
        ("own.scaled", {}, "f:1: the metric own.scaled raised KeyError"),
    ],
)
def test_a_wrong_call_is_named(target, args, cause):
    with pytest.raises(UserError) as error:
        values(target, **args)
    assert cause in str(error.value)


def test_a_function_that_cannot_see_its_tags_is_warned_of(caplog):
    warn_once.cache_clear()
    values("own.near")
    assert not caplog.text
    values("own.blind")
    assert "Give it a `reasoning` parameter" in caplog.text


def test_the_total_leaves_out_rewards_that_do_not_apply_and_takes_a_rows_own_f1():
    rewards = metrics_of([{"name": "json_f1", "weight": 3}, {"_target_": "own.never", "weight": 1}])
    rows = [replace(PLAIN, answer="[1, 2, 3]", reference="[1]")]
    assert score_answers(rows, rewards)["reward"] == [(1.5, [1.5, 1], None)]
    assert score_answers(rows, rewards[1:])["reward"] == [(None, [0, 0], None)]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("needs_solution", "needs `solution`, which is neither in `args` nor a field"),
        ("needs_limit", "Set further parameters in `args`"),
    ],
)
def test_check_catches_a_reward_that_cannot_be_called(cli, basics, reward, cause):
    answer = cli("check", *basics, *grpo(reward))
    assert (answer.status, cause in answer.err) == (2, True), answer.err


def test_a_training_answer_that_is_no_json_is_named(cli, basics):
    rows = [{"prompt": str(n), "completion": "oops" if n == 2 else "[1]"} for n in range(4)]
    tiny.write_rows("prompts.jsonl", rows)
    answer = cli(*basics, *grpo("{name:json_f1}"), "data.holdout=0")
    assert (answer.status, "prompts.jsonl:3: json_f1" in answer.err) == (2, True), answer.err


def test_rewards_that_are_none_count_nowhere(train, cli):
    run = train(*grpo("odd_rows", "never"), "train.max_steps=4", "train.log_every=4")
    calls = list(map(json.loads, Path("calls.jsonl").read_text().splitlines()))

    def mean(lists):
        given = [score for scores in lists for score in scores if score is not None]
        return pytest.approx(sum(given) / len(given))

    assert [step for step, _ in calls if step < 4] == [0, 1, 2, 3]
    in_training = mean(scores for step, scores in calls if step < 4)
    assert tiny.losses(run, "train_odd_rows") == tiny.losses(run, "train_reward") == [in_training]
    assert not tiny.losses(run, "train_never")
    before = mean([calls[0][1]])
    assert run.summary.initial_scores == {"reward": before, "odd_rows": before}
    assert all(weight.isfinite().all() for weight in tiny.weights(run).values())
    assert cli("report", run.path).status == cli("eval", run.path, "--out=rows.csv").status == 0
    assert "already trained" in cli(f"recipe={run.path}").err


@pytest.mark.slow
def test_both_signatures_train_the_same_weights(train):
    ours, trls = (tiny.weights(train(*grpo(name))) for name in ("spaces", "all_spaces"))
    assert any(weight.any() for name, weight in ours.items() if "lora_B" in name)
    assert all(ours[name].equal(trls[name]) for name in ours)


def test_args_count_in_the_id_and_in_the_trust_record_as_code_does(basics):
    def ids(*settings):
        entries = [f"{{_target_:own.near{args}}}" for args in ("", ",args:{}", ",args:{target:9}")]
        lines = ([each.replace("ENTRY", entry) for each in settings] for entry in entries)
        plain, empty, other = (resolve(compose([*basics, *each]).recipe).id for each in lines)
        return plain == empty, plain == other

    assert ids("metrics=[ENTRY]") == (True, True)
    assert ids("metrics=[ENTRY]", "train.best_by=near", "train.keep_best=true") == (True, False)
    assert ids("objective=grpo", "objective.rewards=[ENTRY]") == (True, False)
    at_default = compose([*basics, "metrics=[{name:json_f1,args:{ignore_null:false}}]"])
    assert at_default.recipe.metrics == ["json_f1"]
    entries = [{"_target_": "own.near", "args": {"target": n}} for n in (1, 2)]
    first, second = entry_permissions("metrics", entries)
    assert first.content != second.content


def test_scores_are_computed_again_and_not_compared_when_their_meaning_changes(
    train, cli, monkeypatch
):
    def scored(target, *more):
        near = f"{{_target_:own.near,args:{{target:{target}}}}}"
        return train("train.max_steps=1", "merge=false", f"metrics=[token_f1,{near}]", *more)

    def ranked(name):
        return runner.api.report([old, new], metric=name).verdict

    with monkeypatch.context() as patch:
        patch.setattr(metrics, "_REVISIONS", {})
        patch.setitem(metrics.text_metrics.BY_NAME, "token_f1", lambda answer, reference: 1.0)
        old = scored(1000)
    new = scored(2000, "train.learning_rate=1e-3")
    before = dict(old.summary.scores)
    assert all("define it differently" in ranked(name) for name in ("token_f1", "near"))
    assert scored(1000).summary.scores["token_f1"] < before["token_f1"] == 1
    assert "define it differently" not in ranked("token_f1")
    again = scored(2000)
    assert (again.id, again.summary.scores["near"]) == (
        old.id,
        pytest.approx(before["near"] - 1000),
    )
    assert "define it differently" not in ranked("near")
