"""A stored run of a multimodal model that was trained without its vision tower still opens."""

import shutil
from pathlib import Path

import pytest

import runner
from runner.runs.folder import list_runs

from support.paths import FIXTURES


def test_a_multimodal_run_that_was_trained_without_its_tower_opens(here, cli):
    shutil.copytree(FIXTURES / "without_tower", here, dirs_exist_ok=True)
    (old,) = list_runs(Path("outputs"))
    assert type(runner.load(old.id)[0].get_base_model()).__name__ == "Qwen3_5ForCausalLM"
    assert cli("merge", old.id, "--json").json["id"] == old.id
    scores = cli("eval", old.id, "--json").json[1]
    assert scores["eval_loss"] == pytest.approx(old.summary.eval_loss, abs=1e-4)
    assert cli(f"recipe={old.path}", "--json").json["id"] == old.id
