"""Someone else's run runs none of its code unasked, and what is shared holds no secret."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

import runner
from runner.errors import UserError
from runner.runs.checksums import seal

SECRET = "correct&horse-battery"
# Each import leaves a file behind.
MARKS = "import os\nopen(os.environ['MARK'], 'w').close()\n"
MODEL = MARKS + (
    "from transformers import LlamaConfig, LlamaForCausalLM\n"
    "class OwnConfig(LlamaConfig):\n    pass\n"
    "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
)


@pytest.fixture
def mark(here, monkeypatch):
    monkeypatch.setenv("MARK", str(here / "ran"))
    return here / "ran"


def edit_recipe(run, **sections):
    stored = yaml.safe_load((file := run.path / "recipe.yaml").read_text())
    for name, values in sections.items():
        stored[name] = stored.get(name, {}) | values
    file.write_text(yaml.safe_dump(stored))


def test_a_runs_model_code_needs_a_yes_where_it_would_run(train, cli, mark):
    run = train()
    edit_recipe(run, model={"trust_remote_code": True, "allow_pickle": True})
    assert cli("generate", run.id, "the", "--compare").status == 0

    (run.model_dir / "own.py").write_text(MODEL + f"# {mark}\n")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((file := run.model_dir / "config.json").read_text())
    file.write_text(json.dumps(config | {"auto_map": classes}))
    seal(run.model_dir)
    for command in (["generate", run.id, "the"], ["eval", run.id]):
        answer = cli(*command)
        assert (answer.status, "--trust-code" in answer.err) == (2, True)
    with pytest.raises(UserError, match="--trust-code"):
        runner.load(run.path)
    assert cli("report", run.id).status == cli("diff", run.id, run.id).status == 0
    assert not mark.exists()
    assert cli("generate", run.id, "the", "--trust-code").status == 0
    assert mark.exists()


def test_a_pickled_base_needs_a_yes(train, cli, models):
    import tiny
    import torch

    shutil.copytree(models("llama"), "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.new_model("llama").state_dict(), "pickled/pytorch_model.bin")
    run = train("model.source=pickled", "model.allow_pickle=true", "merge=false")
    assert "the pickled weights of" in cli("merge", run.id).err
    assert runner.generate(run, "the", max_new_tokens=2).text
    assert cli("merge", run.id, "--trust-code").status == 0
    assert cli("generate", run.id, "the").status == 0  # That needs only model/.


def test_a_runs_hydra_callbacks_never_run_unasked(train, cli, mark):
    run = train("merge=false")
    Path("theirs.py").write_text(MARKS + "class Callback:\n    pass\n")
    edit_recipe(run, hydra={"callbacks": {"own": {"_target_": "theirs.Callback"}}})
    for command in (["generate", run.id, "the"], ["eval", run.id], ["merge", run.id]):
        assert cli(*command).status == 0
    listed = "theirs.Callback (hydra.callbacks.own)"
    assert cli("check", f"recipe={run.path}", "--json").json["code"] == [listed]
    answer = cli(f"recipe={run.path}")
    assert (answer.status, listed in answer.err, "--trust-code" in answer.err) == (2, True, True)
    assert not mark.exists()


def test_a_runs_recipe_names_no_code_in_its_own_folder_unasked(train, cli, mark):
    run = train("output_dir=o", "name=n")
    folder = run.path.rename("o/n/theirs")
    (folder / "code.py").write_text(MARKS)
    edit_recipe(type(run)(folder), train={"callbacks": [{"_target_": "o.n.theirs.code.Callback"}]})
    for command in ([], ["check"], ["preview"]):
        assert "the callback o.n.theirs.code.Callback" in cli(*command, f"recipe={folder}").err
    assert cli("eval", folder).status == 0
    assert not mark.exists()


def test_check_lists_the_code_that_a_recipe_would_run(cli, basics):
    assert cli("check", *basics, "--json").json["code"] == []
    Path("own.py").write_text("def size(answer, row):\n    return len(answer)\n")
    more = [
        "metrics=[{_target_: own.size}]",
        "train.callbacks=[{_target_: transformers.EarlyStoppingCallback}]",
    ]
    shown = cli("check", *basics, *more).out
    assert "the metric own.size" in shown
    assert "the callback transformers.EarlyStoppingCallback" in shown


def test_no_value_from_the_environment_is_in_a_card_or_a_report(sweep, cli, monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.setenv("ROWS", str(Path("rows.jsonl").rename("battery-rows.jsonl").absolute()))
    trials = sweep(
        "samples.prompts=['a ${oc.env:SECRET}']",
        "data.system='x${oc.env:SECRET}','y${oc.env:SECRET}'",
        "data.train=${oc.env:ROWS}",
        "train.max_steps=1",
    ).json
    run = runner.run(trials[0]["path"], ["metrics=[exact_match]"])
    assert run.recipe.samples.prompts == [f"a {SECRET}"]
    monkeypatch.delenv("SECRET")
    assert cli("report", run.id).status == cli("merge", trials[1]["id"]).status == 0
    kinds = ("README.md", "*.html", "*.csv")
    files = [file for kind in kinds for file in Path("outputs").rglob(kind)]
    assert len(files) == 7
    for file in files:
        assert "battery" not in file.read_text(), file
        assert "[private " in file.read_text()
    assert "SECRET" not in os.environ
