"""Run ids, run folders and stages."""

import json
import os
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from runner.config.compose import compose
from runner.config.keys import known_fields
from runner.config.schema import TRAINING_REVISION
from runner.errors import UserError
from runner.resolve import resolve
from runner.runs.cache import Cache
from runner.runs.folder import open_run

from support import tiny
from support.paths import FIXTURES

STAGE = """
defaults: [snip_pretrain]
model: {architecture: {n_embd: 16, n_layer: 1}, tokenizer: {vocab_size: 280}}
data: {train: texts.jsonl, max_length: 16}
train: {max_steps: 3}
tracker: {kind: none}
"""


def id_of(*overrides):
    recipe = compose(["recipe=snip_pretrain", "data.train=rows.jsonl", *overrides]).recipe
    return resolve(recipe).id


def test_known_ids_change_only_with_the_revision(here):
    Path("rows.jsonl").write_text('{"text": "one"}\n')
    assert id_of() == "r4e92e3274a02"
    assert id_of("data.train=sample:stories.jsonl") == "raf523c0a1ef0"


def test_a_default_changes_only_with_a_revision_and_a_migration():
    """Ids leave out keys at their default, so a new default would change what old ids mean."""
    pinned = {}
    for file in FIXTURES.glob("**/defaults.json"):
        pinned |= json.loads(file.read_text())
    now = {key: field.default for key, field in known_fields()}
    changed = {key: now[key] for key in pinned if now[key] != pinned[key]}
    assert (TRAINING_REVISION, changed) == (
        3,
        {"data.too_long": "auto", "data.reasoning": "inline", "train.eval_every": "auto"},
    )
    earlier = compose(["training_revision=1"]).recipe
    assert all(attrgetter(key)(earlier) == pinned[key] for key in changed)


def test_the_id_follows_what_decides_results(here):
    shutil.copy("rows.jsonl", "copy.jsonl")
    plain = id_of()
    assert plain == id_of(
        *(
            "name=other",
            "output_dir=elsewhere",
            "data.train=copy.jsonl",
            "tracker=none",
            "merge=false",
        ),
        *("train.log_every=3", "train.eval_every=3", "train.save_every=3", "sweep=halving"),
        *("hardware.tokens_per_pass=64", "hardware.devices=2", "train.learning_rate=0.0008"),
    )
    changes = [
        "seed=1",
        "train.batch_size=3",
        "hardware.precision=bf16",
        "data.split_seed=1",
        "train.keep_best=true",
    ]
    ids = [plain, *map(id_of, changes), id_of("train.keep_best=true", "train.eval_every=3")]
    tiny.write_rows("rows.jsonl", tiny.TEXTS)
    assert len({*ids, id_of()}) == len(ids) + 1


def test_a_large_files_digest_is_remembered_but_never_stale(here, monkeypatch):
    monkeypatch.setattr("runner.runs.cache._SETTLED_NS", 0)
    file, cache = here / "large", Cache(here)
    file.write_bytes(bytes(5 << 20))
    first, stat = cache.file_digest(file), file.stat()
    assert [memo.read_text().split()[0] for memo in here.glob(".cache/digests/*")] == [first]
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_bytes(b"x" + bytes((5 << 20) - 1))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cache.file_digest(file) != first


def test_a_hub_model_counts_by_the_commit_in_the_local_cache(here, monkeypatch, cli, models):
    repository = here / "hub/models--some--model"
    shutil.copytree(models("llama"), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(here / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(here / "hub"))
    answer = cli(
        "model.source=[./missing,some/model]",
        "data.train=rows.jsonl",
        "tracker=none",
        "hardware=cpu",
        "--json",
    )
    assert answer.json["lineage"]["base_revision"] == "a" * 40
    assert "there is no folder ./missing" in answer.err
    assert "base_model: some/model" in Path(answer.json["path"], "adapter/README.md").read_text()


def test_the_same_command_returns_the_finished_run(cli, basics):
    first = cli(*basics, "--json").json
    run = open_run(first["id"][:5])
    names = {
        "adapter",
        "model",
        "checkpoints",
        "summary.json",
        "metrics.jsonl",
        "recipe.yaml",
        "run.log",
    }
    assert names <= {path.name for path in run.path.iterdir()}
    assert cli(*basics, "name=other", "--json").json == first
    assert cli(f"recipe={run.path}/recipe.yaml", "--json").json == first
    assert "Held-out loss" in cli(*basics).out
    changed = cli(*basics, "seed=1", "--json")
    assert f"differs from {run.path.name} only in seed" in changed.err
    by_loss = sorted([first, changed.json], key=lambda summary: summary["eval_loss"])
    listed = cli("runs", "--sort", "eval_loss", "--json").json
    assert [{key: row[key] for key in first} for row in listed] == by_loss


def test_fresh_moves_the_old_run_aside_and_repeats_to_the_bit(train):
    first = tiny.weights(train("adapter.dropout=0.2"))
    again = train("adapter.dropout=0.2", fresh=True)
    torch.testing.assert_close(tiny.weights(again), first, atol=0, rtol=0)
    assert len(list(again.path.parent.glob("*.old_*/summary.json"))) == 1
    with pytest.raises(UserError, match="No row is left"):
        train("adapter.dropout=0.2", "data.max_length=4", fresh=True)
    assert len(list(again.path.parent.iterdir())) == 2


def test_a_stage_is_trained_once_and_counts_by_its_weights(cli):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    Path("recipes").mkdir()
    Path("recipes/parent.yaml").write_text(STAGE)
    child = ["recipe=snip_lora", "data.train=texts.jsonl", "train.max_steps=2", "tracker=none"]
    first = cli(*child, "model.source=recipe:parent", "--json").json
    parent = open_run(first["lineage"]["base_run"])
    assert parent.summary.steps == 3
    again = cli(*child, "model.source=recipe:parent", "--fresh")
    assert "Training parent" not in again.err
    assert "The Fox and the" in again.out
    assert cli(*child, f"model.source={parent.path}", "--json").json["id"] == first["id"]
    Path("recipes/parent.yaml").write_text("model: {source: 'recipe:parent'}")
    assert "cycle: parent -> parent" in cli("recipe=parent").err
