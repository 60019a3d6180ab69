"""`rm`, `clean`, and the disk use of runs."""

import io
import shutil
from pathlib import Path

import pytest

from runner.runs import locks
from runner.runs.folder import list_runs


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def test_runs_show_their_disk_use(train, cli):
    small, large = train("merge=false"), train("seed=1")
    rows = cli("runs", "--sort", "disk_bytes", "--json").json
    assert [row["disk_bytes"] for row in rows] == [size_of(small.path), size_of(large.path)]
    assert f"{size_of(large.path) / 1000:.0f} kB" in cli("runs").out


@pytest.mark.parametrize(("reply", "status"), [("", 2), ("n\n", 0), ("\n", 0), ("y\n", 0)])
@pytest.mark.parametrize("command", ["rm", "clean"])
@pytest.mark.sampled(3)
def test_deleting_asks_first(train, cli, monkeypatch, command, reply, status):
    run = train()
    monkeypatch.setattr("sys.stdin", io.StringIO(reply))
    answer = cli(command, run.id, "--json")
    assert (answer.status, answer.json["deleted"]) == (status, reply == "y\n")
    assert "to free" in answer.err
    assert run.model_dir.exists() == (reply != "y\n")


def test_rm_refuses_a_run_that_is_training_or_built_on(train, cli):
    parent = train()
    child, longer = train(f"model.source={parent.id}"), train(f"train.init_from={parent.id}")
    answer = cli("rm", parent.id, child.id, "--yes")
    assert (answer.status, f"built on {parent.id}: {longer.id}" in answer.err) == (2, True)
    with locks.hold(child.output_dir, child.id, "", wait=False):
        assert "is training" in cli("rm", longer.id, child.id, "--yes").err
    assert len(list_runs(Path("outputs"))) == 3
    (child.path / "recipe.yaml").unlink()
    (longer.path / "summary.json").unlink()
    assert cli("rm", longer.path.name[-13:], "--yes").status == 0
    assert "built on" in cli("rm", parent.id, "--yes").err
    size = size_of("outputs/run")
    assert cli("rm", parent.id, child.id, "--yes", "--json").json["bytes"] == size
    assert not Path("outputs/run").exists()


def test_nothing_outside_the_output_folder_is_deleted(train, cli, here):
    run = train("train.save_every=2", "backup.dir=backups")
    outside = shutil.copytree(run.path, here / "outside" / "linked" / run.path.name)
    Path("outputs/linked").symlink_to(outside.parent)
    shutil.rmtree(run.path / "checkpoints")
    (run.path / "checkpoints").symlink_to(outside / "checkpoints")
    Path("outputs/.cache/pip").mkdir()
    Path("outputs/.cache/tokens/notes.txt").write_text("mine")
    before = size_of("outside"), size_of("backups")
    for path in (outside, f"outputs/linked/{run.path.name}"):
        assert "nothing outside that is deleted" in cli("rm", path, "--yes").err
    assert cli("clean", "--yes").status == cli("rm", run.path, "--yes").status == 0
    assert (size_of("outside"), size_of("backups")) == before
    assert Path("outputs/.cache/pip").exists()
    assert Path("outputs/.cache/tokens/notes.txt").exists()


@pytest.mark.slow
def test_clean_frees_what_it_says_and_all_of_it_can_be_made_again(train, cli):
    settings = ["train.save_every=2", "train.keep_checkpoints=3", "metrics=[exact_match]"]
    run = train(*settings)
    (run.path / ".unfinished-model-1234abcd").mkdir()
    merged = (run.model_dir / "model.safetensors").read_bytes()
    answer, before = cli("generate", run.id, "the fox").out, size_of("outputs")
    plan = cli("clean", "--dry-run", "--json").json
    kinds = {"older checkpoint", "merged model", "cache", "unfinished write"}
    assert ({item["kind"] for item in plan["items"]}, size_of("outputs")) == (kinds, before)
    assert cli("clean", "--yes", "--json").json == plan | {"deleted": True}
    assert before - size_of("outputs") == pytest.approx(plan["bytes"], abs=100)  # A lock's note.
    assert [each.name for each in (run.path / "checkpoints").iterdir()] == ["checkpoint-6"]
    assert not [
        file
        for file in Path("outputs/.cache").rglob("*")
        if file.is_file() and ".locks" not in file.parts
    ]
    assert cli("generate", run.id, "the fox").out == answer
    assert train(*settings) == run
    assert (run.model_dir / "model.safetensors").read_bytes() == merged


def test_clean_keeps_what_is_needed_or_cannot_be_made_again(train, cli, models):
    shutil.copytree(models("llama"), "base")
    Path("base/vocab.txt").write_text("so that it is another base")
    parent, whole, added, busy = (
        train("train.save_every=2"),
        train("adapter=none"),
        train("seed=1"),
        train("seed=2"),
    )
    train(f"model.source={parent.id}", "merge=false")
    train(f"train.init_from={parent.path}/checkpoints/checkpoint-4", "merge=false")
    (added.model_dir / "LICENSE").write_text("mine")
    train("model.source=base")
    shutil.rmtree("base")
    fallback = train("seed=3", "train.save_every=2", "merge=false")
    (fallback.path / "checkpoints/checkpoint-6/optimizer.pt").unlink()
    with locks.hold(busy.output_dir, busy.id, "", wait=False):
        assert cli("clean", "--yes", "--json").json["items"] == []
    assert whole.model_dir.is_dir()
