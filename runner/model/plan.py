"""All that is known of a run before any weight is loaded: tokens, rows, steps and shapes."""

from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from runner.config.schema import Recipe
from runner.data.batches import Batches
from runner.data.scan import Scan, scan_data
from runner.data.tokenization import TokenizedData, tokenize_data
from runner.errors import UserError
from runner.model import adapters, base, embeddings, unsloth_backend
from runner.model.loaded_base import LoadedBase
from runner.model.padding import padding_reason
from runner.model.tokenizer import Vocabulary, build_vocabulary, stop_token_ids
from runner.model.traits import CausalLM, known_padding_reason
from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe


@dataclass(frozen=True)
class RunPlan:
    resolved: ResolvedRecipe
    scan: Scan
    config: PreTrainedConfig
    vocabulary: Vocabulary
    data: TokenizedData
    batches: Batches
    skeleton: CausalLM
    """The model with its adapter, as shapes without values."""
    base_parameters: int
    padded_because: str | None
    """Why rows cannot lie side by side. Trying the loaded model may find a further reason."""

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    def training_rows_of(self, tokens: list[str]) -> "RunPlan":
        """The plan with the rows of these tokens, which the base already has, trained too."""
        known = self.vocabulary
        ids = [*known.trained_tokens, *known.tokenizer.convert_tokens_to_ids(tokens)]
        vocabulary = replace(known, trained_tokens=ids)
        skeleton, _ = build_skeleton(self.recipe, self.config, vocabulary)
        return replace(self, vocabulary=vocabulary, skeleton=skeleton)

    @property
    def trainable_parameters(self) -> int:
        return sum(map(adapters.trained_count, trainable(self.skeleton).values()))

    def try_side_by_side(self, model: CausalLM) -> "RunPlan":
        """The plan with the final decision on padding."""
        recipe = self.recipe
        key = [_inputs_key(self.resolved), recipe.adapter.model_dump(exclude={"rank", "alpha"})]
        arguments = model, recipe.hardware, self.data.row_capacity
        return replace(self, padded_because=LoadedBase.remembered(key, padding_reason, *arguments))

    def bare_model(self) -> PreTrainedModel:
        return base.bare_model(self.recipe.model, self.config)

    def build_model(self) -> CausalLM:
        recipe, vocabulary = self.recipe, self.vocabulary
        torch.manual_seed(recipe.seed)
        if recipe.hardware.backend == "unsloth":
            max_length = self.data.row_capacity
            return unsloth_backend.build_model(recipe, self.config, max_length, self._prepare)
        model = base.load_base(recipe, self.config)
        self._prepare(model)
        return adapters.add_adapter(model, recipe, vocabulary.trained_tokens)

    def _prepare(self, model: CausalLM) -> None:
        """Between the base and its adapter: new tokens and stop tokens."""
        recipe, vocabulary = self.recipe, self.vocabulary
        embeddings.grow(model, len(vocabulary.tokenizer))
        if recipe.model.source:
            # Seeded anew at each stage, so that how the base was loaded shifts nothing.
            torch.manual_seed(recipe.seed)
            embeddings.start_new_rows(model, vocabulary.new_tokens)
        values = vocabulary.trained_tokens[: recipe.data.series.bins + 1]
        # A base that has these tokens has learnt them.
        if recipe.vocab.init == "values" and vocabulary.new_tokens.keys() >= set(values):
            torch.manual_seed(recipe.seed)
            embeddings.start_value_rows(model, values)
        stops = stop_token_ids(model, vocabulary.tokenizer, chat=bool(vocabulary.template))
        model.generation_config.eos_token_id = stops
        torch.manual_seed(recipe.seed)


def trainable(model: CausalLM) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def build_skeleton(
    recipe: Recipe, config: PreTrainedConfig, vocabulary: Vocabulary
) -> tuple[CausalLM, int]:
    """The adapted model as shapes, and how many parameters it has without its adapter."""
    with torch.device("meta"):
        skeleton = base.new_model(recipe.model, config)
        embeddings.grow(skeleton, len(vocabulary.tokenizer))
        base_parameters = sum(weight.numel() for weight in skeleton.parameters())
        return adapters.add_adapter(skeleton, recipe, vocabulary.trained_tokens), base_parameters


def _inputs_key(resolved: ResolvedRecipe) -> list[object]:
    """All that a plan depends on but the adapter and the schedule, by name and by content."""
    recipe, contents = resolved.recipe, resolved.only("model.", "data.", "vocab.")
    sections = recipe.model, recipe.data, recipe.vocab, recipe.hardware, recipe.trainer
    return [*sections, recipe.output_dir, recipe.objective.reads, contents]


def vocabulary_of(resolved: ResolvedRecipe, scan: Scan) -> Vocabulary:
    recipe, key = resolved.recipe, _inputs_key(resolved)
    return LoadedBase.remembered(key, build_vocabulary, recipe, scan, cache_of(recipe))


def plan_run(resolved: ResolvedRecipe) -> RunPlan:
    recipe = resolved.recipe
    scan, cache = scan_data(recipe), cache_of(recipe)
    inputs, remembered = _inputs_key(resolved), LoadedBase.remembered
    vocabulary = vocabulary_of(resolved, scan)
    tokenizer = vocabulary.tokenizer
    config = base.load_config(recipe.model, tokenizer)
    if recipe.adapter.kind == "none" and getattr(config, "quantization_config", None):
        raise UserError("adapter: this base is stored quantized. Type adapter=all_linear.")
    shapes = [inputs, recipe.adapter]
    skeleton, base_parameters = remembered(shapes, build_skeleton, recipe, config, vocabulary)
    limits = base.length_limits(recipe, config)
    data = remembered(inputs, tokenize_data, scan, tokenizer, vocabulary.template, limits, cache)
    steers = recipe.train.keep_best or recipe.train.patience
    if steers and not len(data.eval) and "/" not in recipe.train.best_by:
        raise UserError("train.keep_best and train.patience need held-out rows; there are none.")
    batches = Batches(recipe, data.source_sizes)
    padded = known_padding_reason(skeleton, recipe.hardware)
    return RunPlan(
        resolved, scan, config, vocabulary, data, batches, skeleton, base_parameters, padded
    )
