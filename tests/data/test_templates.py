"""What is trained is what is served, for every chat template that TRL ships."""

import json
from datetime import datetime

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from runner.data import chat
from runner.data.chat_format import ChatFormat
from runner.data.renderer import Template, Unrenderable
from runner.data.rows.row import Row

from support import families, tiny
from support.chats import TOOLS, calls, result, says, trained_answers, user

SAMPLE = ("qwen3", "gptoss", "glm4moe", "gemma4_v5", "deepseek_r1_distill", "llama3_2")
EVERY = [
    pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.families])
    for name in families.TEMPLATES
]


CHATS = {
    "one turn": [user("Q1"), says("the fox")],
    "many turns": [user("Q1"), says("red"), user("Q2"), says("green"), user("Q3"), says("blue")],
    "reasoning": [user("Q1"), says("red", "IDEA1"), user("Q2"), says("green", "IDEA2")],
    "tool": [user("Q1"), calls("barn"), result("R1"), says("an owl"), user("Q2"), says("old")],
    "tool with reasoning": [
        *(user("Q1"), calls("barn", "IDEA1"), result("R1"), calls("loft", "IDEA2"), result("R2")),
        says("a cat", "IDEA3"),
    ],
}


def as_clients_send(messages):
    """Yields each form in which a client may hand earlier turns to plain transformers."""
    ideas = [turn.get("reasoning_content") for turn in messages]
    bare = [{k: v for k, v in turn.items() if k != "reasoning_content"} for turn in messages]
    spellings = [
        lambda turn, idea: {"reasoning_content": idea},
        lambda turn, idea: {"thinking": idea},
        lambda turn, idea: {"content": f"<think>\n{idea}\n</think>\n\n{turn['content']}"},
        lambda turn, idea: {},
    ]
    for spell in spellings:
        turns = [m | spell(m, idea) if idea else m for m, idea in zip(bare, ideas, strict=True)]
        yield turns
        yield [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        for more in ({}, {"content": None}):
            yield [turn | as_json(turn) | more if "tool_calls" in turn else turn for turn in turns]


def as_json(turn):
    (call,) = turn["tool_calls"]
    function = {"name": "seek", "arguments": json.dumps(call["function"]["arguments"])}
    return {"tool_calls": [call | {"function": function}]}


def served_prompts(tokenizer, messages, tools):
    for turns in as_clients_send(messages):
        try:
            yield tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True).input_ids
        except Exception:
            continue


def can_show_calls(tokenizer):
    prompts = served_prompts(tokenizer, CHATS["tool"][:3], None)
    return any("barn" in (text := tokenizer.decode(ids)) and "R1" in text for ids in prompts)


@pytest.mark.parametrize("name", EVERY)
def test_each_answer_follows_its_served_prompt_and_ends_in_a_stop_token(name, cli, basics):
    own = families.save_chat_model(families.TEMPLATES[name].read_text(), "base")
    chats = [turns for kind, turns in CHATS.items() if "tool" not in kind or can_show_calls(own)]
    rows = [{"messages": turns, "tools": TOOLS if "barn" in str(turns) else []} for turns in chats]
    tiny.write_rows("chats.jsonl", rows)
    recipe = [*basics, "model.source=base", "data.train=chats.jsonl", "data.holdout=0"]
    recipe += ["train.max_steps=1", "train.batch_size=64", "data.max_length=4096", "merge=false"]
    shown, summary = (
        cli("preview", *recipe, "--rows=all", "--json").json,
        cli(*recipe, "--json").json,
    )
    tokenizer = AutoTokenizer.from_pretrained(f"{summary['path']}/adapter")
    stops = GenerationConfig.from_pretrained(f"{summary['path']}/adapter").eos_token_id
    missing_ideas = 0
    for line, row in enumerate(rows, 1):
        examples = [each for each in shown if each["source"].endswith(f":{line}")]
        answers, messages = sorted(trained_answers(examples)), row["messages"]
        turns = [n for n, turn in enumerate(messages) if turn["role"] == "assistant"]
        assert len(answers) == len(turns)
        for turn in turns:
            prompts = list(served_prompts(tokenizer, messages[:turn], row["tools"] or None))
            (ids,) = [answer for before, answer in answers if before in prompts]
            text, message = tokenizer.decode(ids), messages[turn]
            assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True], text
            assert message["content"] in text
            assert all(
                call["function"]["arguments"]["place"] in text
                for call in message.get("tool_calls", [])
            )
            assert not any(other in text for other in ("Q1", "Q2", "Q3", "R1", "R2"))
            missing_ideas += message.get("reasoning_content", "") not in text
    assert summary["data"]["parts_left_out"].get("reasoning", 0) == missing_ideas
    expected = families.plain_loss(AutoModelForCausalLM.from_pretrained("base"), shown)
    assert summary["train_loss"] == pytest.approx(expected, abs=1e-5)
    if not can_show_calls(own):
        tiny.write_rows("chats.jsonl", [{"messages": CHATS["tool"]}])
        answer = cli("preview", *recipe)
        assert answer.status == 2 or "barn" in answer.out


def long_chat(exchanges):
    turns = [{"role": "system", "content": "Be brief."}]
    for n in range(exchanges):
        turns.append(user(f"Q{n}"))
        if n % 7 == 3:
            turns += [calls(f"P{n}"), result(f"R{n}")]
        turns.append(says(f"A{n}"))
    return Row("here", "messages", messages=turns, tools=TOOLS)


def chat_format(template):
    return ChatFormat(families.tokenizer_for(template))


NUMBERED = (
    "{% for m in messages %}{{ loop.index }} {{ m.role }}: {{ m.content }}{{ m.tool_calls }}</s>"
    "{% endfor %}{% if add_generation_prompt %}{{ messages | length + 1 }} assistant: {% endif %}"
)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5", "llama3_2", "numbered"])
def test_a_long_conversation_gives_the_same_texts_through_the_window(name, monkeypatch):
    template = NUMBERED if name == "numbered" else families.TEMPLATES[name].read_text()
    row, format = long_chat(20), chat_format(template)
    windowed = chat.render_chat(format, row, row.answers, lambda prompt: True)
    monkeypatch.setattr(chat, "_WINDOW", 1000)
    assert windowed == chat.render_chat(format, row, row.answers, lambda prompt: True)
    assert sum(len(spans) for _, spans in windowed.texts) == len(row.answers)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss"])
def test_the_turns_rendered_grow_linearly(name, monkeypatch):
    format, rendered = chat_format(families.TEMPLATES[name].read_text()), []
    real = Template.render

    def counting(self, messages, *args, **options):
        rendered[-1] += len(messages)
        return real(self, messages, *args, **options)

    monkeypatch.setattr(Template, "render", counting)
    for row in map(long_chat, (100, 400)):
        rendered.append(0)
        found = chat.render_chat(format, row, row.answers, lambda prompt: len(prompt) < 3000)
        assert sum(len(spans) for _, spans in found.texts) + found.too_long == len(row.answers)
    assert rendered[1] < 4.4 * rendered[0]


def test_the_date_is_fixed_and_saved_with_the_model(train):
    families.save_chat_model(families.TEMPLATES["llama3_2"].read_text(), "base")
    for date, shown in ((None, "26 Jul 2024"), ("2031-02-03", "03 Feb 2031")):
        dated = [f"data.template_args.date={date}"] if date else []
        run = train("model.source=base", "train.max_steps=1", *dated)
        tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
        prompt = tokenizer.apply_chat_template([user("Q")], tokenize=False)
        assert f"Today Date: {shown}\n" in prompt
        assert str(datetime.now().year) not in prompt


def simple(answer, prompt=""):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>" + answer + "{% else %}"
        "<|user|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|bot|>" + prompt + "{% endif %}"
    )


def rendered_answers(template, *turns, reasoning="auto"):
    row = Row("here", "messages", messages=[user("Q"), *turns])
    format = ChatFormat(families.tokenizer_for(template), reasoning)
    found = chat.render_chat(format, row, row.answers, lambda prompt: True)
    return [text[a:b] for text, spans in found.texts for a, b in spans], dict(found.left_out)


QWEN3 = families.TEMPLATES["qwen3"].read_text()
WITHOUT_REASONING = "{{ m.content.split('</think>')[-1] }}<|end|>"


@pytest.mark.parametrize(
    ("template", "turn", "expected", "left_out"),
    [
        (simple(WITHOUT_REASONING, "<think>"), says("A", "R"), "R</think>A<|end|>", {}),
        (simple(WITHOUT_REASONING, "<think>"), says("R</think>A"), "R</think>A<|end|>", {}),
        (
            simple("</think>" + WITHOUT_REASONING, "<think>"),
            says("A", "R"),
            "R</think>A<|end|>",
            {},
        ),
        (
            simple("<think></think>{{ m.content }}<|end|>", "<think></think>"),
            says("<think>R</think>A"),
            "A<|end|>",
            {"reasoning": 1},
        ),
        (simple("<answer>{{ m.content }}</answer></s>"), says("A"), "<answer>A</answer></s>", {}),
        (simple("({{ m.thinking }}){{ m.content }}"), says("<think>R</think>A"), "(R)A</s>", {}),
        (QWEN3, says("a </think> b", "R"), "<think>\nR\n</think>\n\na </think> b<|im_end|>", {}),
        (QWEN3, says("<think>S</think>A", "R"), "<think>\nR\n\nS\n</think>\n\nA<|im_end|>", {}),
    ],
)
def test_unusual_templates_and_answers(template, turn, expected, left_out):
    assert rendered_answers(template, turn) == ([expected], left_out)


def test_a_result_inside_the_models_turn_is_not_trained():
    call = "{{ m.tool_calls[0].function.name }}<|result|>{{ messages[loop.index].content }}"
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}:{% elif m.tool_calls %}"
        + call
        + "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    found, _ = rendered_answers(template, calls("barn"), result("R1"), says("A"))
    assert found == ["seek<|result|>", "A<|end|>"]


def test_a_second_template_for_tools_is_probed_too():
    tokenizer = families.tokenizer_for(QWEN3)
    tokenizer.chat_template = {"default": simple("{{ m.content }}<|im_end|>"), "tool_use": QWEN3}
    row = Row("here", "messages", messages=CHATS["tool"], tools=TOOLS)
    found = chat.render_chat(ChatFormat(tokenizer), row, row.answers[-1:], lambda prompt: True)
    assert "barn" in found.texts[0][0]


def test_what_a_template_would_lose_is_refused():
    both = says("") | {"tool_calls": calls("seek it")["tool_calls"] * 2}
    with pytest.raises(Unrenderable, match="only one call"):
        rendered_answers(families.TEMPLATES["gptoss"].read_text(), both)
    with pytest.raises(Unrenderable, match="cuts an answer"):
        rendered_answers(simple(WITHOUT_REASONING), says("Close it with </think> please."))
    with pytest.raises(Unrenderable, match="nothing but reasoning"):
        rendered_answers(QWEN3, says("<think>R</think>"), reasoning="drop")
