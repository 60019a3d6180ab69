"""Chooses a run's chat template, and writes its arguments and system prompt into its text."""

import json
import re
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.config.input_files import is_jinja, template_setting
from runner.config.schema import Data
from runner.data.renderer import Template, Unrenderable
from runner.errors import UserError, did_you_mean, prefix_errors

DEFAULT_TEMPLATE = "alpaca"
DEFAULT_DATE = "2024-07-26"
CLOCK = "strftime_now"
"""The name of the Jinja function through which a chat template reads today's date."""
_FIXED_CLOCK = "strftime_fixed"
_SETTINGS_END = "{#- End of the settings that this model was trained with. #}"
_ROW_VARIABLES = ("messages", "tools", "add_generation_prompt")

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
    "{% if m.role == 'assistant' %}STOP_TOKEN{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _from_placeholders(text: str) -> str:
    """Converts a format such as `Q: {prompt} A: {response}` into a Jinja chat template.

    The text around the two placeholders is quoted, so it is never run.
    """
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
    """Returns whether the tokenizer puts a BOS token before a text by default."""
    return bool(tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id])


def text_start_ids(tokenizer: PreTrainedTokenizerFast, always: bool = False) -> list[int]:
    """Returns the ids to put before a plain text: BOS if the tokenizer adds one, or else none.

    With `always`, there is one id in any case. It is EOS if the tokenizer has no BOS.
    """
    if not (always or adds_bos(tokenizer)):
        return []
    bos = tokenizer.bos_token_id
    return [tokenizer.eos_token_id if bos is None else bos]


def choose_template(tokenizer: PreTrainedTokenizerFast, setting: str) -> tuple[str, Any]:
    """Returns the display name and the Jinja source of the template that `data.template` selects.

    A model's own template may be a dict of several named sources.
    """
    if setting in ("auto", "model") and tokenizer.chat_template:
        return "model", tokenizer.chat_template
    if setting == "model":
        raise UserError("data.template=model: this model has none. Type data.template=auto.")
    name = DEFAULT_TEMPLATE if setting == "auto" else setting
    # Generation cannot stop on `<|im_end|>` unless that is one token.
    chatml_stop = "" if "<|im_end|>" in tokenizer.get_added_vocab() else "{{ eos_token }}"
    named = {
        "alpaca": _ALPACA,
        "chatml": _CHATML.replace("STOP_TOKEN", chatml_stop),
        "plain": _from_placeholders("{prompt}{response}"),
    }
    if name in named:
        template = named[name]
    elif is_jinja(setting):
        name, template = "custom", setting
    else:
        name, template = "custom", _from_placeholders(setting)
    # Rendered text is tokenized as it stands, so BOS has to be in the template, once.
    if adds_bos(tokenizer) and not ("bos_token" in template or tokenizer.bos_token in template):
        template = "{{ bos_token }}" + template
    return name, template


def _jinja_literal(value: Any) -> str:
    """Returns a value as a Jinja literal. Text is quoted, so it is never run."""
    if isinstance(value, dict):
        pairs = (f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _fixed_date_macro(template: str, date: Any) -> str:
    """Returns a Jinja macro that writes `date` in any strftime format that the template uses."""
    try:
        fixed = datetime.fromisoformat(str(date))
    except ValueError:
        raise UserError(f"data.template_args.date: write it as in {DEFAULT_DATE}.") from None
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", template)))
    filters = "".join(
        f" | replace('{code}', {_jinja_literal(fixed.strftime(code))})" for code in codes
    )
    return f"{{%- macro {_FIXED_CLOCK}(format) %}}{{{{ format{filters} }}}}{{%- endmacro %}}"


def _with_settings(template: str, data: Data, system: Any) -> str:
    """Returns the template with `data.template_args`, a fixed date and a system prompt built in.

    They become part of the template's text, so that any server builds the same prompt as training.
    """
    lines = []
    for name, value in data.template_args.items():
        assignment = f"{{%- set {name} = {_jinja_literal(value)} %}}"
        lines.append(f"{{%- if {name} is not defined %}}{assignment}{{%- endif %}}")
    if CLOCK in template or (_FIXED_CLOCK in template and "date" in data.template_args):
        template = re.sub(rf"\{{%- macro {_FIXED_CLOCK}.*?endmacro %\}}", "", template)
        template = template.replace(CLOCK, _FIXED_CLOCK)
        lines.append(_fixed_date_macro(template, data.template_args.get("date", DEFAULT_DATE)))
    if system:
        turn = _jinja_literal({"role": "system", "content": system})
        lines.append(
            "{%- if messages[0]['role'] not in ['system', 'developer'] %}{%- set messages = "
            f"[{turn}] + messages %}}{{%- endif %}}"
        )
    # Jinja drops the line break after a tag, so the template's own text stays as it is.
    return "\n".join([*lines, _SETTINGS_END, template]) if lines else template


def without_settings(template: str) -> str:
    """Returns a saved chat template without the arguments, date and system prompt a run added."""
    return template.rpartition(_SETTINGS_END + "\n")[2].replace(_FIXED_CLOCK, CLOCK)


def _check_arguments(template: str, arguments: dict[str, Any]) -> None:
    """Refuses a `data.template_args` key that the chat template lacks or that the data supplies.

    The data supplies `messages`, `tools` and `add_generation_prompt`.
    """
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))
    known = set(re.findall(r"[A-Za-z_]\w*", code))
    if CLOCK in code:
        known.add("date")
    for name in arguments:
        if name in _ROW_VARIABLES:
            raise UserError(f"data.template_args.{name}: that comes from the rows.")
        if name not in known:
            raise UserError(
                f"data.template_args.{name}: the template has no such variable."
                f"{did_you_mean(name, known)}"
            )


def set_template(
    tokenizer: PreTrainedTokenizerFast, data: Data, keep_model_template: bool = False
) -> str:
    """Sets the tokenizer's chat template from the recipe, and returns the template's display name.

    `data.template_args` and `data.system` are written into the template. With
    `keep_model_template`, `data.template` is ignored if the tokenizer has a template.
    """
    name, chosen = choose_template(
        tokenizer, "auto" if keep_model_template else template_setting(data)
    )
    if name != "model" and getattr(tokenizer, "response_template", None):
        tokenizer.response_template = None  # It parses only the model's own answer format.
    tokenizer.chat_template = chosen
    sources = chosen if isinstance(chosen, dict) else {"default": chosen}
    _check_arguments("".join(map(without_settings, sources.values())), data.template_args)
    system = _system_content(Template(tokenizer), data.system) if data.system else None
    sources = {key: _with_settings(template, data, system) for key, template in sources.items()}
    tokenizer.chat_template = sources if isinstance(chosen, dict) else sources["default"]
    return name


def _system_content(template: Template, system: str) -> Any:
    """Returns `data.system` as message content, and checks that the chat template outputs it."""
    turns = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
    with prefix_errors("data.system", Unrenderable):
        template.require_shown(turns, 0, None)
    return [{"type": "text", "text": system}] if template.takes_parts else system
