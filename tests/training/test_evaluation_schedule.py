"""How often a run is evaluated, and that scoring shows progress and can be stopped."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.errors import Interrupted
from runner.generation import row_progress
from runner.inspection import plan_ahead
from runner.runs.folder import list_runs
from runner.training.evaluation_schedule import EvaluationSchedule, evaluation_schedule
from runner.training.evaluator import Evaluator
from runner.training.trainer_state import Progress

from support import tiny
from support.interruptions import assert_unbroken

IN_SMALL_BATCHES = ["hardware.tokens_per_pass=32", "train.eval_every=2", "train.keep_best=true"]


@pytest.mark.parametrize(
    ("held_out", "settings", "expected"),
    [
        (20, [], 100),
        (400, [], 500),  # 400 rows at half the cost of training are a tenth of 500 steps of 4.
        (400, ["train.batch_size=16"], 200),
        (400, ["train.eval_every=7"], 7),
        (400, ["train.best_by=exact_match"], 2500),
        (400, ["train.keep_best=true", "train.max_steps=1000"], 200),
        (4, ["train.batch_size=1"], 200),  # An epoch has 1,200 steps.
    ],
)
def test_the_interval_follows_from_rows_and_steps(basics, held_out, settings, expected):
    row = {"prompt": "the cat", "completion": "red"}
    tiny.write_rows("rows.jsonl", [row] * 1200)
    tiny.write_rows("test.jsonl", [row] * held_out)
    overrides = [*basics, "data.eval=test.jsonl", "train.max_steps=9000", *settings]
    plan, _ = plan_ahead(compose(overrides).recipe)
    assert evaluation_schedule(plan).every == expected


def test_the_time_left_counts_the_scoring_that_is_to_come():
    schedule = EvaluationSchedule(planned_steps=250, every=100, cost=10, final_cost=40)
    progress = Progress(steps=50, training_seconds=100)
    assert schedule.seconds_left(progress) == 2 * (200 + 3 * 10 + 40)
    progress = Progress(steps=101, training_seconds=202, evaluation_seconds=7)
    assert schedule.seconds_left(progress) == 2 * (149 + 40) + 2 * 7


@contextmanager
def signalled_while_scoring(number):
    """Sends Ctrl-C as the evaluation after that step begins."""
    real = Evaluator.evaluate

    def evaluate(self, step):
        if step == number:
            signal.raise_signal(signal.SIGINT)
        return real(self, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Evaluator, "evaluate", evaluate)
        yield


@pytest.mark.parametrize("best_by", ["eval_loss", pytest.param("token_f1", marks=pytest.mark.slow)])
def test_a_signal_stops_scoring_and_the_resumed_run_scores_that_step(train, best_by):
    settings = [*IN_SMALL_BATCHES, f"train.best_by={best_by}", "data.max_new_tokens=4"]
    reference = train(*settings, "output_dir=unbroken")
    for step in (0, 2, 6):
        with signalled_while_scoring(step), pytest.raises(Interrupted):
            train(*settings)
        (run,) = list_runs(Path("outputs"))
        assert (run.summary.status, run.summary.steps) == ("interrupted", step)
        assert all(row["step"] < step for row in run.metrics)
    resumed = train(*settings)
    assert_unbroken(resumed, reference)
    assert resumed.summary.best_step == reference.summary.best_step


def test_long_scoring_shows_its_progress(basics, cli, monkeypatch):
    monkeypatch.setattr(row_progress, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr("runner.scoring.scorer.SCORED_GROUPS_AT_A_TIME", 2)
    said = cli(*basics, "merge=false").err
    assert "Scoring the held-out rows: 2/5 rows" in said
    assert "1/5 rows" not in said  # The time for a whole block is not taken for that of one row.
