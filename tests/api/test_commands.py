"""Each function of `runner.api` gives what its command prints with `--json`."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import runner
from runner import api
from runner.errors import UserError
from runner.export import gguf
from runner.runs import checksums

from support import tiny
from support.tickets import table


def json_of(result):
    """Returns a result, or a list of results, as it is read back from JSON."""
    value = result.as_json() if hasattr(result, "as_json") else [x.as_json() for x in result]
    return json.loads(json.dumps(value))


def test_train(cli, basics):
    result = api.train(None, basics)
    assert (result.sweep, result.recipe.train.max_steps) == (None, 6)
    assert json_of(result.run.summary) == cli(*basics, "--json").json


@pytest.mark.slow
def test_train_returns_a_sweep_even_if_every_trial_fails(cli, basics):
    sweep = api.train(None, [*basics, "adapter.rank=2,4"], multirun=True).sweep
    assert json_of(sweep) == cli("-m", *basics, "adapter.rank=2,4", "--json").json
    assert (sweep.winner, sweep.has_failures) == (sweep.runs[0], False)
    too_fast = [*(line for line in basics if "rate" not in line), "train.learning_rate=1e30,1e31"]
    failed = api.train(None, too_fast, multirun=True).sweep
    assert (failed.winner, failed.has_failures) == (None, True)


def test_check(cli, basics):
    settings = [*basics, "data.also_eval.more=rows.jsonl", "metrics=[exact_match]"]
    check = api.check(None, settings)
    printed = cli("check", *settings, "--json").json
    assert json_of(replace(check, available_memory_mb=printed["available_memory_mb"])) == printed
    assert (check.status, check.steps, check.data.rows_read) == ("new", 6, 25)
    assert (printed["rows_read"], check.also_eval["more"].rows) == (25, 25)
    without_file = [line for line in settings if not line.startswith("data.train")]
    assert api.check(None, without_file, data=tiny.CONVERSATIONS).lengths == check.lengths
    assert api.runs() == []


def test_preview(cli, basics):
    rows = list(api.preview(None, basics, rows=None, held_out=True))
    assert json_of(rows) == cli("preview", *basics, "--rows=all", "--held-out", "--json").json
    (row,) = api.preview(None, basics, rows=1)
    (trained,) = [text for text, is_trained in row.spans() if is_trained]
    assert f"[[{trained}]]" in cli("preview", *basics, "--rows=1").out
    with pytest.raises(UserError, match="rows: expected a whole number from 1 up, not 0"):
        api.preview(None, basics, rows=0)


def test_init(cli):
    recipe = api.init("mine", {"data.train": "rows.jsonl", "train": {"max_steps": 5}})
    text = recipe.path.read_text()
    with pytest.raises(UserError, match="exists"):
        api.init("mine", {"data.train": "rows.jsonl"})
    recipe.path.unlink()
    command = ["init", "mine", "data.train=rows.jsonl", "train.max_steps=5", "--json"]
    assert json_of(recipe) == cli(*command).json
    assert recipe.path.read_text() == text


def test_recipes_and_compose(cli):
    Path("more/recipe").mkdir(parents=True)
    Path("more/recipe/extra.yaml").write_text("# One more.\ndefaults: [snip_lora]\nseed: 5\n")
    catalog = api.recipes(config_dir="more")
    assert json_of(catalog) == cli("recipes", "--config-dir=more", "--json").json
    assert (catalog.recipes["extra"], "dora" in catalog.options["adapter"]) == ("One more.", True)
    assert api.recipe_schema() == cli("recipes", "--schema").json
    assert api.recipe_keys() == cli("recipes", "--keys").out

    composed = api.compose("extra", {"adapter.rank": 2}, config_dir="more")
    command = ["recipe=extra", "adapter.rank=2", "--config-dir=more", "--cfg=job", "--json"]
    assert json_of(composed) == cli(*command).json
    assert (composed.recipe.seed, composed.recipe.adapter.rank) == (5, 2)
    with pytest.raises(UserError, match="there is no folder missing"):
        api.recipes(config_dir="missing")


def test_runs_diff_and_report(train, cli):
    slow = train("train.learning_rate=1e-5", "name=slow")
    fast = train()

    listed = api.runs(sort="eval_loss")
    assert json_of(listed) == cli("runs", "--sort=eval_loss", "--json").json
    assert [entry.run for entry in listed] == [fast, slow]
    assert [entry.run for entry in api.runs("slow")] == [slow]
    assert api.disk_usage() > sum(entry.disk_bytes for entry in listed)

    diff = api.diff(slow, fast.id)
    assert json_of(diff) == cli("diff", slow.id, fast.id, "--json").json
    assert diff.settings["train.learning_rate"] == [1e-5, 1e-2]
    assert diff.scores["eval_loss"].values == [slow.summary.eval_loss, fast.summary.eval_loss]

    report = api.report([slow, fast])
    assert (report.runs, fast.id in report.path.read_text()) == ([fast.id, slow.id], True)
    assert json_of(report) == cli("report", slow.id, fast.id, "--json").json
    with pytest.raises(UserError, match="an input file"):
        api.report(fast, out="rows.jsonl")


def test_merge_and_export(train, cli):
    run = train("merge=false")
    merge = api.merge(run)
    assert (merge.is_new, merge.path.is_dir(), api.merge(run.id).is_new) == (True, True, False)
    assert json_of(merge) == cli("merge", run.id, "--json").json

    folder = run.path / "gguf-q8_0"
    folder.mkdir()  # These files stand in for those of llama.cpp's converter.
    for name in (gguf.WEIGHTS, gguf.MODELFILE):
        (folder / name).write_text(name)
    checksums.seal(folder)
    export = api.export(run, quantize="Q8_0")
    assert json_of(export) == cli("export", run.id, "--quantize=Q8_0", "--json").json
    assert (export.path, export.grammar) == (folder / gguf.WEIGHTS, None)
    with pytest.raises(UserError, match="quantize takes one of"):
        api.export(run, quantize="q9")


def test_evaluate_writes_predictions(train, cli):
    run = train()
    evaluation = api.evaluate(run, exact_match=True, out="api.csv")
    printed = cli("eval", run.id, "--exact-match", "--out=cli.csv", "--json").json
    assert json_of(evaluation) == printed
    assert table("api.csv") == table("cli.csv")
    assert len(table("api.csv")) == len(evaluation.predictions) == run.summary.eval_examples


def test_answer_answer_file_and_chat(train, cli, monkeypatch):
    run = train()
    options = api.GenerationOptions(max_new_tokens=4, temperature=1, seed=2)
    command = ["generate", run.id, "--max-new-tokens=4", "--temperature=1", "--seed=2"]
    command += ["--compare", "--json"]

    pieces = []
    answer = api.answer(run, "the fox", options, compare=True, on_text=pieces.append)
    assert json_of(answer) == cli(*command, "the fox").json
    assert "".join(pieces) == answer.reply.text

    seen = []
    answers = api.answer_file(
        run, "rows.jsonl", options, out="api.csv", compare=True, on_answer=seen.append
    )
    assert json_of(answers) == cli(*command, "--file=rows.jsonl", "--out=cli.csv").json
    assert (seen, table("api.csv")) == (answers, table("cli.csv"))

    chat = api.chat(run, options, compare=True)
    turns = [chat.say("the fox"), chat.say("the owl")]
    chat.forget()
    turns.append(chat.say("the fox"))
    monkeypatch.setattr("sys.stdin", io.StringIO("the fox\nthe owl\n/new\nthe fox\n"))
    assert json_of(turns) == cli(*command).json
    assert turns[0] == turns[2] == answer


@pytest.mark.parametrize(
    ("option", "value"),
    [("max_new_tokens", 0), ("top_k", 1.5), ("seed", True), ("temperature", float("nan"))],
)
def test_generation_options_have_the_limits_of_the_flags(cli, option, value):
    with pytest.raises(UserError, match=f"^{option}: expected a") as refusal:
        api.GenerationOptions(**{option: value})
    flag = f"--{option.replace('_', '-')}={value}"
    assert str(refusal.value).removeprefix(option) in cli("generate", "RUN", "hi", flag).err


def test_forecast(cli):
    frame = pd.DataFrame({"month": [f"{2000 + n // 12}-{n % 12 + 1:02}" for n in range(90)]})
    frame["sold"] = [100 + 10 * (n % 4) for n in range(90)]
    frame.to_csv("sold.csv", index=False)
    settings = ["data.train=sold.csv", "data.series={history:8,horizon:4,bins:50}"]
    settings += ["model.architecture.hidden_size=32", "model.architecture.intermediate_size=64"]
    settings += ["train.max_steps=2", "tracker=none", "hardware=cpu"]
    run = runner.run("timeseries_scratch", settings)

    forecasts = api.forecast(run, "sold.csv", samples=4, backtest=2, out="next.csv")
    command = ["forecast", run.id, "sold.csv", "--samples=4", "--backtest=2", "--json"]
    assert json_of(forecasts) == cli(*command).json
    (from_file,) = forecasts
    assert (from_file.backtest.seasonal_error, len(table("next.csv"))) == (0, 4)
    (from_rows,) = api.forecast(run, frame, samples=4, backtest=2)
    assert replace(from_rows, source=from_file.source) == from_file
    with pytest.raises(UserError, match="horizon: expected a whole number from 1 to 10000"):
        api.forecast(run, frame, horizon=0)


def test_clean_and_rm(train, cli):
    run = train()
    assert api.clean([]).items == api.rm([]).items == []

    plan = api.clean(dry_run=True)
    assert json_of(plan) == cli("clean", "--dry-run", "--json").json
    assert (plan.deleted, run.model_dir.is_dir()) == (False, True)
    later = train("seed=1")
    assert json_of(plan.delete()) == json_of(plan) | {"deleted": True}
    assert (run.model_dir.is_dir(), later.model_dir.is_dir()) == (False, True)
    assert api.clean(later).deleted
    assert not later.model_dir.exists()

    printed = cli("rm", run.id, "--dry-run", "--json").json
    assert json_of(api.rm(run.id, dry_run=True)) == printed
    assert json_of(api.rm(run)) == printed | {"deleted": True}
    assert [entry.run for entry in api.runs()] == [later]
