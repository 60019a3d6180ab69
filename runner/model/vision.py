"""Gives a multimodal model the images of a forward pass.

For the families in `_TAKES_FEATURES`, the tower runs on one image at a time, and its output takes
the place of the embeddings of the image's tokens. That output depends on no other row, so it can be
cached. Any other family gets `pixel_values`, as in plain transformers.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from runner.config.schema import Hardware, Model
from runner.data.encoder import TAKES_ONLY_TEXT
from runner.data.images.processor import GRID, ImageProcessor
from runner.data.images.tokens import ImageTokens
from runner.distributed.ranks import is_sharded
from runner.errors import UserError
from runner.model import runtime
from runner.model.cpu.fast_paths import fast_paths
from runner.model.feature_cache import FeatureCache
from runner.model.processor_files import load_processor
from runner.model.traits import CausalLM, is_multimodal, tower_modules, without_adapter_wrapper
from runner.runs.cache import digest_value
from runner.runs.identity import library_versions

# In these families, an image's tokens are otherwise like any others, so rows can be packed.
_PACKS_IMAGES = ("idefics3", "smolvlm", "llava", "mistral3")
# Gemma 3 lets an image's tokens see each other, and Qwen gives them positions in two dimensions.
_TAKES_FEATURES = (*_PACKS_IMAGES, "gemma3", "qwen3_5", "qwen3_5_moe")
_ATTRIBUTE = "runner_vision"
Features = dict[int, Tensor]
"""The tower's output for some images, by the id of each one's first token."""


def image_padding_reason(config: PreTrainedConfig) -> str | None:
    """Returns why this model's rows cannot be packed if they have images, or None if they can."""
    if config.model_type in _PACKS_IMAGES:
        return None
    return "the model treats an image's tokens unlike others"


def processor_for(settings: Model, hardware: Hardware) -> ImageProcessor:
    """Returns a multimodal model's processor, or raises `UserError` if it cannot get images."""
    if is_sharded(hardware) or hardware.backend == "unsloth":
        profile = "fsdp" if is_sharded(hardware) else "unsloth"
        raise UserError(f"hardware={profile} takes no images yet. Type hardware=auto or 4bit.")
    processor = load_processor(settings)
    processor.require_support()
    return processor


class Vision:
    """Runs one model's vision tower. Nothing is loaded for it until the first image comes."""

    def __init__(self, settings: Model, hardware: Hardware, is_trained: bool) -> None:
        self._settings = settings
        self._hardware = hardware
        self.is_trained = is_trained
        """Whether the tower is being trained, so that nothing may be cached."""
        self.cache: FeatureCache | None = None
        self._tower_key: str | None = None

    @cached_property
    def processor(self) -> ImageProcessor:
        return processor_for(self._settings, self._hardware)

    def _key(self, model: CausalLM) -> str:
        """Returns a cache key for the tower's output, which a run shares with its frozen base."""
        if self._tower_key is None:
            inner = without_adapter_wrapper(model)
            weights = 0
            for _, module in tower_modules(inner):
                for weight in module.parameters(recurse=False):
                    as_bytes = weight.detach().cpu().flatten().view(torch.uint8)
                    weights = zlib.crc32(as_bytes.numpy(), weights)
            config = inner.config.to_dict()
            shape = {key: config[key] for key in config if key.startswith("vision_")}
            shape["vision_config"] = {
                key: value
                for key, value in shape["vision_config"].items()
                if key not in ("dtype", "_name_or_path", "transformers_version")
            }
            machine = self._hardware.model_dump(
                include={"device", "precision", "quantization", "matmul_precision", "padded"}
            )
            key = [weights, shape, self.processor.key, machine, library_versions()]
            self._tower_key = digest_value(key)
        return self._tower_key

    def _pixels(self, model: CausalLM, rows: Sequence[Sequence[ImageTokens]]) -> dict[str, Tensor]:
        pixels = self.processor.pixels([[tokens.image for tokens in row] for row in rows])
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            for name, value in pixels.items()
        }

    def _run_tower(self, model: CausalLM, tokens: ImageTokens) -> Tensor:
        with ExitStack() as stack:
            if linear_layers := fast_paths(self._hardware).linear_layers:
                stack.enter_context(linear_layers(model))
            stack.enter_context(runtime.autocast(self._hardware))
            towers = without_adapter_wrapper(model).base_model
            # Mistral 3 fails if all its images together have one token, so that one goes twice.
            copies = 2 if tokens.count == 1 else 1
            pixels = self._pixels(model, [[tokens] * copies])
            output = towers.get_image_features(**pixels, return_dict=True).pooler_output
        features = torch.cat([part.flatten(0, -2) for part in output]).chunk(copies)[0]
        if len(features) != tokens.count:
            raise UserError(
                f"model.processor_args: the processor gives an image {tokens.count} tokens, and "
                f"the vision tower gives it {len(features)}."
            )
        return features

    def _features(self, model: CausalLM, tokens: ImageTokens) -> Tensor:
        if self.is_trained and torch.is_grad_enabled():
            # A tower has many more positions than tokens, so only one image's activations are held.
            return checkpoint(partial(self._run_tower, model, tokens), use_reentrant=False)
        cache = None if self.is_trained else self.cache
        if cache and (stored := cache.read(self._key(model), tokens.image)) is not None:
            return stored.to(model.device)
        for _, module in tower_modules(without_adapter_wrapper(model)):
            module.training = False  # A frozen tower has no dropout.
        with torch.no_grad():
            features = self._run_tower(model, tokens)
        if cache and (cache.keeps_trained or not model.training):
            cache.write(self._key(model), tokens.image, features)
        return features

    @contextmanager
    def showing(
        self,
        model: CausalLM,
        ids: np.ndarray,
        rows: Sequence[Sequence[ImageTokens]],
        known: Features,
    ) -> Iterator[dict[str, Tensor]]:
        """Yields the model's further inputs, and puts the features into its next embeddings."""
        images = list(chain(*rows))
        inputs = {}
        if ids.ndim == 1:
            assert not image_padding_reason(model.config)
        else:
            is_image = runtime.to_device((ids < 0).astype(np.int64), model.device)
            inputs = dict.fromkeys(self.processor.token_types, is_image)
        if model.config.model_type not in _TAKES_FEATURES:
            yield inputs | self._pixels(model, rows)
            return
        if images[0].grid:
            inputs[GRID] = runtime.to_device(np.array([each.grid for each in images]), model.device)
        places, parts = [], []
        for tokens in dict.fromkeys(images):
            offsets = int(tokens) - ids.ravel()
            (found,) = ((offsets >= 0) & (offsets < tokens.count)).nonzero()
            if len(found):
                if tokens not in known:
                    known[int(tokens)] = self._features(model, tokens)
                places.append(found)
                parts.append(known[tokens][runtime.to_device(offsets[found], model.device)])
        index, features = runtime.to_device(np.concatenate(places), model.device), torch.cat(parts)

        def replace_once(module: torch.nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            hook.remove()  # In `generate`, the later calls have only new tokens.
            flat = embedded.flatten(0, -2).index_copy(0, index, features.to(embedded.dtype))
            return flat.view_as(embedded)

        with model.get_input_embeddings().register_forward_hook(replace_once) as hook:
            yield inputs


def attach_vision(
    model: CausalLM, settings: Model, hardware: Hardware, is_trained: bool = False
) -> CausalLM:
    """Lets a multimodal model take images, with the processor of `settings`. Returns the model."""
    if settings.source and is_multimodal(model.config):
        setattr(without_adapter_wrapper(model), _ATTRIBUTE, Vision(settings, hardware, is_trained))
    return model


def vision_of(model: CausalLM) -> Vision | None:
    return getattr(without_adapter_wrapper(model), _ATTRIBUTE, None)


def required_vision(model: CausalLM) -> Vision:
    vision = vision_of(model)
    if not vision:
        raise UserError(f"There is an image, and {TAKES_ONLY_TEXT}.")
    return vision


@contextmanager
def model_inputs(
    model: CausalLM,
    ids: np.ndarray,
    rows: Sequence[Sequence[ImageTokens]],
    known: Features | None = None,
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yields the `input_ids` and the further inputs for one call of the model in the block.

    `ids` are packed or padded tokens, with the images' own ids, and `rows` has each row's images.
    Packed tokens may hold any part of an image. `known` keeps features for the next call.
    """
    if not any(rows) or ids.min() >= 0:
        yield runtime.to_device(ids, model.device), {}
        return
    placeholders = np.where(ids < 0, next(chain(*rows)).placeholder, ids)
    with required_vision(model).showing(model, ids, rows, {} if known is None else known) as inputs:
        yield runtime.to_device(placeholders, model.device), inputs
