"""Plans a run before any weight is loaded: its tokenizer, examples, batches and model shapes."""

from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from runner.config.schema import Recipe
from runner.config.scores import ScoreName
from runner.data.batches import Batches
from runner.data.column_guesses import guess_image_column
from runner.data.images.processor import ImageProcessor
from runner.data.scan import Scan, scan_data
from runner.data.tokenization import TokenizedData, tokenize_data
from runner.distributed.ranks import is_sharded
from runner.errors import UserError
from runner.model import adapters, base, embeddings, unsloth_backend
from runner.model.loaded_base import LoadedBase
from runner.model.padding import padding_reason
from runner.model.processor_files import load_processor
from runner.model.sharded_loading import Source, load_on_every_rank, require_shardable
from runner.model.shards import shards_of
from runner.model.tokenizer import Vocabulary, build_vocabulary, stop_token_ids
from runner.model.traits import CausalLM, is_multimodal, known_padding_reason
from runner.model.vision import attach_vision, image_padding_reason, processor_for
from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe


@dataclass(frozen=True)
class RunPlan:
    """Everything about a run that can be worked out without loading the model's weights."""

    resolved: ResolvedRecipe
    scan: Scan
    config: PreTrainedConfig
    vocabulary: Vocabulary
    data: TokenizedData
    batches: Batches
    skeleton: CausalLM
    """The model with its adapter on the meta device, where parameters have shapes but no values."""
    base_parameters: int
    """The number of parameters in the model without its adapter."""
    padded_because: str | None
    """The reason why rows must be padded instead of packed, or None if none is known.

    Testing the loaded model may find a reason that its structure did not show.
    """

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    def with_recipe(self, recipe: Recipe) -> "RunPlan":
        """Returns a copy to try out other settings on. Its id, data and model stay as they are."""
        return replace(self, resolved=replace(self.resolved, recipe=recipe))

    def with_trained_tokens(self, tokens: list[str]) -> "RunPlan":
        """Returns a copy of this `RunPlan` that also trains these existing tokens' embeddings."""
        ids = self.vocabulary.tokenizer.convert_tokens_to_ids(tokens)
        trained_tokens = [*self.vocabulary.trained_tokens, *ids]
        vocabulary = replace(self.vocabulary, trained_tokens=trained_tokens)
        skeleton, _ = build_skeleton(self.recipe, self.config, vocabulary)
        return replace(self, vocabulary=vocabulary, skeleton=skeleton)

    @property
    def trainable_parameters(self) -> int:
        return sum(map(adapters.trained_count, trainable(self.skeleton).values()))

    @property
    def padded_for_images(self) -> str | None:
        """The reason why the images of the data need padded rows, if they do."""
        return image_padding_reason(self.config) if self.data.counts.images else None

    def with_packing_tested(self, model: CausalLM) -> "RunPlan":
        """Tests whether the loaded model can take packed rows, and returns an updated `RunPlan`.

        Its `padded_because` says why rows must be padded instead, or is None.
        """
        recipe = self.recipe
        key = [_inputs_key(self.resolved), recipe.adapter.model_dump(exclude={"rank", "alpha"})]
        max_length = self.data.row_capacity
        reason = self.padded_for_images or LoadedBase.remembered(
            key, padding_reason, model, recipe.hardware, max_length
        )
        if shards := shards_of(model):
            shards.finish()
        return replace(self, padded_because=reason)

    def bare_model(self) -> PreTrainedModel:
        """Builds the base model on the meta device, without the adapter and the new tokens."""
        return base.bare_model(self.recipe.model, self.config)

    def build_model(self) -> CausalLM:
        """Returns the model to train: the base with its weights, new tokens and a fresh adapter."""
        recipe = self.recipe
        return attach_vision(
            self._new_model(), recipe.model, recipe.hardware, recipe.adapter.vision
        )

    def _new_model(self) -> CausalLM:
        recipe = self.recipe
        torch.manual_seed(recipe.seed)
        if recipe.hardware.backend == "unsloth":
            max_length = self.data.row_capacity
            return unsloth_backend.build_model(recipe, self.config, max_length, self._set_up_tokens)
        if is_sharded(recipe.hardware):
            return load_on_every_rank(self.source, recipe.hardware, cache_of(recipe))
        return self._complete(base.load_base(recipe, self.config))

    @property
    def source(self) -> Source:
        """Says how to build the model to train without holding all of it."""
        settings = self.recipe.model
        config = None if settings.source else self.config
        return Source(settings, config, base.weights_dtype(self.recipe), self._complete)

    def _complete(self, model: PreTrainedModel) -> CausalLM:
        self._set_up_tokens(model)
        return adapters.add_adapter(model, self.recipe, self.vocabulary.trained_tokens)

    def _set_up_tokens(self, model: CausalLM) -> None:
        """Gives the base model its new tokens' embeddings and its stop tokens, before adapting."""
        recipe, vocabulary = self.recipe, self.vocabulary
        embeddings.grow(model, len(vocabulary.tokenizer))
        if recipe.model.source:
            # Each stage is seeded again, so that its result does not depend on how the base loaded.
            torch.manual_seed(recipe.seed)
            embeddings.init_new_rows(model, vocabulary.new_tokens)
        value_ids = vocabulary.trained_tokens[: recipe.data.series.bins + 1]
        # A base that already has the series' tokens has learnt them, so it keeps its rows.
        if recipe.vocab.init == "values" and vocabulary.new_tokens.keys() >= set(value_ids):
            torch.manual_seed(recipe.seed)
            embeddings.init_value_rows(model, value_ids)
        stops = stop_token_ids(model, vocabulary.tokenizer, chat=bool(vocabulary.template))
        model.generation_config.eos_token_id = stops
        torch.manual_seed(recipe.seed)


def trainable(model: CausalLM) -> dict[str, torch.nn.Parameter]:
    """Returns the model's parameters that require gradients, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def build_skeleton(
    recipe: Recipe, config: PreTrainedConfig, vocabulary: Vocabulary
) -> tuple[CausalLM, int]:
    """Returns the model with its adapter on the meta device, and the base's parameter count."""
    with torch.device("meta"):
        skeleton = base.new_model(recipe.model, config)
        embeddings.grow(skeleton, len(vocabulary.tokenizer))
        base_parameters = sum(weight.numel() for weight in skeleton.parameters())
        return adapters.add_adapter(skeleton, recipe, vocabulary.trained_tokens), base_parameters


def _inputs_key(resolved: ResolvedRecipe) -> list[object]:
    """Returns a cache key of the settings and files that decide a run's tokenizer and data.

    The adapter and the training schedule are left out, so runs that differ only there share a key.
    """
    recipe = resolved.recipe
    contents = resolved.only("model.", "data.", "vocab.")
    sections = recipe.model, recipe.data, recipe.vocab, recipe.hardware, recipe.trainer
    return [*sections, recipe.output_dir, recipe.objective.reads, contents]


def _processor(recipe: Recipe, scan: Scan, config: PreTrainedConfig) -> ImageProcessor | None:
    """Returns the processor if the data has images for it, and refuses keys that have no effect."""
    has_tower = bool(recipe.model.source) and is_multimodal(config)
    if recipe.model.processor_args:
        if not has_tower:
            raise UserError(
                "model.processor_args: this model takes only text, and has no processor."
            )
        load_processor(recipe.model)
    if recipe.adapter.vision and not scan.images:
        raise UserError("adapter.vision: the data has no images, so the tower would learn nothing.")
    may_miss_images = has_tower and scan.unused_fields and scan.data.images != "refuse"
    if may_miss_images and not scan.images and (name := guess_image_column(scan.data)):
        raise UserError(
            f"`{name}` holds images, and the rows would be trained without them. Type "
            f"data.columns.images={name}, or to leave them out, data.ignore={name}."
        )
    return processor_for(recipe.model, recipe.hardware) if has_tower and scan.images else None


def plan_run(resolved: ResolvedRecipe) -> RunPlan:
    """Returns a run's tokenizer, tokenized data, batches and model shapes, loading no weights."""
    recipe = resolved.recipe
    scan = scan_data(recipe)
    cache = cache_of(recipe)
    key = [*_inputs_key(resolved), scan.key]
    vocabulary = LoadedBase.remembered(key, build_vocabulary, recipe, scan, cache)
    config = base.load_config(recipe.model, vocabulary.tokenizer)
    if recipe.adapter.kind == "none" and getattr(config, "quantization_config", None):
        raise UserError("adapter: this base is stored quantized. Type adapter=all_linear.")
    if is_sharded(recipe.hardware):
        require_shardable(config)
    processor = _processor(recipe, scan, config)
    skeleton, base_parameters = LoadedBase.remembered(
        [key, recipe.adapter], build_skeleton, recipe, config, vocabulary
    )
    limits = base.length_limits(recipe, config)
    data = LoadedBase.remembered(
        key,
        tokenize_data,
        scan,
        vocabulary.tokenizer,
        vocabulary.template,
        limits,
        cache,
        processor,
    )
    tracks_best = recipe.train.keep_best or recipe.train.patience
    best_is_on_main_set = not ScoreName.parse(recipe.train.best_by).held_out_set
    if tracks_best and best_is_on_main_set and not len(data.eval):
        raise UserError(
            "train.keep_best and train.patience need held-out rows; there are none. Set data.eval."
        )
    plan = RunPlan(
        resolved=resolved,
        scan=scan,
        config=config,
        vocabulary=vocabulary,
        data=data,
        batches=Batches(recipe, data.source_sizes),
        skeleton=skeleton,
        base_parameters=base_parameters,
        padded_because=known_padding_reason(skeleton, recipe.hardware),
    )
    return replace(plan, padded_because=plan.padded_because or plan.padded_for_images)
