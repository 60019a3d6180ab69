"""Writes what was trained, as `adapter/` or `model/`, and proves it by reading it back."""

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
from runner.export.verification import Checksums, Traits, checksum, probe, tokenizer_traits
from runner.model import base, runtime
from runner.model.loader import attach_adapter, folder_settings, hardware_for, load_tokenizer
from runner.model.plan import RunPlan, plan_run, trainable
from runner.model.token_rows import with_untrained_rows
from runner.model.traits import CausalLM
from runner.runs import hub, storage
from runner.runs.checkpoints import final_weights
from runner.runs.checksums import sealing
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe
from runner.runs.summary import Lineage, Verification
from runner.system.processes import without_unsloth

# A shard passes through the host's memory whole.
_SHARD_SIZE = "2GB"


def save(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerFast,
    folder: Path,
    recipe: Recipe,
    **options: Any,
) -> None:
    companion_files.save_weights(model, folder, **options)
    companion_files.hide_base_in_adapter(folder, recipe.private)
    if (folder / "config.json").exists():
        companion_files.save_config(model, folder, recipe.model)
    companion_files.save_tokenizer(tokenizer, folder, companion_files.origin_of(recipe.model))


def _checksums(weights: dict[str, Any], recipe: Recipe) -> Checksums:
    # PEFT reads layers that were trained whole into the base's dtype.
    dtype = base.weights_dtype(recipe)
    return {name: checksum(weight, dtype) for name, weight in weights.items()}


def _read_back(
    recipe: Recipe, folder: Path, traits: Traits, weights: Checksums, logits: torch.Tensor
) -> Verification:
    hardware, adapted = recipe.hardware, recipe.adapter.kind != "none"
    name = "adapter" if adapted else "model"
    with runtime.configured(hardware):
        tokenizer = load_tokenizer(folder, recipe)
        verification.compare_tokenizers(name, traits, tokenizer)
        if adapted:
            model = attach_adapter(base.load_base(recipe, None), folder, len(tokenizer))
        else:
            model = base.load_on_device(folder_settings(folder, recipe), torch.float32, hardware)
        found = model.state_dict()
        read = _checksums({key: found[key] for key in weights.keys() & found.keys()}, recipe)
        verification.compare_tensors(name, weights, read)
        actual = probe(model, tokenizer, hardware.precision)
        return verification.compare_logits(name, torch.tensor(logits), actual, hardware.precision)


def export_trained(plan: RunPlan, model: CausalLM, run: Run) -> dict[str, Verification]:
    """Writes `adapter/`, or else `model/`. Empties `model`, so that it is never held twice."""
    recipe, tokenizer = plan.recipe, plan.vocabulary.tokenizer
    hardware, adapted = recipe.hardware, recipe.adapter.kind != "none"
    target = run.adapter_dir if adapted else run.model_dir
    with storage.atomic_folder(target) as folder:
        # PEFT saves new rows but not their biases, unless it saves the layers whole.
        has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
        whole = {"save_embedding_layers": recipe.adds_tokens and has_bias}
        save(
            model,
            tokenizer,
            folder,
            recipe,
            **(whole if adapted else {"max_shard_size": _SHARD_SIZE}),
        )
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        weights = _checksums(trained, recipe)
        logits = probe(model, tokenizer, hardware.precision).numpy()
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
    """A finished run's export once more, on this machine. Nothing is trained."""
    recipe = run.recipe.replace(hardware=hardware_for(run.recipe))
    with runtime.configured(recipe.hardware):
        hub.fetch_weights(recipe.model)
        plan, _ = with_untrained_rows(plan_run(ResolvedRecipe(recipe, run.identity or {})))
        if plan.data.tokenizer_hash != (run.summary.lineage or Lineage()).tokenizer_hash:
            raise UserError("Its recipe now gives another tokenizer than it was trained with.")
        model = plan.build_model()
        set_weights(trainable(model), load_file(final_weights(run)))
        (verified,) = export_trained(plan, model, run).values()
    return verified
