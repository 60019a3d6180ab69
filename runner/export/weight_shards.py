"""Writes a model's weights one shard file at a time, and checks them without loading them all."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from runner.config.schema import Recipe
from runner.export import companion_files, verification
from runner.export.verification import Checksums, checksum, probe
from runner.model import embeddings, loader
from runner.model.lazy_model import LazyModel
from runner.model.processor_files import save_processor_args
from runner.model.traits import embedding_and_head

SHARD_BYTES = 64 << 20

Compute = Callable[[list[str]], dict[str, Any]]
"""A function that returns the tensors with the given names, and perhaps further ones."""


def _block_of(name: str) -> str:
    """Returns the name of a tensor's transformer block, such as `model.layers.3.`, or its module.

    A block stays in one shard, because saving may join or split its tensors.
    """
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _name_shards(parts: list[Path], folder: Path, totals: dict[str, int]) -> None:
    """Gives the shard files the names that transformers expects, and indexes them if several."""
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


class ShardWriter:
    """Writes a model with the tensor names and shapes that `model` has when the writer is made."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
        self._model = model
        self._embedding, self._head = (
            f"{embeddings.name_of(model, layer)}.weight" for layer in embedding_and_head(model)
        )

    def write(
        self, compute: Compute, tokenizer: PreTrainedTokenizerFast, folder: Path, recipe: Recipe
    ) -> Checksums:
        """Writes the weights, the config and the tokenizer, and returns the tensors' checksums."""
        model = self._model
        checksums: Checksums = {}
        parts: list[Path] = []
        totals = {"total_parameters": 0, "total_size": 0}
        for shard in self._shards(compute, checksums):
            totals["total_parameters"] += sum(tensor.numel() for tensor in shard.values())
            totals["total_size"] += sum(tensor.nbytes for tensor in shard.values())
            # Transformers gives the tensors the names and shapes of the base's own checkpoint.
            companion_files.save_weights(model, folder, state_dict=dict(shard))
            parts.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(parts)}"))
        _name_shards(parts, folder, totals)
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = checksums[self._head] == checksums[self._embedding]
        companion_files.save_config(model, folder, recipe.model)
        origin = companion_files.tokenizer_origin(recipe.model)
        companion_files.save_tokenizer(tokenizer, folder, origin)
        save_processor_args(recipe.model, folder)
        return checksums

    def _shards(self, compute: Compute, checksums: Checksums) -> Iterator[dict[str, Any]]:
        """Yields the tensors in shards of about `SHARD_BYTES`, and fills in `checksums`.

        An output head that equals the input embedding is left out. Each shard is emptied when the
        next is requested, to free its memory.
        """
        shard: dict[str, Any] = {}
        for _, block in groupby(self.shapes, _block_of):
            names = [name for name in block if name not in checksums]
            if shard and sum(self.shapes[name].nbytes for name in [*shard, *names]) > SHARD_BYTES:
                yield shard
                shard.clear()
            shard |= compute(names)
            checksums |= {name: checksum(shard[name]) for name in shard.keys() - checksums.keys()}
            if self._head in shard and checksums[self._head] == checksums.get(self._embedding):
                del shard[self._head]
        if shard:
            yield shard


def read_back_shards(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerFast,
    dtype: torch.dtype,
    folder: Path,
    scratch: str,
    expected: Checksums,
) -> Any:
    """Checks the saved model's tensor checksums, and returns its logits for a short, fixed text."""
    settings = loader.folder_settings(folder, recipe)
    lazy = LazyModel.pretrained(settings, dtype, scratch, text_only=False)
    tensors = lazy.model.state_dict(keep_vars=True)
    actual = {name: checksum(lazy.read(tensor)) for name, tensor in tensors.items()}
    verification.compare_tensors("model", expected, actual)
    with lazy:
        return probe(lazy.model, tokenizer, recipe.hardware.precision)
