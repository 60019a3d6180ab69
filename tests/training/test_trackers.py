"""Each tracker ends with one run for an id, and each step once, also after a crash."""

import pytest

from runner.errors import RunFailed
from runner.runs.folder import mlflow_database

from support import tiny
from support.interruptions import during_step


def crashed_and_resumed(train, tracker):
    settings = [f"tracker={tracker}", "train.save_every=2", "train.eval_every=3"]
    with during_step(4, lambda _: 1 / 0), pytest.raises(RunFailed):
        train(*settings)
    return train(*settings)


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


@pytest.mark.slow
def test_wandb_keeps_its_record_on_a_resume_and_takes_a_new_one_after_fresh(train):
    def records(run):
        return {file.stem for file in run.path.glob("wandb/offline-run-*/*.wandb")}

    first = records(run := crashed_and_resumed(train, "wandb"))
    assert first == {f"run-{run.id}"}
    with during_step(4, lambda _: 1 / 0), pytest.raises(RunFailed):
        train("tracker=wandb", "train.save_every=2", fresh=True)
    (second,) = records(train("tracker=wandb"))
    assert second.startswith(f"run-{run.id}_")
