"""Warm workers: what they keep from one trial to the next, and that none of it changes a result."""

import gc
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import runner
from runner import experiment, inspection
from runner.config.compose import compose
from runner.errors import UserError
from runner.model import base
from runner.model.loaded_base import LoadedBase
from runner.resolve import resolve
from runner.runs.folder import open_run
from runner.runs.request import Request
from runner.sweeps import trials, workers
from runner.sweeps.launchers import Job
from runner.sweeps.space import read_space
from runner.system.processes import Child
from runner.training.trainer import RecipeTrainer

from support import tiny


def process_of(trial):
    return Path(f"outputs/.locks/{trial['id']}.owner").read_text()


@pytest.fixture
def loads(monkeypatch):
    """The models that are read from disk, in a process that has kept nothing yet."""
    sources, real = [], base.load_weights
    monkeypatch.setattr(
        base, "load_weights", lambda s, *a, **k: sources.append(s.source[0]) or real(s, *a, **k)
    )
    for name, value in {"_kept": None, "_results": {}}.items():
        monkeypatch.setattr(LoadedBase, name, value)
    return sources


@pytest.fixture
def warm(basics):
    def train(*overrides):
        overrides = [*basics, "merge=false", *overrides]
        with LoadedBase.lent_to(resolve(compose(overrides).recipe).recipe):
            return runner.run(None, overrides)

    return train


NEW_TOKENS = "vocab.tokens=[redfox,'<|im_end|>']"
VARIANTS = [
    ["adapter=all_linear", NEW_TOKENS],
    ["adapter=lokr", NEW_TOKENS],
    ["adapter=dora", "adapter.dropout=0.1", "hardware.gradient_checkpointing=true"],
    ["vocab.train=all", "trainer=sft"],
    ["metrics=[token_f1]", "data.max_new_tokens=3", "samples.prompts=[fox]"],
    ["metrics=[token_f1]", "data.max_new_tokens=3", "samples.prompts=[fox]", "seed=1"],
]


@pytest.mark.parametrize(
    ("kind", "shared", "variants"),
    [
        pytest.param("spare_rows", [], VARIANTS, marks=pytest.mark.slow),
        ("gpt2", [], [VARIANTS[0], []]),
        ("llama", ["hardware.quantization=nf4"], [["trainer=sft"], ["seed=1"]]),
    ],
)
def test_a_base_is_loaded_once_and_each_run_is_as_if_alone(
    kind, shared, variants, warm, train, loads, models
):
    shared = [f"model.source={models(kind)}", "train.max_steps=2", *shared]
    runs = [warm(*shared, *each) for each in variants]
    assert loads == [str(models(kind))]
    kept = LoadedBase._kept.model
    fresh = base.load_base(runs[0].recipe, None)
    torch.testing.assert_close(kept.state_dict(), fresh.state_dict(), atol=0, rtol=0)
    assert (str(kept), kept.generation_config) == (str(fresh), fresh.generation_config)
    for run, each in zip(runs, variants, strict=True):
        alone = train(*shared, *each, "merge=false", "output_dir=alone")
        tiny.assert_same_weights(run, alone)
        assert (run.metrics, run.summary.scores) == (alone.metrics, alone.summary.scores)
        assert run.summary.lineage == alone.summary.lineage
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            assert (run.adapter_dir / name).read_text() == (alone.adapter_dir / name).read_text()


@pytest.mark.parametrize("path", [[], ["hardware.padded=true"]])
@pytest.mark.sampled(1)
def test_the_bases_own_dropout_is_on_where_no_evaluation_comes_first(
    path, warm, train, loads, models
):
    shutil.copytree(models("gpt2"), "noisy")
    config = Path("noisy/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"resid_pdrop": 0.3}))
    settings = ["model.source=noisy", "train.max_steps=2", *path]
    warm(*settings, "seed=1")
    tiny.assert_same_weights(warm(*settings), train(*settings, "output_dir=alone"))


def test_the_longest_job_starts_first(basics):
    recipe, steps = compose(basics).recipe, [range(8, 33), range(30, 33), range(3, 33)]
    jobs = [Job(recipe, Request(), steps=each) for each in steps]
    assert workers._longest_first(jobs) == [2, 0, 1]


@pytest.mark.parametrize("other", ["seed=1", "adapter.alpha=3", "train.learning_rate=0.1"])
@pytest.mark.sampled(1)
def test_a_trial_takes_nothing_over_from_the_one_before(other, warm, train, loads):
    warm("train.max_steps=1")
    settings = ["train.max_steps=1", other]
    tiny.assert_same_weights(warm(*settings), train(*settings, "output_dir=alone"))


def test_a_paused_trial_says_how_many_steps_it_has_left(basics):
    recipe = compose(basics).recipe
    assert Request().steps_left_in(resolve(recipe).run) is None
    paused = experiment.run(recipe, Request(pause_at=0.3))
    assert Request().steps_left_in(paused) == range(2, 6)


def trainers_alive():
    gc.unfreeze()
    return sum(isinstance(each, RecipeTrainer) for each in gc.get_objects())


def test_a_worker_holds_no_trainer_but_the_last(basics):
    def job(seed):
        recipe = resolve(compose([*basics, f"seed={seed}"]).recipe).recipe
        return partial(workers._work, Job(recipe, Request(pause_at=0.2), quiet=True), recipe, 1)

    worker = Child(job(0), share_imports=True)
    for work in (job(1), job(2), trainers_alive):
        assert worker.outcome().summary.status == "paused"
        assert worker.takes(work)
    assert worker.result() <= 1


def test_a_lent_model_takes_no_memory_for_its_large_weights(basics, loads):
    recipe = resolve(compose(basics).recipe).recipe
    with LoadedBase.lent_to(recipe):
        one, other = (base.load_base(recipe, None) for _ in range(2))
    assert one is not other
    assert one.lm_head.weight is one.get_input_embeddings().weight
    assert one.lm_head.weight.data_ptr() == other.lm_head.weight.data_ptr()


def test_a_base_or_data_that_changed_is_read_again(warm, train, models, loads):
    shutil.copytree(models("llama"), "base")
    warm("model.source=base")
    weights = {name: 2 * each for name, each in load_file("base/model.safetensors").items()}
    save_file(weights, "doubled", {"format": "pt"})
    os.replace("doubled", "base/model.safetensors")
    tiny.write_rows("rows.jsonl", tiny.CONVERSATIONS[::2])
    tiny.assert_same_weights(warm("model.source=base"), train("model.source=base", "output_dir=b"))


@pytest.mark.slow
def test_training_every_weight_leaves_no_base_behind(warm, train, loads):
    warm()
    warm("adapter=none")
    assert LoadedBase._kept is None
    tiny.assert_same_weights(warm("seed=1"), train("seed=1", "output_dir=alone"))


def test_a_worker_takes_trial_after_trial_until_one_fails(sweep):
    trials = sweep("adapter.alpha=8,16,1e40,4", "sweep.workers=1", "merge=false").json
    by_alpha = {open_run(each["id"]).recipe.adapter.alpha: process_of(each) for each in trials}
    assert by_alpha[8] == by_alpha[16] == by_alpha[1e40] != by_alpha[4]
    assert [each["status"] for each in trials] == ["finished"] * 3 + ["failed"]


@pytest.mark.parametrize(
    ("overrides", "processes"), [([], 1), (["model.trust_remote_code=true"], 3)]
)
def test_the_first_worker_also_does_what_precedes_the_trials(
    overrides, processes, sweep, monkeypatch
):
    started, real = [], Child.__init__
    monkeypatch.setattr(Child, "__init__", lambda *a, **k: started.append(1) or real(*a, **k))
    answer = sweep("seed=1,2", "sweep.workers=1", "merge=false", *overrides)
    assert (answer.status, len(started)) == (0, processes)


def test_what_a_callback_leaves_in_its_process_reaches_no_other_trial(sweep):
    Path("leaky.py").write_text(
        "import torch, transformers\n"
        "class Leaky(transformers.TrainerCallback):\n"
        "    def on_train_begin(self, args, state, control, model, **more):\n"
        "        torch.runs_so_far = getattr(torch, 'runs_so_far', 0) + 1\n"
        "        assert torch.runs_so_far == 1\n"
    )
    answer = sweep("seed=1,2", "sweep.workers=1", "train.callbacks=[{_target_:leaky.Leaky}]")
    assert answer.status == 0
    assert len(set(map(process_of, answer.json))) == 2


@pytest.mark.parametrize(
    "axes",
    [
        ["adapter.rank=2,64,4", "train.batch_size=8,2"],
        ["adapter.dropout=0.1,0", "adapter.dora=true,false"],
        ["optimizer=prodigy,adamw", "train.keep_best=true,false"],
        ["hardware.gradient_checkpointing=false,true"],
        ["adapter=lokr", "adapter.factor=1,4"],
    ],
)
def test_workers_are_counted_by_the_largest_trial_in_any_order(basics, monkeypatch, axes):
    seen = []
    monkeypatch.setattr(trials, "default_workers", lambda _, size: seen.append(size) or 1)
    monkeypatch.setattr(workers.Workers, "ask", lambda self, job, recipe: job())
    space = read_space([*(each for each in basics if "batch_size" not in each), *axes], None)
    sweep = trials.Trials(space, Request(), workers.Workers())
    entries = sweep.prepare(space.grid())
    sweep.check_models(entries)
    sweep.check_models(entries[::-1])
    needs = [inspection.check_trials([entry.resolved], True) for entry in entries]
    assert len(set(needs)) == len(entries)
    assert seen == [max(needs)] * 2


@pytest.mark.parametrize(
    ("overrides", "highest"),
    [("adapter.rank=4", 32), ("adapter.rank=48", 48), ("adapter.rank=2,8", 8)],
)
def test_a_search_is_checked_at_the_highest_rank_it_may_try(sweep, monkeypatch, overrides, highest):
    def stop(checked, on_this_machine):
        raise UserError(f"Checked {[each.recipe.adapter.rank for each in checked]}.")

    monkeypatch.setattr(inspection, "check_trials", stop)
    monkeypatch.setattr(workers.Workers, "ask", lambda self, job, recipe: job())
    assert f"Checked [{highest}]." in sweep("sweep=auto", "sweep.max_rank=32", overrides).err


def test_a_search_that_may_not_fit_names_the_rank(sweep, monkeypatch):
    def stop(*_):
        raise UserError("Checked.")

    monkeypatch.setattr(inspection.runtime, "device_memory", lambda hardware: 1)
    monkeypatch.setattr(workers.Workers, "ask", lambda self, job, recipe: job())
    monkeypatch.setattr(trials, "default_workers", stop)
    answer = sweep("sweep=auto", "sweep.max_rank=32", "adapter.rank=4")
    assert "A trial of rank 32 needs about" in " ".join(answer.err.split())
