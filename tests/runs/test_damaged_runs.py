"""Whatever happens to a run's files, its base or its data, no command gives a wrong result."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import runner
from runner.cli.parsing import COMMANDS
from runner.errors import UserError
from runner.runs.folder import open_run
from runner.system.console import warn_once

from support import tiny
from support.paths import FIXTURES

JUDGED = ["metrics=[exact_match]", "data.choices=auto", "train.max_steps=2", "train.save_every=1"]


def delete(file, rng=None):
    file.unlink()


def cut(file, rng):
    """Truncates a file, often at a line's end, where a text file still parses."""
    content = file.read_bytes()
    size = rng.randrange(max(1, len(content) - 1))
    file.write_bytes(content[: rng.choice([size, content.rfind(b"\n", 0, size) + 1])])


def overwrite(file, rng):
    content = bytearray(file.read_bytes() or b"x")
    start = rng.randrange(len(content))
    size = len(content[start : start + rng.choice([1, 64, 4096])])
    content[start : start + size] = rng.choice([b"\0", b"\xff"]) * size
    file.write_bytes(content)


def nudge(folder):
    weights = load_file(file := Path(folder, "model.safetensors"))
    save_file({name: each * 1.01 for name, each in weights.items()}, file, {"format": "pt"})


@pytest.fixture
def own_base(basics, models):
    shutil.copytree(models("llama"), "base")
    basics[0] = "model.source=base"


def results(cli, basics, run, rng):
    """Returns each command's result by name, or None where it refused with a short message."""
    commands = {
        "generate": (["generate", run.path, "the red fox"], lambda found: found),
        "eval": (["eval", run.path], lambda found: found),
        "report": (["report", run.path], lambda found: found["verdict"]),
        "diff": (["diff", run.path, run.path], lambda found: (found["settings"], found["data"])),
        "merge": (
            ["merge", run.path],
            lambda _: (run.model_dir / "model.safetensors").read_bytes(),
        ),
        "again": (basics + JUDGED, lambda found: (found["id"], found["scores"])),
        "from its recipe": ([f"recipe={run.path}"], lambda found: (found["id"], found["scores"])),
        "other": ([*basics, "seed=1", "train.max_steps=1", "merge=false"], lambda f: f["scores"]),
        "clean": (["clean", "--dry-run"], lambda found: found["deleted"]),
        "runs": (["runs"], lambda found: {row["status"] for row in found} | {"finished"}),
    }
    found = {}
    for name in rng.sample(list(commands), len(commands)):
        answer = cli(*commands[name][0], "--json")
        message = answer.err.rpartition("Error: ")[2]
        assert not answer.status or (len(message) < 900 and "Traceback" not in answer.err)
        found[name] = None if answer.status else commands[name][1](answer.json)
    return found


PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(1)
def test_each_file_of_a_run_and_of_the_cache_is_damaged_in_turn(cli, basics, here, seed, part):
    run, rng = runner.run(None, basics + JUDGED), random.Random(f"{seed} {part}")
    shutil.copytree("outputs", "intact")
    files = sorted(f for f in Path("outputs").rglob("*") if f.is_file() and ".locks" not in f.parts)
    assert {"tokens", "scan", "adapter", "model"} <= {name for f in files for name in f.parts}
    right = results(cli, basics, run, rng)
    assert None not in right.values()
    assert not list(run.path.glob("*.damaged_*"))
    for number, file in list(enumerate(files))[part::PARTS]:
        shutil.rmtree("outputs")
        shutil.copytree("intact", "outputs")
        damage = (delete, cut, overwrite)[(number + seed) % 3]
        damage(file, rng)
        found = results(cli, basics, run, rng)
        refused = {name for name, result in found.items() if result is None}
        assert found == right | dict.fromkeys(refused), (file, damage)
        # Only these two cannot be made again by every command.
        assert not refused or file.name in ("summary.json", "recipe.yaml"), (file, damage, refused)


def test_the_damage_reaches_every_command_that_takes_a_run():
    others = {"recipes", "init", "check", "preview", "forecast", "export", "rm"}
    others.add("serve")  # It opens and loads a run by the same calls as `generate`.
    assert COMMANDS.keys() - others == {
        "generate",
        "eval",
        "report",
        "diff",
        "merge",
        "clean",
        "runs",
    }


@pytest.mark.parametrize("with_checksums", [True, False])
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_an_export_that_is_cut_short_or_deleted_is_rebuilt(train, cli, adapter, with_checksums):
    run, rng = train(f"adapter={adapter}", "train.keep_best=true"), random.Random(0)
    for name in ("model.safetensors", "adapter_model.safetensors", "tokenizer.json"):
        for file in sorted(run.path.glob(f"*[rl]/{name}")):
            whole = file.read_bytes()
            for each in [] if with_checksums else run.path.glob("*[rl]/SHA256SUMS"):
                each.unlink()
            file.write_bytes(whole[:-20]) if rng.random() < 0.6 else file.unlink()
            answer = cli("merge", run.id)
            assert f"is damaged ({name}" in answer.err
            assert file.read_bytes() == whole
    answer = cli("merge", run.id)
    assert (answer.err, "is already there" in answer.out) == ("", True)


def test_what_cannot_be_rebuilt_stays_where_it_is(train, cli):
    run = train("merge=false")
    shutil.rmtree(run.path / "checkpoints")
    weights, config = tiny.weights(run), run.adapter_dir / "generation_config.json"
    config.write_text(config.read_text() + "\n")
    answer = cli("generate", run.id, "the")
    assert (answer.status, "no final checkpoint" in answer.err) == (2, True)
    assert "delete its SHA256SUMS" in answer.err
    torch.testing.assert_close(tiny.weights(train("merge=false")), weights, atol=0, rtol=0)
    assert (next(run.path.glob("adapter.damaged_*")) / config.name).read_text().endswith("\n\n")


def test_a_damaged_stage_is_rebuilt_before_it_is_built_on(train, cli, basics):
    parent = train()
    child = cli(*basics, f"model.source={parent.id}", "--json").json["id"]
    overwrite(parent.model_dir / "model.safetensors", random.Random(1))
    assert "merge" in cli(*basics, f"model.source={parent.id}").err
    assert "has changed since it was trained: model.safetensors" in cli("eval", child).err
    cli("merge", parent.id)
    assert cli(*basics, f"model.source={parent.id}", "--json").json["id"] == child


def test_zeros_in_the_token_cache_change_no_weight(train):
    weights = tiny.weights(train())
    with next(Path("outputs/.cache/tokens").glob("*/train.arrow")).open("r+b") as file:
        file.seek(1500)
        file.write(bytes(1000))
    torch.testing.assert_close(tiny.weights(train(fresh=True)), weights, atol=0, rtol=0)


def test_a_replaced_base_is_refused_by_name(own_base, train, cli, basics):
    run = train("merge=false")
    Path("base/results.json").write_text("{}")
    assert cli("eval", run.id).status == 0
    nudge("base")
    for command in (["merge", run.id], ["eval", run.id], ["generate", run.id, "the"]):
        answer = cli(*command)
        assert answer.status == 2
        assert "has changed since it was trained: model.safetensors in" in answer.err
    assert not run.model_dir.exists()
    assert "differ in model.safetensors" in cli(*basics, f"train.init_from={run.id}").err


def test_init_from_goes_by_content_and_by_the_adapters_settings(own_base, train):
    run = train()
    shutil.move("base", "renamed")
    longer = train("model.source=renamed", f"train.init_from={run.id}", "adapter.dropout=0.1")
    assert longer.summary.initial_eval_loss == pytest.approx(run.summary.eval_loss)
    for setting in ("adapter.alpha=64", "adapter.rslora=true", "adapter.rank=4"):
        with pytest.raises(UserError, match=f": {setting.partition('=')[0]}="):
            train("model.source=renamed", f"train.init_from={run.id}", setting)
    (run.path / "checkpoints/checkpoint-6").rename(run.path / "checkpoints/checkpoint-5")
    with pytest.raises(UserError, match="no final checkpoint"):
        train("model.source=renamed", f"train.init_from={run.id}")


def test_eval_never_takes_trained_rows_for_held_out_ones(train, cli):
    run = train()
    tiny.write_rows("rows.jsonl", tiny.CONVERSATIONS[::-1])
    assert cli("eval", run.id, "--json").json[1]["eval_loss"] == pytest.approx(
        run.summary.eval_loss
    )
    tiny.write_rows(
        "rows.jsonl", [row | {"prompt": row["prompt"] + "?"} for row in tiny.CONVERSATIONS]
    )
    answer = cli("eval", run.id)
    assert (answer.status, "rows.jsonl has changed since" in answer.err) == (2, True)
    assert cli("eval", run.id, "data.eval=rows.jsonl").status == 0
    tiny.write_rows("rows.jsonl", tiny.CONVERSATIONS)
    assert "may have been trained on some" in cli("eval", run.id, "data.holdout=0.6").err


def test_a_bad_line_of_metrics_is_a_warning(train, cli, basics):
    rows = (run := train()).metrics
    with (run.path / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": \xff\n[1]\n{"loss": 1}\n')
    for command in (basics, ["report", run.id]):
        warn_once.cache_clear()
        answer = cli(*command)
        assert (answer.status, "metrics.jsonl:8 is damaged; 3 lines" in answer.err) == (0, True)
    assert run.metrics == rows


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
@pytest.mark.sampled(1)
def test_a_project_works_after_it_is_moved(here, models, cli, monkeypatch, how):
    old, new = here / "old", here / "elsewhere" / "new [1]"
    shutil.copytree(models("llama"), old / "base")
    shutil.move("rows.jsonl", old)
    monkeypatch.chdir(old)
    Path("own.jinja").write_text("Q: {prompt} A: {response}")
    recipe = ["model.source=base", "data.train=rows.jsonl", "data.template=own.jinja"]
    recipe += ["tracker=none", "train.max_steps=2", "merge=false", "backup.dir=backups"]
    first, second = cli("-m", *recipe, "adapter.rank=2,4", "--json").json
    cli("merge", first["id"])
    child = cli(*recipe, f"model.source={first['id']}", "--json").json["id"]
    commands = [["eval", child], ["eval", second["id"]], ["generate", child, "the", "--compare"]]
    before = [cli(*each, "--json").json for each in commands]

    new.parent.mkdir()
    how(old, new)
    monkeypatch.chdir(new)
    stamps = {file: file.stat().st_mtime_ns for file in old.rglob("*")}
    for command, expected in zip(commands, before, strict=True):
        found = json.dumps(cli(*command, "--json").json).replace(str(new), str(old))
        assert json.loads(found) == expected
    assert cli("merge", second["id"]).status == 0
    best = next(Path("outputs").glob("sweeps/*/best.yaml"))
    for source, expected in ((best, first["id"]), (open_run(child).path, child)):
        found = cli(f"recipe={source}", "--json").json
        assert (found["id"], Path(found["path"]).is_relative_to(new)) == (expected, True)
    assert Path(cli(f"recipe={best}", "seed=1", "--json").json["path"]).is_relative_to(new)
    assert "built on" in cli("rm", first["id"], "--yes").err
    assert {file: file.stat().st_mtime_ns for file in old.rglob("*")} == stamps
    assert old.exists() == (how is shutil.copytree)


def test_a_moved_project_of_the_first_release_opens_and_resumes(cli, here):
    shutil.copytree(FIXTURES / "moved_project", here, dirs_exist_ok=True)
    winner, child, paused = map(open_run, ("ra96d487f4aae", "rced1f0692502", "r3832a174cfb2"))
    assert cli("merge", child.id).status == 0
    losses = [row["eval_loss"] for row in cli("eval", child.id, "--json").json]
    assert losses == pytest.approx([winner.summary.eval_loss, child.summary.eval_loss], abs=1e-4)
    (best,) = Path("outputs").glob("sweeps/*/best.yaml")
    assert cli(f"recipe={best}", "hardware=cpu", "--json").json["path"] == str(winner.path)
    rates = ["train.learning_rate=1e-4,1e-3,1e-2,3e-2", "sweep=halving"]
    trials = cli("-m", f"recipe={best}", *rates, "--json").json
    assert [(each["steps"], Path(each["path"]).is_relative_to(here)) for each in trials] == [
        (steps, True) for steps in (12, 1, 1, 1)
    ]
    assert runner.run(paused.path).summary.resumed_from == 1
    tiny.assert_same_weights(paused, runner.run(paused.path, ["output_dir=unbroken"]), 1e-5)
    assert not Path("/old/project").exists()


def test_a_run_copied_out_on_its_own_writes_nothing_around_it(train, cli, here):
    run = train()
    alone = shutil.copytree(run.path, here / "home" / "downloads" / "theirs")
    shutil.rmtree(alone / "model")
    assert cli("merge", alone).status == cli("eval", alone).status == 0
    assert [each.name for each in (here / "home").iterdir()] == ["downloads"]


def test_the_same_command_tells_a_run_where_its_files_went(own_base, train, cli):
    run = train("merge=false")
    shutil.move("base", "other")
    shutil.move("rows.jsonl", "other.jsonl")
    assert "is gone from" in cli("merge", run.id).err
    assert train("model.source=other", "data.train=other.jsonl", "merge=false") == run
    assert cli("merge", run.id).status == cli("eval", run.id).status == 0
