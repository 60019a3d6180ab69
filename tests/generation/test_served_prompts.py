"""A chat model gives back what it was trained on, through `generate` and a plain pipeline."""

import io
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer, pipeline

from support import families, tiny
from support.chats import TOOLS, calls, result, says, user

LEARN = ["adapter=none", "data.holdout=0", "train.max_steps=150", "train.learning_rate=6e-3"]
LEARN += ["model.source=base", "data.train=chats.jsonl", "train.batch_size=8"]
SEARCH = [user("owl"), calls("barn", "look"), result("found"), says("in the barn", "tell")]
CHATS = [
    {"messages": [user("red"), says("no idea", "hmm"), user("green"), says("a fox", "oh")]},
    {"messages": [user("blue"), says("<think>so</think>a cat")]},
    {"messages": SEARCH, "tools": [{"name": "seek"}]},
]
ANSWERS = [
    (CHATS[0]["messages"][:1], "hmm", "no idea"),
    (CHATS[0]["messages"][:3], "oh", "a fox"),
    (CHATS[1]["messages"][:1], "so", "a cat"),
    (SEARCH[:1], "look", ""),
    (SEARCH[:3], "tell", "in the barn"),
]
CALL = {"type": "function", "function": {"name": "seek", "arguments": {"place": "barn"}}}


def tools_of(messages):
    return (
        [{"type": "function", "function": {"name": "seek"}}] if messages[0] == SEARCH[0] else None
    )


@pytest.mark.slow
def test_qwen3_gives_each_answer_back_and_stops(train, cli, monkeypatch):
    families.save_chat_model(families.TEMPLATES["qwen3"].read_text(), "base")
    tiny.write_rows("chats.jsonl", CHATS)
    run = train(*LEARN, "data.system=Be brief.")
    assert run.summary.train_loss < 0.02
    asked = [{"messages": turns, "tools": tools_of(turns)} for turns, _, _ in ANSWERS]
    replies = cli(
        "generate", run.id, "--file", tiny.write_rows("asked.jsonl", asked), "--json"
    ).json
    plain = pipeline("text-generation", str(run.model_dir))
    for (turns, reasoning, content), reply in zip(ANSWERS, replies, strict=True):
        call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
        text = f"<think>\n{reasoning}\n</think>\n\n{content or call}"
        parts = {
            "content": content,
            "reasoning": reasoning,
            "tool_calls": ([] if content else [CALL]),
        }
        assert reply == {"prompt": turns[-1]["content"], "text": text, **parts}
        (served,) = plain(turns, tools=tools_of(turns), do_sample=False, skip_special_tokens=False)
        assert served["generated_text"][-1]["content"] == text + "<|im_end|>"
    assert (
        cli("eval", run.id, "data.eval=chats.jsonl", "--exact-match", "--json").json[1][
            "exact_match"
        ]
        == 1
    )
    Path("tools.json").write_text('[{"name": "seek"}]')
    monkeypatch.setattr("sys.stdin", io.StringIO("owl\nfound\n"))
    chat = cli("generate", run.id, "--tools=tools.json")
    assert chat.out == f"{replies[3]['text']}\n{replies[4]['text']}\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deepseek_r1_distill", "<think>\nhmm\n</think>\n\nno idea"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>hmm<|end|>"
            "<|start|>assistant<|channel|>final<|message|>no idea",
        ),
    ],
)
@pytest.mark.sampled(1)
def test_reasoning_is_told_from_the_answer_in_any_form(name, text, train, cli):
    families.save_chat_model(families.TEMPLATES[name].read_text(), "base")
    tiny.write_rows("chats.jsonl", [{"messages": CHATS[0]["messages"][:2]}])
    run = train(*LEARN, "train.max_steps=50")
    reply = cli("generate", run.id, "red", "--json").json
    assert (reply["text"], reply["reasoning"], reply["content"]) == (text, "hmm", "no idea")
    assert cli("generate", run.id, "red").out == text + "\n"


@pytest.mark.parametrize("name", ["glm4moe", "deepseekv3"])
@pytest.mark.sampled(1)
def test_a_call_matches_whether_or_not_it_can_be_parsed(name, train, cli):
    families.save_chat_model(families.TEMPLATES[name].read_text(), "base")
    tiny.write_rows("chats.jsonl", [{"messages": [user("owl"), calls("barn")]}])
    run = train(*LEARN, "train.max_steps=60")
    scores = cli("eval", run.id, "data.eval=chats.jsonl", "--exact-match", "--json").json
    assert [row["exact_match"] for row in scores] == [0, 1]
    reply = cli("generate", run.id, "owl", "--json").json
    assert (reply["content"], reply["tool_calls"]) == ("", [CALL]) or name != "glm4moe"


def test_the_system_prompt_and_the_arguments_travel_with_the_model(train, cli, basics):
    families.save_chat_model(families.TEMPLATES["qwen3"].read_text(), "base")
    system = 'Say "{{ 7 * 7 }}" %} \\n\nÅ 🦊'
    Path("mine.yaml").write_text(
        json.dumps({"data": {"system": system, "template_args": {"enable_thinking": False}}},
                   ensure_ascii=False)
    )  # fmt: skip
    run = train("recipe=mine.yaml", "model.source=base")
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)

    def served(*turns, **arguments):
        options = {"add_generation_prompt": True, "tokenize": False}
        return tokenizer.apply_chat_template(list(turns), **options, **arguments)

    prompt = served(user(tiny.CONVERSATIONS[0]["prompt"]))
    assert prompt.startswith(f"<|im_start|>system\n{system}<|im_end|>")
    assert prompt.endswith("</think>\n\n")
    settings = ["recipe=mine.yaml", *basics, "model.source=base", "data.holdout=0"]
    row = cli("preview", *settings, "--json").json[0]
    assert tokenizer.decode(row["input_ids"][: row["labels"].count(-100)]) == prompt
    assert system not in served({"role": "system", "content": "Other."}, user("a"))
    assert not served(user("a"), enable_thinking=True).endswith("</think>\n\n")
    assert cli("eval", run.id, "--json").json[1]["eval_loss"] == pytest.approx(
        run.summary.eval_loss
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["data.template_args.enable_thinkin=false"], "Did you mean enable_thinking?"),
        (["data.template_args.messages=x"], "comes from the rows"),
        (["data.template_args.date=2030-01-01"], "no such variable"),
        (["data.system=Hi", f"data.template={families.TEMPLATES['gemma']}"], "data.system: "),
        (["data.system=Hi", "data.train=sample:stories.jsonl"], "this data is plain text"),
    ],
)
def test_a_setting_without_effect_is_refused(settings, cause, cli, basics):
    families.save_chat_model(families.TEMPLATES["qwen3"].read_text(), "base")
    answer = cli("check", *basics, "model.source=base", *settings)
    assert (answer.status, cause in answer.err) == (2, True), answer.err


def test_reasoning_that_the_prompt_closes_is_counted_with_its_remedy(cli, basics):
    families.save_chat_model(families.TEMPLATES["qwen3"].read_text(), "base")
    tiny.write_rows("chats.jsonl", [CHATS[0], {"messages": SEARCH, "tools": TOOLS}])
    recipe = ["check", *basics, "model.source=base", "data.train=chats.jsonl", "--json"]
    answer = cli(*recipe, "data.template_args.enable_thinking=false")
    assert answer.json["parts_left_out"] == {"reasoning": 4}
    assert "Type data.template_args.enable_thinking=true" in answer.err
    assert cli(*recipe).json["parts_left_out"] == {}
