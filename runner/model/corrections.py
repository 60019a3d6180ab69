"""Which corrections apply to a recipe, where that takes its tokenizer, its rows or its layers."""

from runner.data.prepare import tokenize_data
from runner.data.scan import scan_data
from runner.data.templates import reads_clock
from runner.model import base, runtime, traits
from runner.model.plan import vocabulary_of
from runner.model.targets import find_targets
from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe


def find_corrections(uncorrected: ResolvedRecipe) -> list[str]:
    """It fills the token cache on the way, so the run that follows does not tokenize again."""
    recipe = uncorrected.recipe
    with runtime.configured(recipe.hardware.model_copy(update={"device": "cpu"})):
        scan, cache = scan_data(recipe), cache_of(recipe)
        vocabulary = vocabulary_of(uncorrected, scan)
        tokenizer, adapted = vocabulary.tokenizer, recipe.adapter.kind != "none"
        config = base.load_config(recipe.model, tokenizer)
        bare = base.bare_model(recipe.model, config)
        targets = find_targets(bare, recipe) if adapted else None
        max_length = base.max_length_for(recipe, config)
        data = tokenize_data(scan, tokenizer, vocabulary.template, max_length, cache)
    longest = max(rows.lengths().max(initial=0) for rows in (data.train, data.eval))
    known_tokens = len(vocabulary.trained_tokens) > len(vocabulary.new_tokens)
    applies = {
        "served_prompts": not data.verbatim,
        "template_date": vocabulary.template and reads_clock(tokenizer),
        "known_tokens": known_tokens and adapted and recipe.vocab.train == "new",
        "multimodal": traits.is_multimodal(config),
        "adapter_targets": targets and (targets.experts or targets.excluded),
        "attention_cap": traits.caps_attention(config),
        "long_rope": longest > (traits.rope_switch(config) or longest),
    }
    return [*scan.corrections, *(name for name, holds in applies.items() if holds)]
