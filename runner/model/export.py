"""Writes `adapter/` and `model/`, and proves each by reading it back and comparing logits."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from runner.config.schema import Model, Recipe
from runner.errors import RunFailed
from runner.model import base, embeddings, runtime
from runner.runs import storage
from runner.runs.folder import Run
from runner.runs.summary import Verification

# The root-mean-square difference that rounding explains, relative to the logits' spread.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1.5e-1}
_PROBE_TEXT = "The 3 foxes asked: what is 12 + 30?"


def load_tokenizer(folder: Path, recipe: Recipe) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)


def load_folder(folder: Path, recipe: Recipe, dtype: Any) -> Any:
    settings = Model(source=[str(folder)], trust_remote_code=recipe.model.trust_remote_code)
    return base.load_weights(settings, dtype)


def attach_adapter(model: Any, folder: Path, vocabulary_size: int) -> Any:
    """As a user of plain PEFT would."""
    embeddings.grow(model, vocabulary_size)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(model, folder, torch_device="cpu")


@torch.no_grad()
def _probe(model: Any, tokenizer: Any, precision: str) -> Any:
    # The last id is a new token, where there are any.
    ids = [len(tokenizer) - 1, *tokenizer(_PROBE_TEXT).input_ids][
        : base.context_length(model.config)
    ]
    mixed = precision != "fp32"
    with torch.autocast(model.device.type, runtime.DTYPES[precision] if mixed else None, mixed):
        logits = model.eval()(input_ids=torch.tensor([ids], device=model.device)).logits
    return logits[0].float().cpu()


def _compare(name: str, expected: Any, actual: Any, precision: str) -> Verification:
    difference, tolerance = actual - expected, TOLERANCE[precision]
    relative = float(difference.square().mean().sqrt() / expected.std())
    if not relative <= tolerance:
        raise RunFailed(
            f"{name}/ read back from disk gives other logits: they differ by {relative:.2g} of "
            f"their spread, and {precision} explains {tolerance:g}. The checkpoints are kept."
        )
    largest = float(difference.abs().max())
    return Verification(max_difference=largest, relative_difference=relative, tolerance=tolerance)


def _save(model: Any, tokenizer: Any, folder: Path, **options: Any) -> None:
    model.config.use_cache = True
    model.save_pretrained(folder, **options)
    model.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def export_trained(model: Any, tokenizer: Any, recipe: Recipe, run: Run) -> dict[str, Verification]:
    """Empties `model` on the way, so that two copies are never in memory."""
    hardware, adapted = recipe.hardware, recipe.adapter.kind != "none"
    target = run.adapter_dir if adapted else run.model_dir
    with storage.atomic_folder(target) as folder:
        # PEFT saves new rows but not their biases, unless it saves the layers whole.
        has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
        whole = {"save_embedding_layers": recipe.adds_tokens and has_bias} if adapted else {}
        _save(model, tokenizer, folder, **whole)
        if hardware.backend == "unsloth":
            return {}  # It has rewritten transformers in this process; merging checks the adapter.
        expected = _probe(model, tokenizer, hardware.precision)
        model.to_empty(device="meta")
        runtime.release_memory()
        saved_tokenizer = load_tokenizer(folder, recipe)
        if adapted:
            reloaded = attach_adapter(base.load_base(recipe, None), folder, len(saved_tokenizer))
        else:
            reloaded = load_folder(folder, recipe, torch.float32)
        actual = _probe(
            reloaded.to(runtime.device_of(hardware)), saved_tokenizer, hardware.precision
        )
        return {target.name: _compare(target.name, expected, actual, hardware.precision)}


def _merged(adapted: Any) -> Any:
    config = adapted.peft_config["default"]
    inner = adapted.get_base_model()
    ends = [inner.get_input_embeddings(), inner.get_output_embeddings()]
    if any(hasattr(layer, "lora_A") for layer in ends) and not config.modules_to_save:
        # An update of one end must not reach the other through a shared weight.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = copy.deepcopy(head.weight)
    model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = torch.equal(embedding.weight, head.weight)
    model.config.tie_word_embeddings = tied
    if tied:
        head.weight = embedding.weight
    return model


def merge_adapter(run: Run) -> Verification:
    """On the CPU, into the base's own 16- or 32-bit weights, also after training in 4 bits."""
    recipe = run.recipe
    precision = recipe.hardware.precision
    dtype, tokenizer = runtime.DTYPES[precision], load_tokenizer(run.adapter_dir, recipe)
    adapted = attach_adapter(
        base.load_weights(recipe.model, dtype), run.adapter_dir, len(tokenizer)
    )
    expected = _probe(adapted, tokenizer, precision)
    with storage.atomic_folder(run.model_dir) as folder:
        _save(_merged(adapted), tokenizer, folder)
        del adapted
        runtime.release_memory()
        actual = _probe(
            load_folder(folder, recipe, dtype), load_tokenizer(folder, recipe), precision
        )
        return _compare("model", expected, actual, precision)
