"""Loads a model so that each rank holds a part of it, and no process ever holds all of it.

Rank 0 opens the checkpoint without reading it, and the other ranks build a model without values.
All add the new tokens and the adapter. Rank 0 then reads one block at a time and sends it to the
others, and each keeps only its part.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from runner.config.schema import Hardware, Model
from runner.distributed import cpu_collectives
from runner.distributed.ranks import ProcessGroup
from runner.distributed.tensors import Tensors, is_split
from runner.errors import UserError
from runner.model import base, embeddings, runtime
from runner.model.lazy_model import LazyModel, layout_of
from runner.model.shards import Root, Shards, shards_of
from runner.model.traits import CausalLM, blocks_of, is_multimodal
from runner.model.weights import parameters_in, require_same_shapes
from runner.runs.cache import Cache

Complete = Callable[[PreTrainedModel], CausalLM]
"""A function that gives a base model its new tokens and its adapter."""
_numbers = itertools.count()
_borrowed: WeakValueDictionary[int, Shards] = WeakValueDictionary()
"""On rank 0, the models of `load_for_rank_zero` that are still in use, by their numbers."""
_lent: dict[int, Shards] = {}
"""On the other ranks, their parts of those models."""


@dataclass(frozen=True)
class Source:
    """Says which model to load, and how to complete it."""

    settings: Model
    config: PreTrainedConfig | None
    """The config of a model that is trained from scratch. A pretrained one has its own."""
    dtype: torch.dtype
    complete: Complete
    text_only: bool = False
    """Whether to load a multimodal model without its vision tower."""

    def open(self, scratch: str) -> LazyModel:
        """Returns the base model with its weights on disk."""
        if self.config:
            return LazyModel.from_scratch(self.settings, self.config, scratch)
        return LazyModel.pretrained(self.settings, self.dtype, scratch, self.text_only)

    def blank(self, layout: dict[str, torch.Tensor] | None = None) -> LazyModel:
        """Returns the base model without values."""
        config = self.config or base.load_config(self.settings, None)
        if self.text_only and is_multimodal(config):
            config = config.get_text_config()
        return LazyModel.blank(self.settings, config, self.dtype, layout)

    def completed(self, lazy: LazyModel) -> CausalLM:
        """Returns the model with its tokens and its adapter. Only its token tables are read."""
        lazy.load_token_tables()
        with lazy:
            return self.complete(lazy.model)


def require_shardable(config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise UserError(
            "hardware.sharding: this base is stored quantized, and transformers cannot read such "
            "weights in parts. Use its 16-bit original, or hardware=auto."
        )
    if getattr(config.get_text_config(), "layerdrop", 0):
        raise UserError(
            "hardware.sharding: this model's layerdrop would make the ranks skip different blocks. "
            "Use a copy of it with layerdrop at 0 in config.json, or hardware=auto."
        )


def _open_on_every_rank(source: Source, scratch: str) -> LazyModel:
    group = ProcessGroup.current()
    if group.is_leader:
        lazy = source.open(scratch)
        group.broadcast((layout_of(lazy.model), lazy.model.generation_config, [*_borrowed]))
        return lazy
    layout, generation_config, in_use = group.broadcast()
    for number in _lent.keys() - in_use:
        del _lent[number]
    runtime.release_memory()
    lazy = source.blank(layout)
    lazy.model.generation_config = generation_config
    return lazy


def _send_to_every_rank(lazy: LazyModel, tensors: list[Any], device: torch.device) -> None:
    for tensor in tensors:
        tensor.data = lazy.take(tensor).to(device).contiguous()
    ProcessGroup.current().copy_from_leader(tensors)


def _block_precision(blocks: list[Module], hardware: Hardware) -> MixedPrecisionPolicy:
    """Makes trained blocks gather their float32 weights in 16 bits, if the run computes in those.

    Autocast would make a 16-bit copy of each block, and autograd would keep all the copies.
    """
    if hardware.precision == "fp32":
        return MixedPrecisionPolicy()
    for block in blocks:
        embeddings.cast_inputs_of_norms(block, hardware)
    dtype = runtime.DTYPES[hardware.precision]
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _shard(lazy: LazyModel, model: CausalLM, hardware: Hardware) -> None:
    """Moves the model to the devices a unit at a time, and leaves each rank its part of each.

    An adapter's trained weights are small, so every rank keeps all of them.
    """
    device = runtime.device_of(hardware)
    root = Root(model)
    blocks = list(blocks_of(model))
    trained = {weight for weight in model.parameters() if weight.requires_grad}
    has_adapter = model is not lazy.model
    unsplit = trained if has_adapter else set()
    is_tuned_fully = bool(trained) and not has_adapter
    precision = _block_precision(blocks, hardware) if is_tuned_fully else MixedPrecisionPolicy()
    del trained  # It would keep the whole weights alive.
    # FSDP takes a weight that several blocks share only in the unit that holds them all.
    uses = Counter(weight for block in blocks for weight in block.parameters())
    shared = {weight for weight, number in uses.items() if number > 1}
    del uses
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
    _send_to_every_rank(lazy, [*model.buffers(), *shared], device)
    for block in blocks:
        _send_to_every_rank(lazy, list(block.parameters()), device)
        ignored = unsplit | shared
        fully_shard(
            block,
            mesh=mesh,
            reshard_after_forward=True,
            mp_policy=precision,
            ignored_params=ignored,
        )
    _send_to_every_rank(lazy, [each for each in model.parameters() if not is_split(each)], device)
    fully_shard(root, mesh=mesh, reshard_after_forward=False, ignored_params=unsplit)
    _configure(root, blocks, hardware)
    Shards(root, blocks)


def _configure(root: Any, blocks: list[Any], hardware: Hardware) -> None:
    """Makes FSDP sum the ranks' gradients, and gather the same units on all ranks in training."""
    for unit in (root, *blocks):
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
        # With a module for each expert, ranks may use different weights. This is new in torch 2.13.
        if hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        if hardware.device == "cpu":
            unit.set_custom_all_gather(cpu_collectives.AllGather())
            unit.set_custom_reduce_scatter(cpu_collectives.SumScatter())
    # By default, a backward pass prefetches the unit that ran before, in whichever earlier pass.
    # Ranks that have scored or generated unequally often would then gather different units.
    root.set_modules_to_backward_prefetch([root])
    for earlier, block in pairwise([*blocks[:1], *blocks]):
        block.set_modules_to_backward_prefetch([earlier])
    with torch.no_grad():  # FSDP takes the first unit that is called for the outermost one.
        root(lambda: None)
    root.reshard()


def load_on_every_rank(
    source: Source, hardware: Hardware, cache: Cache, weights: Tensors | None = None
) -> CausalLM:
    """Returns this rank's part of the model. All ranks make this call.

    `weights` are rank 0's replacements for some of the completed model's weights, by their names.
    """
    group = ProcessGroup.current()
    runtime.keep_tensors_off_the_heap()
    with cache.scratch_folder() as scratch:
        lazy = _open_on_every_rank(source, scratch)
        with group.in_step():
            model = source.completed(lazy)
            if weights:
                require_same_shapes(parameters_in(model, weights), weights)
                lazy.read_from(parameters_in(model, weights), weights)
            _shard(lazy, model, hardware)
    runtime.release_memory()
    return model


def _frozen(complete: Complete, model: PreTrainedModel) -> CausalLM:
    return complete(model).requires_grad_(False)


def _load_to_lend(number: int, source: Source, hardware: Hardware, output_dir: Path) -> None:
    with runtime.configured(hardware):
        shards = shards_of(load_on_every_rank(source, hardware, Cache(output_dir)))
    assert shards
    _lent[number] = shards


def _take_part(number: int, unit: int) -> None:
    _lent[number].take_part(unit)


def load_for_rank_zero(
    source: Source, hardware: Hardware, cache: Cache, weights: Tensors | None = None
) -> CausalLM:
    """Returns a sharded model that rank 0 can call as if it held all of it, though not train.

    The other ranks are waiting in `on_rank_zero`, and only send their parts of the weights.
    """
    require_shardable(base.load_config(source.settings, None))
    group = ProcessGroup.current()
    if group.size == 1:
        raise UserError(
            "hardware.sharding: start this script without torchrun, and set hardware.devices."
        )
    number = next(_numbers)
    source = replace(source, complete=partial(_frozen, source.complete))
    group.broadcast(partial(_load_to_lend, number, source, hardware, cache.output_dir))
    model = load_on_every_rank(source, hardware, cache, weights)
    shards = shards_of(model)
    assert shards
    shards.announce = lambda unit: group.broadcast(partial(_take_part, number, unit))
    shards.keep_root()
    _borrowed[number] = shards
    return model
