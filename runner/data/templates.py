"""Chat templates: the named ones, users' own, and which of them a run takes."""

import json
import re
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.config.input_files import template_setting
from runner.config.schema import Data
from runner.data.renderer import Template, Unrenderable
from runner.errors import UserError, as_sentence, did_you_mean

DEFAULT_TEMPLATE = "alpaca"
DEFAULT_DATE = "2024-07-26"
CLOCK = "strftime_now"
"""The function through which a template reads today's date."""
_FIXED_CLOCK = "strftime_fixed"
_SETTINGS_END = "{#- End of the settings that this model was trained with. #}"
_OUR_OWN = ("messages", "tools", "add_generation_prompt")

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


def first_ids(tokenizer: PreTrainedTokenizerFast, always: bool = False) -> list[int]:
    """What comes before a plain text."""
    bos = tokenizer.bos_token_id
    return [tokenizer.eos_token_id if bos is None else bos] if always or adds_bos(tokenizer) else []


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


def _literal(value: Any) -> str:
    """A value as Jinja. Text is quoted, so it is never run."""
    if isinstance(value, dict):
        pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _clock(template: str, date: Any) -> str:
    """A macro that spells `date` in any format that the template asks for."""
    try:
        fixed = datetime.fromisoformat(str(date))
    except ValueError:
        raise UserError(f"data.template_args.date: write it as in {DEFAULT_DATE}.") from None
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", template)))
    filters = "".join(f" | replace('{code}', {_literal(fixed.strftime(code))})" for code in codes)
    return f"{{%- macro {_FIXED_CLOCK}(format) %}}{{{{ format{filters} }}}}{{%- endmacro %}}"


def _with_settings(template: str, data: Data, system: Any) -> str:
    """The settings stand in the template itself, so that any server builds the trained prompt."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in data.template_args.items()
    ]
    if CLOCK in template or (_FIXED_CLOCK in template and "date" in data.template_args):
        template = re.sub(rf"\{{%- macro {_FIXED_CLOCK}.*?endmacro %\}}", "", template)
        template = template.replace(CLOCK, _FIXED_CLOCK)
        lines.append(_clock(template, data.template_args.get("date", DEFAULT_DATE)))
    if system:
        lines.append(
            "{%- if messages[0]['role'] not in ['system', 'developer'] %}{%- set messages = "
            f"[{_literal({'role': 'system', 'content': system})}] + messages %}}{{%- endif %}}"
        )
    # Jinja drops the line break after a tag, so the template's own text stays as it is.
    return "\n".join([*lines, _SETTINGS_END, template]) if lines else template


def without_settings(template: str) -> str:
    return template.rpartition(_SETTINGS_END + "\n")[2].replace(_FIXED_CLOCK, CLOCK)


def _check_arguments(template: str, arguments: dict[str, Any]) -> None:
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))
    known = set(re.findall(r"[A-Za-z_]\w*", code)) | ({"date"} if CLOCK in code else set())
    for name in arguments:
        if name in _OUR_OWN:
            raise UserError(f"data.template_args.{name}: that comes from the rows.")
        if name not in known:
            raise UserError(
                f"data.template_args.{name}: the template has no such variable."
                f"{did_you_mean(name, known)}"
            )


def set_template(tokenizer: PreTrainedTokenizerFast, data: Data, keep_own: bool = False) -> str:
    """Gives the tokenizer the run's template, with its settings in it. Returns a name to show."""
    name, chosen = choose_template(tokenizer, "auto" if keep_own else template_setting(data))
    if name != "model" and getattr(tokenizer, "response_template", None):
        tokenizer.response_template = None  # It reads answers in the model's own format.
    tokenizer.chat_template = chosen
    several = chosen if isinstance(chosen, dict) else {"default": chosen}
    _check_arguments("".join(map(without_settings, several.values())), data.template_args)
    system = data.system and _system_content(Template(tokenizer), data.system)
    several = {key: _with_settings(template, data, system) for key, template in several.items()}
    tokenizer.chat_template = several if isinstance(chosen, dict) else several["default"]
    return name


def _system_content(template: Template, system: str) -> Any:
    turns = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
    with as_sentence("data.system", Unrenderable):
        template.require_shown(turns, 0, None)
    return [{"type": "text", "text": system}] if template.takes_parts else system
