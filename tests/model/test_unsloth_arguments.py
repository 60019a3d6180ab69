"""The arguments that we pass to Unsloth exist in its source code. Unsloth itself is not run."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.model import unsloth_backend


def unsloth_parameters(file, class_name, function):
    installed = importlib.util.find_spec("unsloth")
    root = (
        Path(installed.origin).parent if installed else Path(sys.prefix, "unsloth-source/unsloth")
    )
    if not root.is_dir():
        pytest.skip("`make test` fetches Unsloth's source")
    source = (root / "models" / file).read_text(encoding="utf-8")
    (owner,) = (
        node for node in ast.parse(source).body if getattr(node, "name", None) == class_name
    )
    (found,) = (node for node in owner.body if getattr(node, "name", None) == function)
    return {argument.arg for argument in found.args.args}, ast.unparse(found)


def test_our_calls_fit_the_real_unsloth_release(here):
    recipe = compose(["recipe=timeseries_llama2_7b", "hardware.precision=bf16"]).recipe
    named, _ = unsloth_parameters("loader.py", "FastLanguageModel", "from_pretrained")
    assert unsloth_backend.loader_arguments(recipe, 2048).keys() <= named
    named, body = unsloth_parameters("llama.py", "FastLlamaModel", "get_peft_model")
    assert unsloth_backend.adapter_arguments(recipe, ["q_proj"]).keys() - named == {"use_dora"}
    assert "kwargs.get('use_dora'" in body
