"""`rm` and `clean` keep every run and cache entry that a running command is using."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from runner.runs.folder import list_runs
from runner.sweeps.trials import Trials


def try_to_delete(run):
    """Runs `rm` and `clean` from another process, and returns the message of each."""
    messages = []
    for command in (["rm", run.id], ["clean"]):
        line = [sys.executable, "-m", "runner", *command, "--yes"]
        messages.append(subprocess.run(line, capture_output=True, text=True).stderr)
    assert all(run.id in each and f"process {os.getpid()}" in each for each in messages), messages
    assert any(Path("outputs/.cache/scan").iterdir())
    return messages


def calling_first(monkeypatch, target, action):
    """Runs `action` once, when the function that `target` names is first called."""
    module, _, name = target.rpartition(".")
    real, results = getattr(sys.modules[module], name), []

    def wrapper(*arguments, **options):
        if not results:
            results.append(action())
        return real(*arguments, **options)

    monkeypatch.setattr(target, wrapper)
    return results


def test_a_base_is_kept_while_a_stage_prepares(train, monkeypatch):
    base = train()
    tried = calling_first(monkeypatch, "runner.model.plan.plan_run", lambda: try_to_delete(base))
    stage = train(f"model.source={base.id}")
    assert (len(tried), stage.is_finished, base.model_dir.is_dir()) == (1, True, True)


def test_a_run_and_the_cache_are_kept_while_eval_runs(train, cli, monkeypatch):
    import runner.scoring.finished_runs  # noqa: F401

    run = train()
    target = "runner.scoring.finished_runs.load_trained"
    tried = calling_first(monkeypatch, target, lambda: try_to_delete(run))
    scores = cli("eval", run.id, "--json").json[-1]
    assert (len(tried), scores["eval_loss"]) == (1, pytest.approx(run.summary.eval_loss, abs=1e-5))
    assert cli("rm", run.id, "--yes").status == 0


def test_a_sweep_keeps_its_paused_trials(sweep, monkeypatch):
    advance, leaders = Trials.advance, []

    def advance_and_delete(self, entries, pause_at):
        advance(self, entries, pause_at)
        if not leaders:
            leaders.append(min(list_runs(Path("outputs")), key=lambda run: run.summary.eval_loss))
            try_to_delete(leaders[0])

    monkeypatch.setattr(Trials, "advance", advance_and_delete)
    trials = sweep("sweep=halving", "train.learning_rate=1e-5,1e-2").json
    assert (trials[0]["id"], trials[0]["resumed_from"] > 0) == (leaders[0].id, True)
