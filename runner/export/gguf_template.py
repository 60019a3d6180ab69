"""Adapts the chat template for a GGUF file, so that llama.cpp builds the prompts of training."""

import json
import re
from typing import Any

from transformers import PreTrainedTokenizerFast

_TEMPLATE_KEY = "tokenizer.chat_template"
# llama.cpp, and Ollama through it, define these variables even if a request does not set them.
_SERVER_VARIABLES = (
    "enable_thinking",
    "date_string",
    "datetime",
    "reasoning_effort",
    "reasoning_strength",
    "preserve_reasoning",
    "preserve_thinking",
    "clear_thinking",
    "drop_thinking",
    "truncate_history_thinking",
)
_UNDEFINED = "undefined_in_training"


def served_template(template: str, special_tokens: dict[str, Any]) -> str:
    """Returns the template with leading lines that reset its variables to their training values.

    The variables that llama.cpp always defines, such as `enable_thinking`, are made undefined
    again. The run's `data.template_args`, those of any run that it builds on, and the template's
    own defaults then apply, just as they did in training.
    """
    values = dict.fromkeys([*_SERVER_VARIABLES, "bos_token"], _UNDEFINED)
    for name, token in special_tokens.items():
        if name in ("bos_token", "eos_token"):  # A server defines only these two special tokens.
            values.pop(name, None)
        else:
            values[name] = json.dumps(token, ensure_ascii=False)
    words = set(re.findall(r"\w+", template))
    lines = [f"{{%- set {name} = {value} %}}" for name, value in values.items() if name in words]
    # Jinja drops the line break after a tag, so the template's own text stays as it is.
    return "\n".join([*lines, template])


def template_metadata(
    converted: dict[str, Any], tokenizer: PreTrainedTokenizerFast
) -> dict[str, Any]:
    """Returns the GGUF metadata entries for the tokenizer's default and named chat templates.

    `converted` is the metadata that llama.cpp's converter wrote.
    """
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    entries: dict[str, Any] = {}
    for name, template in templates.items():
        suffix = "" if name == "default" else "." + re.sub(r"[^A-Za-z0-9]", "_", name)
        entries[_TEMPLATE_KEY + suffix] = served_template(template, tokenizer.special_tokens_map)
    if names := converted.get("tokenizer.chat_templates"):
        entries["tokenizer.chat_templates"] = names
    return entries
