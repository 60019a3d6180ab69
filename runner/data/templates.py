"""Chat templates: the named ones, users' own, and which of them a run takes."""

import json
import re
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.errors import UserError

DEFAULT_TEMPLATE = "alpaca"

_CONTENT = (
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ '<tool_call>' ~ (call.function or call) | tojson ~ '</tool_call>' }}{% endfor %}"
)
_TOOLS = "'Tools: ' ~ tools | tojson"
_ALPACA = (
    "{% if tools %}{{ " + _TOOLS + " ~ '\\n\\n' }}{% endif %}"
    "{% set heads = {'user': 'Instruction', 'assistant': 'Response', 'tool': 'Tool'} %}"
    "{% for m in messages %}"
    "{% if m.role in heads %}{{ '### ' ~ heads[m.role] ~ ':\\n' }}{% endif %}" + _CONTENT + ""
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or m.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
)
_CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\n' ~ " + _TOOLS + " ~ '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}" + _CONTENT + "<|im_end|>"
    "{% if m.role == 'assistant' %}END_MARK{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _from_placeholders(text: str) -> str:
    """`Q: {prompt} A: {response}` as Jinja, with the text around the two quoted, not run."""
    parts = re.fullmatch(r"(.*?)\{prompt\}(.*?)\{(?:response|completion)\}(.*)", text, re.DOTALL)
    if not parts:
        raise UserError("data.template: write Jinja, or a text with {prompt} and {response}.")
    before, between, after = (json.dumps(part, ensure_ascii=False) for part in parts.groups())
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"{{{{ m.content ~ {after} ~ eos_token }}}}"
        "{% elif m.role == 'user' %}"
        f"{{{{ {before} ~ m.content ~ {between} }}}}"
        "{% else %}{{ m.content ~ '\\n\\n' }}{% endif %}{% endfor %}"
    )


def adds_bos(tokenizer: PreTrainedTokenizerFast) -> bool:
    return bool(tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id])


def choose_template(tokenizer: PreTrainedTokenizerFast, setting: str) -> tuple[str, Any]:
    """A name to show, and the template to save with the tokenizer."""
    if setting in ("auto", "model") and tokenizer.chat_template:
        return "model", tokenizer.chat_template
    if setting == "model":
        raise UserError("data.template=model: this model has none. Type data.template=auto.")
    name = DEFAULT_TEMPLATE if setting == "auto" else setting
    # Generation cannot stop on `<|im_end|>` unless that is one token.
    chatml_end = "" if "<|im_end|>" in tokenizer.get_added_vocab() else "{{ eos_token }}"
    named = {
        "alpaca": _ALPACA,
        "chatml": _CHATML.replace("END_MARK", chatml_end),
        "plain": _from_placeholders("{prompt}{response}"),
    }
    is_jinja = bool(re.search(r"\{[{%].*messages", setting, re.DOTALL))
    template = named.get(name) or (setting if is_jinja else _from_placeholders(setting))
    # Rendered text is tokenized as it stands, so BOS has to be in the template, once.
    if adds_bos(tokenizer) and not ("bos_token" in template or tokenizer.bos_token in template):
        template = "{{ bos_token }}" + template
    return name if name in named else "custom", template
