"""Writes and verifies the `adapter/` or `model/` of a sharded run, in one process on the CPU.

The model is never in memory whole: its weights are read or gathered only while they are used.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from runner.distributed.tensors import Tensors
from runner.export import verification
from runner.export.schema_file import save_schema
from runner.export.trained import (
    checksums_of,
    compare_trained_weights,
    keeping_checkpoints,
    save_adapter,
)
from runner.export.verification import Checksums, probe, tokenizer_traits
from runner.export.weight_shards import ShardWriter, read_back_shards
from runner.model import runtime
from runner.model.loader import attach_adapter, load_tokenizer
from runner.model.plan import RunPlan, trainable
from runner.model.weights import set_weights
from runner.runs import storage
from runner.runs.checksums import sealing
from runner.runs.folder import Run
from runner.runs.summary import Verification


def _write(plan: RunPlan, weights: Tensors, folder: Path, scratch: str) -> tuple[Checksums, Tensor]:
    """Writes the export, and returns its tensors' checksums and its logits for a short text."""
    recipe, source, tokenizer = plan.recipe, plan.source, plan.vocabulary.tokenizer
    # Every weight of a model from scratch is trained, so its initial ones are not needed.
    lazy = source.open(scratch) if recipe.model.source else source.blank()
    model = source.completed(lazy)
    if recipe.adapter.kind == "none":
        lazy.read_from(trainable(model), weights)

        def read(names: list[str]) -> dict[str, Tensor]:
            return {name: lazy.read(model.get_parameter_or_buffer(name)) for name in names}

        checksums = ShardWriter(model).write(read, tokenizer, folder, recipe)
    else:
        set_weights(trainable(model), weights)
        save_adapter(model, tokenizer, folder, recipe)
        checksums = checksums_of(trainable(model), recipe)
    with lazy:
        return checksums, probe(model, tokenizer, recipe.hardware.precision)


def _read_back(plan: RunPlan, folder: Path, scratch: str, expected: Checksums) -> Tensor:
    """Checks the export's tokenizer and tensors, and returns its logits for the short text."""
    recipe = plan.recipe
    name = "model" if recipe.adapter.kind == "none" else "adapter"
    tokenizer = load_tokenizer(folder, recipe)
    verification.compare_tokenizers(name, tokenizer_traits(plan.vocabulary.tokenizer), tokenizer)
    if recipe.adapter.kind == "none":
        return read_back_shards(recipe, tokenizer, torch.float32, folder, scratch, expected)
    attach = partial(attach_adapter, folder=folder, vocabulary_size=len(tokenizer))
    source = replace(plan.source, complete=attach)
    lazy = source.open(scratch)
    model = source.completed(lazy)
    compare_trained_weights(name, expected, model, recipe)
    with lazy:
        return probe(model, tokenizer, recipe.hardware.precision)


def export_streamed(plan: RunPlan, weights: Tensors, run: Run) -> dict[str, Verification]:
    """Does what `export_trained` does, given only the trained weights."""
    target = run.trained_dir
    save_schema(plan.scan.schema, run.path)
    with runtime.returning_freed_memory(), storage.atomic_folder(target) as folder:
        save_schema(plan.scan.schema, folder)
        with storage.scratch_folder(target) as scratch:
            checksums, expected = _write(plan, weights, folder, scratch)
        runtime.release_memory()
        with keeping_checkpoints(), sealing(folder), storage.scratch_folder(target) as scratch:
            actual = _read_back(plan, folder, scratch, checksums)
            precision = plan.recipe.hardware.precision
            return {
                target.name: verification.compare_logits(target.name, expected, actual, precision)
            }
