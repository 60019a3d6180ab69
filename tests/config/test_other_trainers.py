"""A key from another trainer's config is answered with the recipe key to use instead."""

import re

import pytest

from runner.config.compose import compose
from runner.config.keys import known_fields
from runner.config.other_trainers import EQUIVALENT_KEYS
from runner.errors import UserError


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("lora_r", "adapter.rank"),
        ("adapter.lora_rank", "adapter.rank"),
        ("num_train_epochs", "train.epochs"),
        ("train.num_epochs", "train.epochs"),
        ("cutoff_len", "data.max_length"),
        ("data.sequence_len", "data.max_length"),
        ("model.model_name_or_path", "model.source"),
        ("train.warmup_steps", "train.warmup_ratio"),
        ("micro_batch_size", "train.batch_size"),
        ("lr_scheduler_type", "train.schedule"),
        ("bf16", "hardware.precision"),
        ("lora_modules_to_save", "adapter.modules_to_save"),
        ("loraplus_lr_ratio", "adapter.loraplus_lr_ratio"),
        ("sample_packing", "Leave it out"),
        ("deepspeed", "hardware.devices"),
    ],
)
def test_another_trainers_key_names_ours(theirs, ours):
    with pytest.raises(UserError, match=f"{theirs} .*unknown key.*{ours}"):
        compose(["recipe=snip_lora", f"{theirs}=1"])


def test_every_key_that_is_advised_exists():
    advised = {key for text in EQUIVALENT_KEYS.values() for key in re.findall(r"^\w+\.\w+", text)}
    assert advised <= dict(known_fields()).keys()


def test_a_whole_file_of_another_trainer_gets_a_line_for_each_key(cli, here):
    (here / "theirs.yaml").write_text(
        "base_model: a/b\nadapter: qlora\nlora_r: 8\nsequence_len: 512\noptimizer: adamw_torch\n"
        "datasets:\n  - path: rows.jsonl\n    type: alpaca\n"
    )
    shown = cli("recipe=theirs.yaml").err
    for ours in ("model.source", "adapter.rank", "data.max_length", "data.train", "override /"):
        assert ours in shown
