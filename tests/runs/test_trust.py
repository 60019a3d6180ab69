"""Someone else's run runs none of its code unasked, and what is shared holds no secret."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

import runner
from runner.config.compose import compose
from runner.config.library import Library
from runner.config.schema import Model
from runner.errors import UserError
from runner.runs.checksums import seal
from runner.runs.recipe_code import model_permissions

from support import tiny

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


def test_a_runs_model_code_needs_consent_where_it_would_run(train, cli, mark):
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


def test_a_pickled_base_needs_consent(train, cli, models):
    import torch

    from support import tiny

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


@pytest.mark.parametrize("tracker", ["trackio", "tensorboard", "mlflow"])
@pytest.mark.sampled(1)
def test_a_value_from_the_environment_is_only_where_the_run_needs_it(
    sweep, cli, models, monkeypatch, tracker
):
    monkeypatch.setenv("SECRET", "battery")
    monkeypatch.setenv("SYSTEM", "stapler")
    shutil.copytree(models("llama"), "battery/base")
    shutil.move("rows.jsonl", "battery")
    trials = sweep(
        *("name=${oc.env:SECRET}", "samples.prompts=['a ${oc.env:SECRET}']", f"tracker={tracker}"),
        *("data.train=${oc.env:SECRET}/rows.jsonl", "model.source=${oc.env:SECRET}/base"),
        *("data.system=${oc.env:SYSTEM}", "metrics=[exact_match]", "backup.dir=outputs/backups"),
        *("train.max_steps=1", "seed=1,2"),
    ).json

    def holding(secret):
        files = (file for file in Path("outputs").rglob("*") if ".cache" not in file.parts)
        return {
            file.name
            for file in files
            if secret in str(file) or (file.is_file() and secret.encode() in file.read_bytes())
        }

    assert holding("battery") == {"recipe.yaml"}
    assert holding("stapler") == {"recipe.yaml", "chat_template.jinja"}
    (best,) = Path("outputs").glob("sweeps/*/best.yaml")
    assert cli(f"recipe={best}", "--json").json["id"] == trials[0]["id"]
    assert len(cli("runs", "battery", "--json").json) == 2


def test_a_stage_and_best_yaml_hide_a_folder_from_the_environment(sweep, cli, models, monkeypatch):
    monkeypatch.setenv("SCRATCH", "battery")
    monkeypatch.setenv("TASK", "1")
    Path("recipes").mkdir()
    stage = {"model": {"source": models("llama")}, "data": {"train": "rows.jsonl"}}
    stage |= {"train": {"max_steps": 1}, "tracker": {"kind": "none"}}
    Path("recipes/stage.yaml").write_text(json.dumps(stage, default=str))
    own = ["model.source=recipe:stage", "output_dir=${oc.env:SCRATCH}", "train.max_steps=1"]
    winner = sweep(*own, "name=task_${oc.env:TASK}", "seed=1,2").json[0]
    (best,) = Path("battery").glob("sweeps/*/best.yaml")
    for file in (best, *Path("battery").glob("*/*/summary.json")):
        assert "battery" not in file.read_text()
    assert cli(f"recipe={best}", "--json").json["id"] == winner["id"]
    assert "step 1/1" in Path(winner["path"], "run.log").read_text()


def test_a_recipe_beside_the_users_own_log_needs_no_consent(cli, models):
    lines = ["defaults: [override /tracker: none]", f"model: {{source: {models('llama')}}}"]
    tiny.write_rows("own.jsonl", tiny.CONVERSATIONS)
    Path("recipe.yaml").write_text("\n".join([*lines, "data: {train: own.jsonl}"]))
    for name in ("run.log", "metrics.jsonl"):
        Path(name).touch()
    assert cli("check", "recipe=recipe.yaml").status == 0


@pytest.fixture
def another_user(monkeypatch, tmp_path_factory):
    """Returns a function that switches to a user who has granted no permissions."""
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("other")))


def asks(answer):
    return answer.status == 2 and "--trust-code" in answer.err


@pytest.mark.parametrize("layout", ["beside", "linked", "no records"])
def test_a_runs_metric_needs_consent_wherever_its_module_lies(
    train, cli, mark, another_user, layout
):
    Path("theirs.py").write_text(MARKS + "def size(answer, row):\n    return len(answer)\n")
    run = train("metrics=[{_target_: theirs.size}]", "merge=false")
    assert cli("eval", run.id).status == 0
    another_user()
    mark.unlink()
    commands = [[f"recipe={run.path}"], ["check", f"recipe={run.path}/recipe.yaml"]]
    if layout == "no records":
        (run.path / "summary.json").unlink()
        (run.path / "identity.json").unlink()
    else:
        commands.append(["eval", run.id])
    if layout == "linked":
        Path("outputs").symlink_to(Path("outputs").rename("disk"))
    assert all(asks(cli(*command)) for command in commands)
    assert not mark.exists()

    assert cli(*commands[0], "--trust-code").status == 0
    assert all(cli(*command).status == 0 for command in commands)
    Path("theirs.py").write_text(MARKS + "def size(answer, row):\n    return 1\n")
    assert all(asks(cli(*command)) for command in commands)


def test_a_run_without_code_needs_no_consent_and_a_linked_outputs_works(train, cli, another_user):
    Path("disk").mkdir()
    Path("outputs").symlink_to("disk")
    run = train("metrics=[exact_match]", "backup.dir=${output_dir}/backups", "merge=false")
    another_user()
    for command in (["eval", run.id], ["merge", run.path], [f"recipe={run.path}", "seed=1"]):
        assert cli(*command).status == 0
    assert len(list(Path("disk/run").iterdir())) == 2


@pytest.mark.parametrize(
    "edit",
    [
        {"output_dir": "VICTIM"},
        {"output_dir": "../VICTIM"},
        {"backup": {"dir": "VICTIM"}},
        {"backup": {"dir": "VICTIM/../downloads/other"}, "name": "new"},
        {"data": {"system": "${oc.env:SECRET}"}},
        {"data": {"system": "\\${seed}${${name}:SECRET}"}, "name": "oc.env"},
        {"model": {"source": "recipe:snip_pretrain"}},
        {"sweep": {"over": {"backup.dir": ["VICTIM"]}}},
    ],
)
def test_a_runs_own_folders_and_variables_need_consent(train, cli, here, monkeypatch, edit):
    monkeypatch.setenv("SECRET", SECRET)
    (victim := here / "victim").mkdir()
    theirs = shutil.copytree(train("merge=false").path, here / "downloads" / "new" / "theirs")
    stored = yaml.safe_load((theirs / "recipe.yaml").read_text())
    for key, value in json.loads(json.dumps(edit).replace("VICTIM", str(victim))).items():
        stored[key] = stored.get(key, {}) | value if isinstance(value, dict) else value
    (theirs / "recipe.yaml").write_text(yaml.safe_dump(stored))
    # `check` starts no sweep, so it has no need to ask for that.
    for command in ([], ["-m", "seed=1,2"], *([] if "sweep" in edit else [["check"]])):
        assert asks(cli(*command, f"recipe={theirs}"))
    assert not any(victim.iterdir())


def test_a_finished_run_is_not_written_to_through_a_link(train, cli, basics):
    run = train("merge=false")
    Path("outputs/run").rename("elsewhere")
    Path("outputs/run").symlink_to("../elsewhere")
    assert "is a link" in cli(*basics).err
    assert not run.model_dir.exists()


def test_an_override_or_consent_lets_a_run_write_elsewhere(train, cli, another_user):
    run = train("merge=false", "backup.dir=backups")
    another_user()
    assert asks(cli(f"recipe={run.path}", "seed=1"))
    assert cli(f"recipe={run.path}", "seed=1", "backup.dir=mine").status == 0
    assert cli(f"recipe={run.path}", "seed=2", "--trust-code").status == 0
    assert cli(f"recipe={run.path}", "seed=3").status == 0
    assert [len(list(Path(name).iterdir())) for name in ("mine", "backups")] == [1, 3]


@pytest.mark.parametrize(
    "link",
    [
        *("RUN/run.log", "RUN/.step", "RUN/metrics.jsonl", ".locks/ID.owner", ".locks/ID.lock"),
        *(".locks/clean.owner", ".trackio/recipe-runner.db", "RUN/model/README.md"),
        *(".locks/", ".cache/", ".cache/answers/", "RUN/checkpoints/", "RUN/adapter/"),
        *("reports/", ".trackio/", "sweeps/"),
    ],
)
@pytest.mark.sampled(6)
def test_nothing_is_written_through_a_link(train, cli, here, link):
    run = train("metrics=[exact_match]", "merge=false")
    path = Path("outputs", link.replace("RUN", f"run/{run.path.name}").replace("ID", run.id))
    (outside := here / "outside").mkdir()
    if link.endswith("/") and path.exists():
        target = path.rename(outside / "target")
    elif link.endswith("/"):
        (target := outside / "target").mkdir()
    else:
        (target := outside / "target").write_text("mine")
        path.unlink(missing_ok=True)
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target)

    def state():
        return {x: x.is_file() and x.read_bytes() for x in outside.rglob("*")}

    before, recipe = state(), f"recipe={run.path}"
    for command in (["merge"], ["generate", "the"], ["eval"], ["report"]):
        assert cli(command[0], run.id, *command[1:]).status in (0, 2)
    cli(recipe, "metrics=[chrf]")
    (run.path / "summary.json").unlink()
    cli(recipe, "tracker=trackio")
    if link == "sweeps/":
        assert "is a link" in cli("-m", recipe, "seed=1,2").err
    assert state() == before


def test_an_id_cannot_lead_out_of_the_folder(train, cli, here):
    run = train("merge=false")
    summary = json.loads((file := run.path / "summary.json").read_text())
    file.write_text(json.dumps(summary | {"id": "../../mine"}))
    Path("mine.owner").write_text("mine")
    for command in (["merge", run.path], ["generate", run.path, "the"]):
        assert "summary.json is damaged" in cli(*command).err
    assert (Path("mine.owner").read_text(), Path("mine.lock").exists()) == ("mine", False)


def test_no_shipped_recipe_or_option_allows_code():
    library = Library()
    choices = [[f"recipe={name}"] for name in library.options("recipe")]
    choices += [[f"model={name}", "adapter=none"] for name in library.options("model")]
    for choice in choices:
        model = compose(choice).recipe.model
        assert (model.trust_remote_code, model.allow_pickle) == (False, False), choice


def test_a_local_folder_with_a_hub_models_name_needs_consent_for_its_code(here, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(here / "hub"))
    snapshot = here / "hub/models--some--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for name in ("config.json", "tokenizer_config.json"):
        (snapshot / name).write_text("{}")
    model = Model(source=["some/model"], revision="a" * 40, trust_remote_code=True)
    assert list(model_permissions(model)) == []

    Path("some/model").mkdir(parents=True)
    Path("some/model/config.json").write_text('{"auto_map": {"AutoConfig": "own.OwnConfig"}}')
    assert [permission.key for permission in model_permissions(model)] == [
        "model.trust_remote_code"
    ]
