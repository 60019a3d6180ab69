"""Each tracker ends with one run for an id, and each step once, also after a crash."""

import json
import shutil
import struct

import pytest

from runner.errors import RunFailed
from runner.runs.folder import mlflow_database

from support import tiny, wandb_server
from support.interruptions import during_step, stopped


def crash(train, *settings, **options):
    with during_step(4, lambda _: 1 / 0), pytest.raises(RunFailed):
        train("train.save_every=2", *settings, **options)


def crashed_and_resumed(train, tracker, *more):
    settings = [f"tracker={tracker}", "train.eval_every=3", *more]
    crash(train, *settings)
    return train("train.save_every=2", *settings)


def logged(run, name):
    return [(row["step"], pytest.approx(row[name])) for row in run.metrics if name in row]


def test_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = crashed_and_resumed(train, "tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for tag, name in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert [(each.step, each.value) for each in events.Scalars(tag)] == logged(run, name)
    assert len(tiny.losses(run)) == 6


@pytest.mark.slow
def test_mlflow(train, here, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run, other = (
        crashed_and_resumed(train, "mlflow"),
        train("tracker=mlflow", "output_dir='o 1%41?'"),
    )
    import mlflow

    for each in (run, other):
        client = mlflow.MlflowClient(mlflow_database(each.output_dir))
        (found,) = client.search_runs(
            [client.get_experiment_by_name("recipe-runner").experiment_id]
        )
        assert (found.info.run_name, found.info.status) == (each.path.name, "FINISHED")
        assert found.data.params["recipe.adapter.rank"] == "16"
        for name in ("loss", "eval_loss"):
            history = client.get_metric_history(found.info.run_id, name)
            assert sorted((point.step, point.value) for point in history) == logged(each, name)
    assert {path.name for path in here.iterdir()} == {"rows.jsonl", "outputs", "o 1%41?"}
    assert (other.output_dir / "mlflow.db").is_file()


@pytest.mark.parametrize("tracker", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_named(cli, basics, monkeypatch, tracker):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    answer = cli(*basics, f"tracker={tracker}")
    assert (answer.status, f'pip install ".[{tracker}]"' in answer.err) == (2, True)


@pytest.fixture
def wandb(monkeypatch, tmp_path_factory):
    """The wandb module, which reads the environment anew for this test and for the next."""
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
    import wandb

    wandb.teardown()
    yield wandb
    wandb.teardown()


@pytest.fixture
def server(wandb, monkeypatch):
    with wandb_server.serving() as server:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        wandb.teardown()


def offline_records(file):
    """Yields the records of a `.wandb` file, which is a LevelDB log with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts, block = file.read_bytes(), 7, b"", 32768
    while position + 7 <= len(data):
        if -position % block in range(1, 7):  # No chunk fits in the rest of this block.
            position += -position % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # The chunk is a whole record, or the last part of one.
            yield Record.FromString(parts)
            parts = b""


def offline_files(run):
    return sorted(run.path.glob("wandb/offline-run-*/*.wandb"))


def offline_exit_code(file):
    (code,) = (record.exit.exit_code for record in offline_records(file) if record.HasField("exit"))
    return code


def assert_mirrors(record, run):
    for name in ("loss", "eval_loss"):
        history = [(row["_step"], row[name]) for row in record.history if name in row]
        assert history == logged(run, name)


@pytest.mark.slow
def test_wandb_keeps_its_record_on_a_resume_and_takes_a_new_one_after_fresh(train, wandb):
    run = crashed_and_resumed(train, "wandb")
    (first,) = {file.stem for file in offline_files(run)}
    crash(train, "tracker=wandb", fresh=True)
    (second,) = {file.stem for file in offline_files(train("tracker=wandb"))}
    assert first != second
    assert all(name.startswith(f"run-{run.id}_") for name in (first, second))


@pytest.mark.slow
def test_wandb_offline_records_failures_alerts_and_samples(train, wandb):
    extras = ["alerts.loss_above=1", "alerts.after_step=2", "samples.prompts=[fox]"]
    run = crashed_and_resumed(train, "wandb", *extras)
    failed, finished = offline_files(run)
    assert (offline_exit_code(failed), offline_exit_code(finished)) == (1, 0)
    records = list(offline_records(finished))
    assert [record.alert.title for record in records if record.HasField("alert")] == [
        "Loss too high"
    ]
    table = json.loads(next(finished.parent.glob("files/media/table/samples_*")).read_text())
    assert (table["columns"], table["data"][0][0]) == (["prompt", "text"], "fox")
    assert not any(
        record.HasField("artifact") and record.artifact.type == "model" for record in records
    )


@pytest.mark.slow
def test_wandb_does_not_show_an_interrupted_run_as_finished(train, wandb):
    (file,) = offline_files(stopped(train, 2, "tracker=wandb"))
    assert offline_exit_code(file) == 255


@pytest.mark.slow
def test_wandb_online_has_one_record_with_each_step_once(train, server):
    run = crashed_and_resumed(train, "wandb")
    (record,) = server.runs.values()
    assert_mirrors(record, run)
    assert (record.group, record.exit_codes) == (run.summary.name, [1, 0])


@pytest.mark.slow
def test_a_record_deleted_in_wandb_blocks_neither_a_resume_nor_a_new_run(train, server):
    crash(train, "tracker=wandb")
    server.delete_all()
    with during_step(6, lambda _: 1 / 0), pytest.raises(RunFailed):
        train("tracker=wandb", "train.save_every=2")
    run = train("tracker=wandb", "train.save_every=2")
    (record,) = server.runs.values()
    assert_mirrors(record, run)
    assert record.exit_codes == [1, 0]

    server.delete_all()
    shutil.rmtree(run.path)
    run = train("tracker=wandb")
    (record,) = server.runs.values()
    assert_mirrors(record, run)


@pytest.mark.slow
def test_wandb_continues_a_record_that_has_the_runs_own_id(train, server):
    run = stopped(train, 2)
    (run.path / f"wandb/run-20260101_120000-{run.id}").mkdir(parents=True)
    server.runs[run.id] = wandb_server.StoredRun()
    train("tracker=wandb")
    assert list(server.runs) == [run.id]
    assert_mirrors(server.runs[run.id], run)
