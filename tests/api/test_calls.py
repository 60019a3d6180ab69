"""The Python API gives what the command line gives, from rows in memory."""

import functools
import importlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import runner
from runner.errors import RunFailed, UserError

from support import tiny

ROWS = tiny.CONVERSATIONS


@pytest.fixture
def settings(models):
    return {
        "model.source": models("llama"),
        "hardware": "cpu",
        "tracker": "none",
        "data.holdout": 0.2,
        "train": {"batch_size": np.int64(4), "max_steps": 6, "learning_rate": "1e-2"},
    }


def test_rows_in_memory_train_as_their_file_does(train, settings):
    run = runner.run(None, settings, data=ROWS)
    tiny.assert_same_weights(run, train("output_dir=other"))
    frame = pd.DataFrame(ROWS)
    for rows in (frame, datasets.Dataset.from_list(ROWS), frame.to_dict("list"), iter(ROWS)):
        assert runner.run(None, settings, data=rows) == run
    assert f"eval_loss: {run.summary.initial_eval_loss:.4f} -> " in repr(run)
    assert runner.evaluate(run).scores["eval_loss"] == pytest.approx(run.summary.eval_loss)
    other = runner.run(None, settings, data=ROWS[:20], eval_data=frame[20:])
    assert (other.summary.train_examples, other.summary.eval_examples) == (20, 5)


def test_a_dicts_texts_stay_text(here, settings):
    text = 'Say "${oc.env:HOME}", it\'s a,b [1] \\'
    run = runner.run(None, settings | {"data.system": text, "samples.prompts": [text]}, data=ROWS)
    assert (run.recipe.data.system, run.recipe.samples.prompts) == (text, [text])


def test_evaluate_and_generate_give_what_the_commands_give(train, cli):
    run = train()
    found = runner.evaluate(run, data=pd.DataFrame(ROWS), metrics=["token_f1"])
    command = ["eval", run.id, "data.eval=rows.jsonl", "metrics=[token_f1]"]
    assert repr(found) == cli(*command).out.rstrip()
    base, own = cli(*command, "--json").json
    assert found.scores["token_f1"] == own["token_f1"]
    assert found.bases[0].scores["eval_loss"] == base["eval_loss"]
    assert [row["prompt"] for row in found.predictions] == [row["prompt"] for row in ROWS]

    options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 3}
    flags = ["--max-new-tokens=5", "--temperature=1", "--seed=3", "--json"]
    expected = [each["text"] for each in cli("generate", run.id, "--file=rows.jsonl", *flags).json]
    prompts = [row["prompt"] for row in ROWS]
    for rows in (prompts, ROWS, pd.DataFrame(ROWS), pd.Series(prompts)):
        assert list(map(str, runner.generate(run.id, rows, **options))) == expected
    for one in (prompts[0], [{"role": "user", "content": prompts[0]}]):
        assert runner.generate(run, one, **options).text == expected[0]
    assert [r.text for r in runner.generate(run, ["", prompts[0]], **options)] == ["", expected[0]]


@pytest.mark.slow
def test_a_sweep_from_a_plain_script(here, settings, sweep):
    listed = settings | {"adapter.rank": [2, 4], "adapter.targets": ["q_proj"]}
    listed |= {"model.source": str(settings["model.source"])}
    listed["train"] = settings["train"] | {"batch_size": 4}
    Path("script.py").write_text(
        f"import runner\nfound = runner.sweep(None, {listed!r}, data='rows.jsonl')\n"
        "print(found)\nprint(found.winner.id, found.report.is_file(), len(found.runs))\n"
    )
    shown = subprocess.check_output([sys.executable, "script.py"], text=True)
    best, _ = sweep("adapter.rank=2,4", "adapter.targets=q_proj").json
    assert shown.endswith(f"{best['id']} True 2\n")
    assert shown.count("held-out loss  ") == 1


@pytest.mark.slow
def test_errors_name_their_cause(train, settings):
    run = train()
    for call, message in [
        (lambda: runner.run(None, settings | {"lora_r": 8}, data=ROWS), "adapter.rank"),
        (lambda: runner.run(None, settings, data=[]), "holds no rows"),
        (lambda: runner.run(None, settings, data=5), "list of dicts"),
        (
            lambda: runner.run(None, settings, data=[*ROWS, {"prompt": "a"}]),
            "jsonl:26: there is no",
        ),
        (lambda: runner.run(None, settings | {"metrics": [lambda: 1]}, data=ROWS), "in a module"),
        (lambda: runner.run(None, settings | {"sweep": "auto"}, data=ROWS), "runner.sweep"),
        (lambda: runner.generate(run, "a", temprature=1), "takes no temprature"),
        (lambda: runner.generate(run, "a", top_p=2), "top_p: expected a number"),
        (lambda: runner.generate(None, "a"), "Expected a run"),
        (lambda: runner.evaluate("nothing"), "is no run folder"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    with pytest.raises(RunFailed, match="Every trial failed"):
        runner.sweep(None, settings | {"train.learning_rate": [1e30, 1e31]}, data=ROWS)


def test_calls_in_one_process_do_not_disturb_each_other(train):
    noisy = ["adapter.dropout=0.2", "tracker=trackio"]
    first = train(*noisy, "output_dir=first")
    between = train("adapter=none", "hardware.threads=2", "tracker=trackio", "output_dir=between")
    runner.generate(between, "the", temperature=1)
    again = train(*noisy, "output_dir=again")
    tiny.assert_same_weights(first, again)
    for run in (first, between, again):
        database = sqlite3.connect(run.output_dir / ".trackio/recipe-runner.db")
        logged = database.execute("select run_name, step from metrics").fetchall()
        assert sorted(logged) == [(run.path.name, step) for step in range(7)]


def test_each_call_gives_its_own_warnings(train, capsys):
    Path("rows.csv").write_text("question,answer\ncafé,thé\ndéjà,voilà\n", "cp1252")
    for seed in range(2):
        run = train("data.train=rows.csv", "data.holdout=0", f"seed={seed}")
        assert capsys.readouterr().err.count("is read as cp1252") == 1
        runner.evaluate(run, data=Path("rows.csv"))
        assert capsys.readouterr().err.count("is read as cp1252") == 1


REWARDS = """
import functools

import time
import own_helper

SCALE, CONFIG, WORDS, CALLS, START = 1, {"target": 5}, ["fox"], 0, time.perf_counter()

def remembered(function):
    seen = {}
    @functools.wraps(function)
    def wrapper(answer, row):
        return seen.setdefault(answer, function(answer, row))
    return wrapper

MODEL = None

def load():
    global MODEL
    MODEL = MODEL or range(7)

@remembered
def counted(answer, row):
    global CALLS
    CALLS += 1
    load()
    return len(MODEL)

class Settings:
    def __init__(self):
        self.offset = own_helper.OFFSET

SETTINGS = Settings()

def configured(answer, row):
    shift = SETTINGS.offset - 10
    return shift + CONFIG["target"] + own_helper.OFFSET + sum(x in WORDS for x in ["fox", "owl"])

def timed(answer, row):
    return float(START > 0)

def doubled(function):
    @functools.wraps(function)
    def wrapper(answer, row):
        return 2 * function(answer, row)
    return wrapper

def size(answer, row, offset=1):
    return SCALE * offset

@doubled
def decorated(answer, row):
    return 3
"""


@pytest.fixture
def rewards(here, monkeypatch):
    Path("own_rewards.py").write_text(REWARDS)
    Path("own_helper.py").write_text("OFFSET = 10")
    monkeypatch.syspath_prepend(here)
    for name in ("own_rewards", "own_helper"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module("own_rewards")


def test_a_function_that_is_given_runs_as_it_is_or_is_refused(train, settings, rewards):
    run, size = train(), rewards.size
    for _ in range(2):
        scores = runner.evaluate(run, metrics=[size, rewards.decorated]).scores
        assert (scores["size"], scores["decorated"]) == (1, 6)

    def assert_refused(function):
        with pytest.raises(UserError, match=r"is not what own_rewards\.\w+ is in its file"):
            runner.evaluate(run, metrics=[function])
        with pytest.raises(UserError, match="is not what"):
            runner.run(None, settings | {"metrics": [function]}, data=ROWS)

    assert_refused(functools.update_wrapper(functools.partial(size, offset=100), size))
    assert_refused(rewards.doubled(size))
    assert_refused(rewards.doubled(rewards.decorated))
    assert_refused(rewards.decorated.__wrapped__)
    rewards.SCALE = 5
    assert_refused(size)


@pytest.mark.parametrize(
    "patch",
    [
        lambda module: module.CONFIG.update(target=100),
        lambda module: module.WORDS.append("owl"),
        lambda module: setattr(module.SETTINGS, "offset", 100),
        lambda module: setattr(module.own_helper, "OFFSET", 100),
    ],
)
def test_a_function_whose_settings_were_patched_is_refused(train, rewards, patch):
    run = train()
    assert runner.evaluate(run, metrics=[rewards.configured]).scores["configured"] == 16
    # The module that an import now gives is the one that the runner has used.
    for module in (importlib.import_module("own_rewards"), rewards):
        patch(module)
        with pytest.raises(UserError, match="is not what"):
            runner.evaluate(run, metrics=[module.configured])


def test_a_function_with_a_cache_or_a_counter_can_be_given_again(train, rewards):
    run = train()
    for _ in range(2):
        assert runner.evaluate(run, metrics=[rewards.counted]).scores["counted"] == 7
        rewards.counted("tried by hand", {})
    with pytest.raises(UserError, match=r"give \{'_target_': 'own_rewards.timed'\}"):
        runner.evaluate(run, metrics=[rewards.timed])
    assert runner.evaluate(run, metrics=[{"_target_": "own_rewards.timed"}]).scores["timed"] == 1
