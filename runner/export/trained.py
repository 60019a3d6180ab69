"""Writes the trained weights as `adapter/` or `model/`, and reads them back to verify them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Recipe
from runner.engine.weights import set_weights
from runner.errors import RunFailed, UserError
from runner.export import companion_files, verification
from runner.export.schema_file import save_schema
from runner.export.verification import Checksums, Traits, checksum, probe, tokenizer_traits
from runner.model import base, runtime
from runner.model.loader import attach_adapter, folder_settings, hardware_for, load_tokenizer
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.token_rows import with_untrained_tokens
from runner.model.traits import CausalLM
from runner.runs import hub, storage
from runner.runs.checkpoints import final_weights
from runner.runs.checksums import sealing
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe
from runner.runs.summary import Lineage, Verification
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


def _checksums(weights: dict[str, Any], recipe: Recipe) -> Checksums:
    # PEFT loads fully trained layers in the base's dtype, so the checksums use that dtype.
    dtype = base.weights_dtype(recipe)
    return {name: checksum(weight, dtype) for name, weight in weights.items()}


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
        state = model.state_dict()
        loaded = _checksums({key: state[key] for key in weights.keys() & state.keys()}, recipe)
        verification.compare_tensors(name, weights, loaded)
        actual = probe(model, tokenizer, hardware.precision)
        return verification.compare_logits(name, torch.tensor(logits), actual, hardware.precision)


def export_trained(plan: RunPlan, model: CausalLM, run: Run) -> dict[str, Verification]:
    """Writes and verifies `adapter/`, or `model/` if the run has no adapter.

    Returns a dict from the folder's name to how far the reloaded model's logits differ. The weights
    of `model` are freed before the export is read back, so that two copies are never in memory.
    """
    recipe = plan.recipe
    tokenizer = plan.vocabulary.tokenizer
    adapted = recipe.adapter.kind != "none"
    target = run.adapter_dir if adapted else run.model_dir
    save_schema(plan.scan.schema, run.path)
    with storage.atomic_folder(target) as folder:
        save_schema(plan.scan.schema, folder)
        if adapted:
            # PEFT saves new tokens' rows but not their biases, unless it saves the whole layers.
            has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
            saves_layers = recipe.adds_tokens and has_bias
            save(model, tokenizer, folder, recipe, save_embedding_layers=saves_layers)
        else:
            save(model, tokenizer, folder, recipe, max_shard_size=_SHARD_SIZE)
        trained = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        weights = _checksums(trained, recipe)
        logits = probe(model, tokenizer, recipe.hardware.precision).numpy()
        del trained
        model.to_empty(device="meta")
        runtime.release_memory()
        traits = tokenizer_traits(tokenizer)
        read_back = partial(_read_back, recipe, folder, traits, weights, logits)
        try:
            with sealing(folder):
                return {target.name: without_unsloth(read_back)}
        except RunFailed as error:
            raise RunFailed(f"{error} The checkpoints are kept.") from error


def export_checkpoint(run: Run) -> Verification:
    """Rebuilds a run's `adapter/`, or `model/` if it has no adapter, from its last checkpoint."""
    recipe = run.recipe.replace(hardware=hardware_for(run.recipe))
    with runtime.configured(recipe.hardware):
        hub.fetch_weights(recipe.model)
        plan, _ = with_untrained_tokens(plan_run(ResolvedRecipe(recipe, run.identity or {})))
        if plan.data.tokenizer_hash != (run.summary.lineage or Lineage()).tokenizer_hash:
            raise UserError("Its recipe now gives another tokenizer than it was trained with.")
        model = plan.build_model()
        set_weights(trainable(model), load_file(final_weights(run)))
        (verified,) = export_trained(plan, model, run).values()
    return verified
