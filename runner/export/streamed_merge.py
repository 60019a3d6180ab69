"""Merges an adapter into its base a shard at a time, so that the model need not fit in memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers import PreTrainedTokenizerFast

from runner.config.machine import free_host_bytes
from runner.config.schema import Recipe
from runner.errors import RunFailed
from runner.export import trained, verification
from runner.export.schema_file import save_schema
from runner.export.verification import Checksums, probe, tokenizer_traits
from runner.export.weight_shards import ShardWriter, read_back_shards
from runner.model import base, embeddings, loader, runtime
from runner.model.lazy_model import LazyModel
from runner.runs import storage
from runner.runs.checksums import seal, sealing
from runner.runs.folder import Run, read_json
from runner.runs.summary import Verification
from runner.scoring.restrictions import stored_schema

# The relative change in a layer's output that float32 rounding explains. A merge that loses the
# adapter's update changes the output by far more.
_LAYER_TOLERANCE = 1e-4

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of one forward call of a layer."""


def _adapted_layers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each outermost PEFT wrapper, with the name of the layer that it wraps."""
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _merge_layer(layer: torch.nn.Module) -> Any:
    """Merges one PEFT layer and returns the plain layer, as `merge_and_unload` does for a model."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    layer.merge()
    return layer.get_base_layer()


def _replay(layer: torch.nn.Module, call: Call) -> torch.Tensor:
    """Runs a layer on the recorded inputs in `call`, cast to its dtype. The output is float32."""
    args, kwargs = call
    dtype = next(layer.parameters()).dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    output = layer(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
    return (output if torch.is_tensor(output) else output[0]).float()


class _Merger:
    """Computes the tensors of the merged model on demand, one adapted layer at a time."""

    def __init__(self, lazy: LazyModel, run: Run, tokenizer: PreTrainedTokenizerFast) -> None:
        self._lazy = lazy
        model = lazy.model
        recipe = run.recipe
        settings = read_json(run.adapter_dir / "adapter_config.json")
        # If PEFT does not know a tied embedding's name, such as GPT-2's `wte`, it writes the
        # trained head into the base's own weight.
        writes_to_tables = settings.get("trainable_token_indices") or settings.get(
            "ensure_weight_tying"
        )
        if recipe.adds_tokens or writes_to_tables:
            lazy.load_token_tables()
        embeddings.grow(model, len(tokenizer))
        self.writer = ShardWriter(model)
        adapted = loader.attach_adapter(model, run.adapter_dir, len(tokenizer))
        self._layers = dict(_adapted_layers(model))
        self._calls: dict[Any, Call] = {}
        for layer in self._layers.values():
            layer.register_forward_pre_hook(self._record, with_kwargs=True)
        with lazy:
            self.logits = probe(adapted, tokenizer, recipe.hardware.precision)
            """The unmerged model's logits for a short text, which the merged model must match."""

    def _record(
        self, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Keeps the inputs of a layer's first forward call, for checking the layer's merge."""
        self._calls.setdefault(layer, (args, kwargs))

    def _merged(self, name: str) -> dict[str, Any]:
        """Merges the adapted layer with this name, and returns its tensors.

        The layer's outputs before and after are compared in float32, where small faults show.
        """
        layer = self._layers[name]
        call = self._calls.get(layer)  # A layer in a vision tower is never called for text.
        dtype = torch.float32 if isinstance(layer, BaseTunerLayer) else None
        with self._lazy.loaded_temporarily(layer, dtype):
            expected = _replay(layer, call) if call else None
            merged = _merge_layer(layer)
            if call and expected is not None:
                error = (_replay(merged, call) - expected).norm()
                if not error <= _LAYER_TOLERANCE * expected.norm():
                    raise RunFailed(f"Merged, {name} gives other outputs than with its adapter.")
            tensors = merged.state_dict(prefix=f"{name}.")
            shapes = self.writer.shapes
            return {key: tensor.to(shapes[key].dtype) for key, tensor in tensors.items()}

    def tensors(self, names: list[str]) -> dict[str, Any]:
        """Returns the merged tensors in `names`, and any others of the same adapted modules."""
        tensors: dict[str, Any] = {}
        for name in names:
            if name in tensors:
                continue
            owner = next((layer for layer in self._layers if name.startswith(f"{layer}.")), None)
            if owner:
                tensors |= self._merged(owner)
            else:
                tensors[name] = self._lazy.read(self._lazy.model.get_parameter_or_buffer(name))
        return tensors


def _write(
    run: Run, tokenizer: PreTrainedTokenizerFast, dtype: torch.dtype, folder: Path, scratch: str
) -> tuple[Checksums, Any]:
    """Writes the merged model to `folder`, and returns its expected tensor checksums and logits."""
    text_only = loader.trained_without_tower(run)
    merger = _Merger(
        LazyModel.pretrained(run.recipe.model, dtype, scratch, text_only), run, tokenizer
    )
    return merger.writer.write(merger.tensors, tokenizer, folder, run.recipe), merger.logits


def _require_room_to_dequantize(recipe: Recipe, dtype: torch.dtype) -> None:
    """Raises if the whole base would not fit in RAM, where the system would kill the process."""
    skeleton = base.bare_model(recipe.model, base.load_config(recipe.model, None))
    # The quantized weights, of at most one byte each, are freed only when all are dequantized.
    needed = skeleton.num_parameters() * (dtype.itemsize + 1)
    free = free_host_bytes()
    if needed > free:
        raise RunFailed(
            f"The base is stored quantized, so merging holds all of it in RAM. That needs about "
            f"{needed / 2**30:,.1f} GB, and {free / 2**30:,.1f} GB are free. Use the adapter as it "
            "is, or merge on a machine with more RAM."
        )


def _merge_quantized(
    run: Run, tokenizer: PreTrainedTokenizerFast, dtype: torch.dtype, folder: Path
) -> tuple[Any, Any]:
    """Merges into a base that is stored quantized, and returns the logits before and after.

    The whole model is held in the host's memory, as transformers cannot read such a checkpoint in
    parts. Transformers would choose the GPU, which may have room only for the quantized weights.
    """
    recipe = run.recipe
    precision = recipe.hardware.precision
    runtime.release_memory()
    _require_room_to_dequantize(recipe, dtype)
    text_only = loader.trained_without_tower(run)
    model = base.load_weights(recipe.model, dtype, text_only, device_map={"": "cpu"})
    if getattr(model, "is_quantized", False):  # Rounding to 4 bits again would lose the update.
        model = model.dequantize(dtype)
    model = loader.attach_adapter(model, run.adapter_dir, len(tokenizer))
    expected = probe(model, tokenizer, precision)
    trained.save(model.merge_and_unload(), tokenizer, folder, recipe, save_original_format=False)
    del model
    runtime.release_memory()
    model = base.load_weights(loader.folder_settings(folder, recipe), dtype)
    return expected, probe(model, tokenizer, precision)


@torch.no_grad()
def merge_adapter(run: Run) -> Verification:
    """Writes `model/` by merging the run's adapter into its base on the CPU, and verifies it.

    The merge uses the base's 16- or 32-bit weights, even if the run was trained in 4 bits.
    """
    recipe = run.recipe
    precision = recipe.hardware.precision
    dtype = runtime.DTYPES[precision]
    tokenizer = loader.load_tokenizer(run.adapter_dir, recipe)
    with storage.atomic_folder(run.model_dir) as folder:
        save_schema(stored_schema(run), folder)
        if getattr(base.load_config(recipe.model, None), "quantization_config", None):
            expected, actual = _merge_quantized(run, tokenizer, dtype, folder)
            seal(folder)
        else:
            with storage.scratch_folder(run.model_dir) as scratch:
                checksums, expected = _write(run, tokenizer, dtype, folder, scratch)
            runtime.release_memory()
            with sealing(folder), storage.scratch_folder(run.model_dir) as scratch:
                actual = read_back_shards(recipe, tokenizer, dtype, folder, scratch, checksums)
        saved = loader.load_tokenizer(folder, recipe)
        verification.compare_tokenizers("model", tokenizer_traits(tokenizer), saved)
        return verification.compare_logits("model", expected, actual, precision)
