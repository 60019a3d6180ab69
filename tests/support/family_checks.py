"""The model families to test, and the check that transformers 4 reads an export."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from support import families

SAMPLE = ("gemma2", "gemma3_mm", "mixtral", "phi3_longrope", "llama_dynamic", "falcon_h1")
EVERY = [
    pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.families])
    for name in families.FAMILIES
]
IDS = torch.arange(20, 60)[None]


def plain(family, folder):
    return families.auto_class(family).from_pretrained(folder, attn_implementation="eager")


READ_WITH_4 = """
import json, sys, torch, transformers
folder, auto, kind, texts = sys.argv[1:]
assert transformers.__version__.startswith("4.57")
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": "the fox"}]
found = {"tokens": dict(tokenizer(json.loads(texts))), "logits": None}
found["prompt"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
if kind in transformers.CONFIG_MAPPING:
    model = getattr(transformers, auto).from_pretrained(folder, attn_implementation="eager")
    found["logits"] = model(input_ids=torch.arange(20, 60)[None]).logits.tolist()
print(json.dumps(found))
"""


def assert_transformers_4_reads_alike(family, folder):
    if not (older := os.environ.get("TRANSFORMERS_4")):
        pytest.skip("needs transformers 4; run `make test-families`")
    model, tokenizer = plain(family, folder), AutoTokenizer.from_pretrained(folder)
    texts = ["the red fox", " Åse's 12 owls\n\n", "<s>the wolf</s>sees wolfs"]
    arguments = [folder, families.auto_class(family).__name__, model.config.model_type]
    command = [sys.executable, "-c", READ_WITH_4, *map(str, arguments), json.dumps(texts)]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": older}))
    assert found["tokens"] == dict(tokenizer(texts))
    chat = [{"role": "user", "content": "the fox"}]
    assert (
        found["prompt"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    )
    if found["logits"] is None:
        pytest.skip("the tokens are the same; transformers 4 does not have this family")
    logits = model(input_ids=IDS, use_cache=False).logits
    torch.testing.assert_close(torch.tensor(found["logits"]), logits, atol=1e-4, rtol=1e-4)
