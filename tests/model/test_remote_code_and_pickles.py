"""A base model's pickled weights and its own code are loaded only if the recipe allows it."""

import json
import shutil
import sys
from pathlib import Path

import torch

from support import tiny


def test_pickles_and_remote_code_must_be_allowed_by_the_recipe(cli, basics, models):
    shutil.copytree(models("llama"), "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.new_model("llama").state_dict(), "pickled/pytorch_model.bin")
    assert "model.allow_pickle=true" in cli(*basics, "model.source=pickled").err
    assert cli(*basics, "model.source=pickled", "model.allow_pickle=true").status == 0

    shutil.copytree(models("llama"), "remote")
    Path("remote/base_code.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "base_code.OwnConfig", "AutoModelForCausalLM": "base_code.OwnModel"}
    config = json.loads(Path("remote/config.json").read_text())
    Path("remote/config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    assert "model.trust_remote_code=true" in cli(*basics, "model.source=remote").err
    assert not any(name.endswith(".base_code") for name in sys.modules)
    trusted = cli(*basics, "model.source=remote", "model.trust_remote_code=true", "--json")
    assert "brings its own code" in trusted.json["padded_because"]
