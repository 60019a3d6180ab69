"""Writes the trained weights as `adapter/` or `model/`, and reads them back to verify them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Recipe
from runner.errors import RunFailed
from runner.export import companion_files, verification
from runner.export.schema_file import save_schema
from runner.export.verification import Checksums, Traits, checksum, probe, tokenizer_traits
from runner.model import base, runtime
from runner.model.loader import attach_adapter, folder_settings, load_tokenizer
from runner.model.plan import RunPlan, trainable
from runner.model.processor_files import save_processor_args
from runner.model.traits import CausalLM
from runner.runs import storage
from runner.runs.checksums import sealing
from runner.runs.folder import Run
from runner.runs.summary import Verification
from runner.system.processes import without_unsloth

# Saving holds one whole shard in the host's memory, so shards are kept small.
_SHARD_SIZE = "2GB"


def save(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerFast,
    folder: Path,
    recipe: Recipe,
    **options: Any,
) -> None:
    """Saves the weights, config and tokenizer. `options` go to `save_pretrained`."""
    companion_files.save_weights(model, folder, **options)
    companion_files.hide_base_in_adapter(folder, recipe.private)
    if (folder / "config.json").exists():
        companion_files.save_config(model, folder, recipe.model)
    companion_files.save_tokenizer(
        tokenizer, folder, companion_files.tokenizer_origin(recipe.model)
    )
    save_processor_args(recipe.model, folder)


def save_adapter(
    model: CausalLM, tokenizer: PreTrainedTokenizerFast, folder: Path, recipe: Recipe
) -> None:
    # PEFT saves new tokens' rows but not their biases, unless it saves the whole layers.
    has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
    save(model, tokenizer, folder, recipe, save_embedding_layers=recipe.adds_tokens and has_bias)


@contextmanager
def keeping_checkpoints() -> Iterator[None]:
    """Adds to the error of a failed verification that no training is lost."""
    try:
        yield
    except RunFailed as error:
        raise RunFailed(f"{error} The checkpoints are kept.") from error


def checksums_of(weights: dict[str, Any], recipe: Recipe) -> Checksums:
    # PEFT loads fully trained layers in the base's dtype, so the checksums use that dtype.
    dtype = base.weights_dtype(recipe)
    return {name: checksum(weight, dtype) for name, weight in weights.items()}


def compare_trained_weights(
    name: str, expected: Checksums, model: CausalLM, recipe: Recipe
) -> None:
    """Raises unless the model that was read back from the export `name` has the trained weights."""
    state = model.state_dict()
    loaded = checksums_of({key: state[key] for key in expected.keys() & state.keys()}, recipe)
    verification.compare_tensors(name, expected, loaded)


def _read_back(
    recipe: Recipe, folder: Path, traits: Traits, weights: Checksums, logits: torch.Tensor
) -> Verification:
    """Loads an export, and raises unless its tokenizer, weights and logits are the given ones."""
    hardware = recipe.hardware
    adapted = recipe.adapter.kind != "none"
    name = "adapter" if adapted else "model"
    with runtime.configured(hardware):
        tokenizer = load_tokenizer(folder, recipe)
        verification.compare_tokenizers(name, traits, tokenizer)
        if adapted:
            model = attach_adapter(base.load_base(recipe, None), folder, len(tokenizer))
        else:
            model = base.load_on_device(folder_settings(folder, recipe), torch.float32, hardware)
        compare_trained_weights(name, weights, model, recipe)
        actual = probe(model, tokenizer, hardware.precision)
        return verification.compare_logits(name, torch.tensor(logits), actual, hardware.precision)


def export_trained(plan: RunPlan, model: CausalLM, run: Run) -> dict[str, Verification]:
    """Writes and verifies `adapter/`, or `model/` if the run has no adapter.

    Returns a dict from the folder's name to how far the reloaded model's logits differ. The weights
    of `model` are freed before the export is read back, so that two copies are never in memory.
    """
    recipe = plan.recipe
    tokenizer = plan.vocabulary.tokenizer
    target = run.trained_dir
    save_schema(plan.scan.schema, run.path)
    with storage.atomic_folder(target) as folder:
        save_schema(plan.scan.schema, folder)
        if recipe.adapter.kind == "none":
            save(model, tokenizer, folder, recipe, max_shard_size=_SHARD_SIZE)
        else:
            save_adapter(model, tokenizer, folder, recipe)
        weights = checksums_of(trainable(model), recipe)
        logits = probe(model, tokenizer, recipe.hardware.precision).numpy()
        model.to_empty(device="meta")
        runtime.release_memory()
        traits = tokenizer_traits(tokenizer)
        read_back = partial(_read_back, recipe, folder, traits, weights, logits)
        with keeping_checkpoints(), sealing(folder):
            return {target.name: without_unsloth(read_back)}
