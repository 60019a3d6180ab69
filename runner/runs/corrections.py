"""Faults that changed what some recipes trained. Their names count in those recipes' ids.

So a run that was made with a fault is neither resumed nor handed back as the corrected result.
No test looks at which runs exist. Those here need only the recipe, its files' names, its base's
config and its hardware. Readers mark the rows that one touches, and `model.corrections` has the
other tests.
"""

from runner.config.machine import cpu_has_bf16
from runner.config.schema import Recipe
from runner.runs import hub

FAULTS = {
    "unsloth_sft_steps": "Unsloth with trainer=sft took two steps' rows in each step",
    "unsloth_embeddings": "Unsloth trained the embeddings in bf16",
    "unsloth_rope": "Unsloth scaled the positions of rows longer than the model's context",
    "unsloth_nf4": "Unsloth could load nf4 as 16 bits",
    "fp16_schedule": "in fp16, each overflow held this optimizer's schedule back",
    "nf4_cpu_gradients": "on a CPU with AVX-512 BF16, 4-bit layers passed no gradient back",
    "served_prompts": "answers were not trained as they are served, after their own prompt",
    "template_date": "the chat template held the date of the day of training",
    "marked_answers": "marks on rows and turns, such as not to train an answer, were not heeded",
    "row_fields": "a history, a context or another part of some rows was left out",
    "tool_spellings": "tools or their arguments were trained in another form than is served",
    "long_paragraphs": "a very long paragraph was one row",
    "series_order": "a series was not in time order, lacked its gaps, or took in other rows",
    "folder_files": "a split was not heeded, or a folder's files were not those of its data",
    "known_tokens": "vocab.tokens left the rows of tokens that already existed frozen",
    "multimodal": "a multimodal model's tower was adapted, or left out",
    "adapter_targets": "the adapter missed the experts, or took in layers that it should not",
    "attention_cap": "the model's cap on attention scores was not applied",
    "long_rope": "a row's positions were scaled by the longest row of its pass",
}


def _exceeds_context(recipe: Recipe) -> bool:
    config = hub.config_of(recipe.model)
    context = (config.get("text_config") or config).get("max_position_embeddings")
    return bool(recipe.data.max_length and recipe.data.max_length > (context or 0))


def corrections_for(recipe: Recipe) -> list[str]:
    hardware = recipe.hardware
    unsloth, in_bf16 = hardware.backend == "unsloth", hardware.precision == "bf16"
    nf4_on_cpu = hardware.quantization == "nf4" and hardware.device == "cpu"
    applies = {
        "folder_files": any(each.differs_from_first_release for each in recipe.data.local_sources),
        "unsloth_sft_steps": unsloth and recipe.trainer.kind == "sft",
        "unsloth_embeddings": unsloth and in_bf16 and recipe.vocab.train == "all",
        "unsloth_rope": unsloth and _exceeds_context(recipe),
        "unsloth_nf4": unsloth and hardware.quantization == "nf4",
        "fp16_schedule": hardware.precision == "fp16" and recipe.optimizer.kind != "adamw",
        "nf4_cpu_gradients": nf4_on_cpu and cpu_has_bf16(),
    }
    return [name for name, holds in applies.items() if holds]
