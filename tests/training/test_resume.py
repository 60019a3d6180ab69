"""Stops, damage and full disks: the same command ends with the weights of an unbroken run."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import runner
from runner import experiment
from runner.config.compose import compose
from runner.errors import RunFailed, UserError
from runner.runs import checkpoints, locks
from runner.runs.folder import list_runs, open_run
from runner.runs.request import Request

from support import tiny
from support.interruptions import NOISY, assert_unbroken, during_step, signalled, stopped
from support.paths import FIXTURES, ROOT


@pytest.mark.parametrize(
    "settings",
    [
        NOISY,
        [*NOISY, "trainer=sft", "hardware=4bit"],
        ["adapter=none", "optimizer=adamw_8bit", "train.max_steps=9"],
        ["adapter=lokr", "optimizer=prodigy", "train.learning_rate=1", "train.max_steps=20"],
    ],
    ids=["lora", "sft", "8-bit", "prodigy"],
)
@pytest.mark.sampled(2)
def test_a_stop_inside_the_second_epoch_changes_nothing(train, settings):
    assert stopped(train, 7, *settings).summary.status == "interrupted"
    run = train(*settings)
    assert run.summary.resumed_from == 7
    assert_unbroken(run, train(*settings, "output_dir=unbroken"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_finishes_the_step_and_says_how_to_continue(cli, basics, number, status):
    with signalled(3, number):
        answer = cli(*basics)
    assert (answer.status, "after step 3" in answer.err, "same command" in answer.err) == (
        status,
        True,
        True,
    )


def test_a_second_ctrl_c_exits_at_once():
    script = "import signal, runner.system.signals as s\nwith s.deferring():\n"
    script += " for _ in 'ab': signal.raise_signal(2); print('on', flush=True)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (130, "on\n")


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b""), flip_a_byte])
@pytest.mark.sampled(1)
def test_any_damage_to_any_file_falls_back_to_the_checkpoint_before(train, cli, basics, damage):
    settings = [*NOISY, "train.keep_best=true", "merge=false"]
    reference, run = train(*settings, "output_dir=unbroken"), stopped(train, 7, *settings)
    shutil.move(run.path, "kept")
    files = sorted(path.name for path in Path("kept/checkpoints/checkpoint-7").iterdir())
    assert files == sorted({*checkpoints.FILES} - {checkpoints.SHARDED_STATE})
    for name in files:
        shutil.rmtree(run.path, ignore_errors=True)
        shutil.copytree("kept", run.path)
        damage(run.path / "checkpoints/checkpoint-7" / name)
        assert "checkpoint-7 is damaged" in cli(*basics, *settings).err
        assert run.summary.resumed_from == 6
        assert_unbroken(run, reference)


def test_a_run_killed_just_after_its_pause_was_saved_does_not_train_on(basics):
    recipe, halfway = compose(basics).recipe, Request(pause_at=0.5)
    run = experiment.run(recipe, halfway)
    paused = run.summary
    run.save_summary(paused.updated({"status": "running", "steps": 0}))
    again = experiment.run(recipe, halfway).summary
    assert (again.status, again.steps, again.scores) == ("paused", 3, paused.scores)


def test_starting_over_is_announced(train, cli, basics):
    (stopped(train, 1).path / "checkpoints/checkpoint-1/optimizer.pt").unlink()
    assert "No checkpoint is usable" in cli(*basics).err


def test_an_error_in_a_resumed_run_never_restarts_it(train):
    run = stopped(train, 3)
    with during_step(5, lambda _: 1 / 0), pytest.raises(RunFailed, match="ZeroDivisionError"):
        train()
    assert run.summary.status == "failed"
    assert "Traceback" in (run.path / "run.log").read_text()
    assert train().summary.resumed_from == 3
    assert_unbroken(run, train("output_dir=unbroken"))


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_nan_fails_the_run_before_it_reaches_a_checkpoint(cli, basics, what):
    def poison(engine):
        weight = next(weight for weight in engine.model.parameters() if weight.requires_grad)
        if what == "loss":
            weight.data.fill_(torch.nan)
        else:
            weight.register_hook(lambda gradient: gradient * torch.inf)

    with during_step(2, poison):
        assert cli(*basics, "train.save_every=1").status == 1
    (run,) = list_runs(Path("outputs"))
    assert (run.summary.status, run.summary.steps) == ("failed", 1)
    assert [(alert.step, alert.title) for alert in run.summary.alerts] == [
        (2, f"Non-finite {what}")
    ]
    assert [path.name for path in checkpoints.list_checkpoints(run)] == ["checkpoint-1"]


@pytest.mark.parametrize("limit", [20_000, 45_000])
def test_a_disk_that_fills_during_a_save_loses_no_earlier_checkpoint(train, limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            during_step(3, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))),
            pytest.raises(RunFailed, match=r"Could not write .*checkpoint-4: .*too large"),
        ):
            train("train.save_every=2", "train.keep_checkpoints=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert train().summary.resumed_from == 2


def test_a_disk_without_room_is_noticed_before_training(cli, basics, monkeypatch):
    Path("file").touch()
    assert "Could not write" in cli(*basics, "output_dir=file/outputs").err
    monkeypatch.setattr("runner.runs.storage.free_bytes", lambda path: 1000)
    assert "MB free" in cli(*basics).err
    assert not list_runs(Path("outputs"))


def test_a_failure_while_exporting_does_not_cost_the_training(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("peft.PeftModel.save_pretrained", lambda *unused, **more: 1 / 0)
        with pytest.raises(RunFailed):
            train()
    assert train().summary.resumed_from == 6


def test_a_held_run_names_its_holder_and_a_dead_holder_blocks_nothing(train, cli, basics, here):
    run = stopped(train, 2)
    run.save_summary(run.summary.model_copy(update={"status": "running"}))
    assert run.summary.status == "interrupted"
    with locks.hold(here / "outputs", run.id, "it", wait=False):
        assert run.summary.status == "running"
        assert f"in use by process {os.getpid()}" in cli(*basics, "--fresh").err
    assert train().summary.status == "finished"


def test_backups_are_pruned_and_restore_a_lost_run(train):
    settings = [*NOISY, "backup.dir=safe", "backup.keep=2"]
    run = stopped(train, 7, *settings)
    folder = Path("safe", run.id)
    assert sorted(path.name for path in folder.iterdir()) == [
        "checkpoint-6.tar.gz",
        "checkpoint-7.tar.gz",
    ]
    with tarfile.open(folder / "checkpoint-7.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("checkpoint-7/../../../escaped"), io.BytesIO())
    shutil.rmtree("outputs")
    assert train(*settings).summary.resumed_from == 6
    assert not list(Path().rglob("escaped"))
    assert_unbroken(run, train(*NOISY, "output_dir=unbroken"))
    assert train(*settings, fresh=True).summary.resumed_from is None


def test_a_failed_backup_is_an_alert_and_no_more(train):
    summary = train("backup.dir=rows.jsonl").summary
    assert (summary.status, [alert.title for alert in summary.alerts]) == (
        "finished",
        ["Backup failed"],
    )


@pytest.mark.slow
def test_trackio_has_one_run_for_each_id_with_each_step_once(train, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path_factory.getbasetemp() / "trackio"))
    settings = [
        "tracker=trackio",
        "train.save_every=2",
        "alerts.loss_above=1",
        "alerts.after_step=2",
        "samples.prompts=[fox]",
    ]
    with during_step(4, lambda _: 1 / 0), pytest.raises(RunFailed):
        train(*settings)
    run, other = train(*settings), train(*settings, "seed=1")

    def ask(*question):
        command = [
            Path(sys.executable).with_name("trackio"),
            *question,
            "--project",
            "recipe-runner",
            "--json",
        ]
        return json.loads(subprocess.check_output(command))

    assert sorted(ask("list", "runs")["runs"]) == sorted([run.path.name, other.path.name])
    logged = ask("get", "metric", "--run", run.path.name, "--metric", "loss")["values"]
    assert [(each["step"], each["value"]) for each in logged] == list(
        enumerate(tiny.losses(run), 1)
    )
    alerts = ask("list", "alerts", "--run", run.path.name)["alerts"]
    assert [(alert["title"], alert["step"]) for alert in alerts] == [("Loss too high", 2)]


def test_init_from_starts_at_the_other_runs_weights(train):
    first = train("train.save_every=3", "train.eval_every=3")
    start, halfway, end = tiny.losses(first, "eval_loss")
    for origin, loss in ((first.id, end), (first.path / "checkpoints/checkpoint-3", halfway)):
        run = train(f"train.init_from={origin}")
        assert run.summary.initial_eval_loss == loss != start
        assert runner.run(run.path) == run != first
    with pytest.raises(UserError, match="another model or adapter"):
        train(f"train.init_from={first.id}", "adapter.rank=2")


def test_keep_best_and_patience_survive_a_resume(train, cli):
    settings = [
        "adapter=none",
        "train.max_steps=80",
        "train.eval_every=2",
        "train.keep_best=true",
        "train.patience=3",
    ]
    reference = train(*settings, "output_dir=unbroken")
    summary = reference.summary
    assert summary.stopped_early
    assert summary.steps == summary.best_step + 6 < 80
    assert summary.eval_loss == min(tiny.losses(reference, "eval_loss"))
    assert cli("eval", reference.path, "--json").json[-1]["eval_loss"] == pytest.approx(
        summary.eval_loss, abs=1e-5
    )
    stopped(train, summary.best_step + 3, *settings)
    resumed = train(*settings)
    assert resumed.summary.resumed_from == summary.best_step + 3
    assert_unbroken(resumed, reference)


def test_a_run_of_format_version_1_opens_and_resumes(here, cli):
    """The fixture is never made anew: it stands for what users have stored."""
    shutil.copytree(FIXTURES / "format_1", here, dirs_exist_ok=True)
    expected = json.loads(Path("unbroken.json").read_text())
    run = open_run(expected["id"])
    assert (run.summary.status, run.summary.steps, run.recipe.adapter.rank) == ("interrupted", 3, 2)
    answer = cli(f"recipe={run.path}", "--json")
    assert "other library versions" in answer.err
    assert (answer.json["id"], answer.json["resumed_from"]) == (expected["id"], 3)
    assert tiny.losses(run) == pytest.approx(expected["losses"], abs=1e-4)


def test_killed_at_random_moments(here):
    script = ROOT / "benchmarks/kill.py"
    done = subprocess.run([sys.executable, script, "--kills", "6"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 kills" in done.stdout
