"""Merges an adapter into its base a shard at a time, so that the model need not fit in memory."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors import safe_open
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedTokenizerFast
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from runner.config.schema import Model, Recipe
from runner.errors import RunFailed
from runner.export import companion_files, trained, verification
from runner.export.verification import Checksums, checksum, probe, tokenizer_traits
from runner.model import base, embeddings, loader, runtime
from runner.runs import storage
from runner.runs.checksums import seal, sealing
from runner.runs.folder import Run, read_json
from runner.runs.summary import Verification


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    """A tensor of this shape that takes no memory. It is NaN, so using it by mistake shows."""
    return torch.full((), torch.nan, dtype=like.dtype).expand(like.shape)


class LazyModel(TorchFunctionMode):
    """Inside `with lazy:`, each torch function gets the real weight in place of a placeholder."""

    def __init__(self, settings: Model, dtype: torch.dtype, scratch: str, text_only: bool) -> None:
        super().__init__()
        # Transformers indexes the checkpoint, and writes the weights that it converts, such as
        # stacked experts, to `scratch`. Accelerate wants the CPU named, to know where to compute.
        places = {"": "disk", "no module": "cpu"}
        self.model = base.load_weights(
            settings, dtype, text_only, device_map=places, offload_folder=scratch
        )
        stored = [
            (module, name, weight, module._hf_hook.weights_map)
            for module in self.model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.is_meta
        ]
        remove_hook_from_module(self.model, recurse=True)
        del self.model.hf_device_map
        self._on_disk: dict[Any, tuple[Any, str]] = {}
        for module, name, weight, weights_map in stored:
            parameter = torch.nn.Parameter(_placeholder(weight), requires_grad=False)
            module.register_parameter(name, parameter)
            self._on_disk[parameter] = weights_map, name
        self.model.tie_weights(recompute_mapping=False)

    def read(self, value: Any) -> Any:
        """The weight that a placeholder stands for; anything else as it is."""
        if type(value) in (list, tuple):
            return type(value)(map(self.read, value))
        if isinstance(value, torch.Tensor) and value in self._on_disk:
            weights_map, name = self._on_disk[value]
            return weights_map[name]
        return value

    def keep(self, module: torch.nn.Module) -> None:
        """Reads a module's weights for good, so that they can be changed."""
        for parameter in module.parameters():
            parameter.data = self.read(parameter)
            self._on_disk.pop(parameter, None)

    @contextmanager
    def copied(self, module: torch.nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
        """Inside, the module has real weights. What is done to them there is then undone."""
        before = {parameter: parameter.data for parameter in module.parameters()}
        for parameter in before:
            # With a dtype, a copy, so that adding to it in place reaches no other module.
            parameter.data = self.read(parameter).to(dtype, copy=dtype is not None)
        try:
            yield
        finally:
            for parameter, data in before.items():
                parameter.data = data

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Asking for a weight's shape or dtype need not read it.
        if function.__name__ == "__get__" and not torch.is_tensor(answer := function(*args)):
            return answer
        named = {name: self.read(value) for name, value in (kwargs or {}).items()}
        return function(*self.read(args), **named)


SHARD_BYTES = 64 << 20
# What float32 rounding may change of a layer's output. A lost update shows far above it.
_LAYER_TOLERANCE = 1e-4

Call = tuple[tuple[Any, ...], dict[str, Any]]


def _adapted_layers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """PEFT's outermost wrappers, by the names of the layers that they replaced."""
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _without_wrapper(layer: torch.nn.Module) -> Any:
    """What `merge_and_unload` does to each layer."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    layer.merge()
    return layer.get_base_layer()


def _replay(layer: torch.nn.Module, call: Call) -> torch.Tensor:
    dtype = next(layer.parameters()).dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    output = layer(*map(cast, call[0]), **{name: cast(value) for name, value in call[1].items()})
    return (output if torch.is_tensor(output) else output[0]).float()


class _Merger:
    """The merged model's tensors, each computed when it is asked for."""

    def __init__(self, lazy: LazyModel, run: Run, tokenizer: PreTrainedTokenizerFast) -> None:
        self._lazy, model, recipe = lazy, lazy.model, run.recipe
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding, self.head = (f"{embeddings.name_of(model, end)}.weight" for end in ends)
        settings = read_json(run.adapter_dir / "adapter_config.json")
        if recipe.adds_tokens or settings.get("trainable_token_indices"):
            for table in (*ends, *embeddings.side_tables(model).values()):
                lazy.keep(table)
        embeddings.grow(model, len(tokenizer))
        self.shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
        adapted = loader.attach_adapter(model, run.adapter_dir, len(tokenizer))
        self._layers = dict(_adapted_layers(model))
        self._calls: dict[Any, Call] = {}
        for layer in self._layers.values():
            layer.register_forward_pre_hook(self._record, with_kwargs=True)
        with lazy:
            self.logits = probe(adapted, tokenizer, recipe.hardware.precision)

    def _record(
        self, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._calls.setdefault(layer, (args, kwargs))

    def _merged(self, name: str) -> dict[str, Any]:
        """One layer's merged tensors, checked by its output in float32, where small faults show."""
        layer = self._layers[name]
        call = self._calls.get(layer)  # Text never reaches a vision tower.
        with self._lazy.copied(layer, torch.float32 if isinstance(layer, BaseTunerLayer) else None):
            expected = _replay(layer, call) if call else None
            merged = _without_wrapper(layer)
            if call and expected is not None:
                error = (_replay(merged, call) - expected).norm()
                if not error <= _LAYER_TOLERANCE * expected.norm():
                    raise RunFailed(f"Merged, {name} gives other outputs than with its adapter.")
            tensors = merged.state_dict(prefix=f"{name}.")
            return {key: tensor.to(self.shapes[key].dtype) for key, tensor in tensors.items()}

    def tensors(self, names: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in names:
            if name in found:
                continue
            if owner := next((each for each in self._layers if name.startswith(f"{each}.")), None):
                found |= self._merged(owner)
            else:
                found[name] = self._lazy.read(self._lazy.model.get_parameter_or_buffer(name))
        return found


def _block_of(name: str) -> str:
    """A layer stays in one shard, as saving may join or split its tensors."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _shards(merger: _Merger, checksums: Checksums) -> Iterator[dict[str, Any]]:
    """Fills `checksums` on the way. A head that equals the embedding is left out."""
    shard: dict[str, Any] = {}
    for _, block in groupby(merger.shapes, _block_of):
        names = [name for name in block if name not in checksums]
        if shard and sum(merger.shapes[name].nbytes for name in [*shard, *names]) > SHARD_BYTES:
            yield shard
            shard.clear()
        shard |= merger.tensors(names)
        checksums |= {name: checksum(shard[name]) for name in shard.keys() - checksums.keys()}
        if merger.head in shard and checksums[merger.head] == checksums.get(merger.embedding):
            del shard[merger.head]
    if shard:
        yield shard


def _name_shards(parts: list[Path], folder: Path, totals: dict[str, int]) -> None:
    if len(parts) == 1:
        parts[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        with safe_open(file, "pt") as tensors:
            weight_map |= dict.fromkeys(tensors.keys(), file.name)
    index = {"metadata": totals, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _write(
    run: Run, tokenizer: PreTrainedTokenizerFast, dtype: torch.dtype, folder: Path, scratch: str
) -> tuple[Checksums, Any]:
    """Returns what the folder must give when it is read: each tensor, and the logits."""
    lazy = LazyModel(run.recipe.model, dtype, scratch, loader.lacks_tower(run))
    merger, model = _Merger(lazy, run, tokenizer), lazy.model
    checksums: Checksums = {}
    parts: list[Path] = []
    totals = {"total_parameters": 0, "total_size": 0}
    for shard in _shards(merger, checksums):
        totals["total_parameters"] += sum(tensor.numel() for tensor in shard.values())
        totals["total_size"] += sum(tensor.nbytes for tensor in shard.values())
        # Transformers gives the tensors the names and shapes of the base's own checkpoint.
        companion_files.save_weights(model, folder, state_dict=dict(shard))
        parts.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(parts)}"))
    _name_shards(parts, folder, totals)
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = checksums[merger.head] == checksums[merger.embedding]
    companion_files.save_config(model, folder, run.recipe.model)
    companion_files.save_tokenizer(tokenizer, folder, companion_files.origin_of(run.recipe.model))
    return checksums, merger.logits


def _read_back(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerFast,
    dtype: torch.dtype,
    folder: Path,
    scratch: str,
    expected: Checksums,
) -> Any:
    lazy = LazyModel(loader.folder_settings(folder, recipe), dtype, scratch, text_only=False)
    tensors = lazy.model.state_dict(keep_vars=True)
    found = {name: checksum(lazy.read(tensor)) for name, tensor in tensors.items()}
    verification.compare_tensors("model", expected, found)
    with lazy:
        return probe(lazy.model, tokenizer, recipe.hardware.precision)


def _merge_quantized(
    run: Run, tokenizer: PreTrainedTokenizerFast, dtype: torch.dtype, folder: Path
) -> tuple[Any, Any]:
    """Transformers reads a checkpoint that is stored quantized only as a whole."""
    recipe, precision = run.recipe, run.recipe.hardware.precision
    model = base.load_weights(recipe.model, dtype, loader.lacks_tower(run))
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
    """On the CPU, into the base's own 16- or 32-bit weights, also after training in 4 bits."""
    recipe, precision = run.recipe, run.recipe.hardware.precision
    dtype, tokenizer = runtime.DTYPES[precision], loader.load_tokenizer(run.adapter_dir, recipe)
    with storage.atomic_folder(run.model_dir) as folder:
        if getattr(base.load_config(recipe.model, None), "quantization_config", None):
            expected, actual = _merge_quantized(run, tokenizer, dtype, folder)
            seal(folder)
        else:
            with storage.scratch_folder(run.model_dir) as scratch:
                checksums, expected = _write(run, tokenizer, dtype, folder, scratch)
            runtime.release_memory()
            with sealing(folder), storage.scratch_folder(run.model_dir) as scratch:
                actual = _read_back(recipe, tokenizer, dtype, folder, scratch, checksums)
        saved = loader.load_tokenizer(folder, recipe)
        verification.compare_tokenizers("model", tokenizer_traits(tokenizer), saved)
        return verification.compare_logits("model", expected, actual, precision)
