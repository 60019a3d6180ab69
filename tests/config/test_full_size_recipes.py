"""The bundled recipes for full-size models keep their settings."""

import pytest

from runner.config.compose import compose

FULL_SIZE = {
    "timeseries_llama2_7b": {
        "adapter": {"kind": "lora", "rank": 16, "alpha": 16, "dropout": 0},
        "vocab": {"tokens": "series", "train": "all", "init": "spelling", "rate_ratio": 1},
        "trainer": {"kind": "sft"},
        "data": {"max_length": 2048},
        "optimizer": {"kind": "adamw_8bit", "weight_decay": 0.01},
        "train": {"learning_rate": 2e-4, "batch_size": 128, "epochs": 1, "max_steps": None,
                  "schedule": "cosine", "warmup_ratio": 0.05, "floor_ratio": 0,
                  "max_grad_norm": 1, "keep_checkpoints": 1},
        "hardware": {"backend": "unsloth", "gradient_checkpointing": True},
    },
    "lokr_phi2": {
        "adapter": {"kind": "lokr", "factor": 16, "scale": 1, "targets": ["all-linear"]},
        "data": {"max_length": 1024, "loss_on": "responses"},
        "optimizer": {"kind": "prodigy", "weight_decay": 0.1, "betas": [0.9, 0.95],
                      "bias_correction": True, "decouple": True, "initial_step": 1e-6},
        "train": {"learning_rate": 0.5, "batch_size": 64, "epochs": 5, "max_steps": None,
                  "schedule": "cosine", "floor_ratio": 0.02, "warmup_ratio": 0, "max_grad_norm": 1,
                  "neftune_alpha": 50, "log_every": 1, "save_every": 1000},
        "hardware": {"precision": "fp16", "devices": 2, "gradient_checkpointing": True,
                     "matmul_precision": "medium"},
        "tracker": {"kind": "wandb"},
    },
}  # fmt: skip


@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_overlays_keep_the_original_scripts_values(here, name):
    recipe = compose([f"recipe={name}"]).recipe
    for section, wanted in FULL_SIZE[name].items():
        assert getattr(recipe, section).model_dump(include=set(wanted)) == wanted
    assert recipe.seed == 3407
    if recipe.data.has_series:
        assert recipe.data.series.model_dump(exclude_defaults=True) == {}
        assert len(recipe.adapter.targets) == 7
