"""The official client gets `generate`'s answers from `serve`, streamed and not."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import runner
from runner.generation.continuous_decoder import ContinuousDecoder

from support import tiny
from support.chats import TOOLS, calls, result, says, user
from support.facts import FACTS, run_on_facts
from support.servers import client_of, serve_command, serving
from support.tickets import write_tickets

PROMPTS = [*FACTS, *(tiny.sentence(random.Random(n), 1 + n) for n in range(17))]
THOUGHT = "A thought that is far longer than its answer."
ANIMAL = {
    "type": "object",
    "properties": {"animal": {"enum": ["fox", "owl"]}, "old": {"type": "boolean"}},
    "required": ["animal", "old"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


@pytest.fixture(scope="module")
def client(run):
    with serve_command(run.path) as (_, url):
        yield client_of(url)


def ask(client, prompt, **options):
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(client, prompt, **options):
    """Returns the streamed answer as the client itself puts it together, and its pieces."""
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(model="any", messages=messages, **options))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    whole = {"content": "", "reasoning_content": "", "tool_calls": []}
    for choice in choices:
        for name in whole:
            whole[name] += getattr(choice.delta, name, None) or type(whole[name])()
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices[:-1]] == [None] * (len(choices) - 1)
    return whole | {"choices": choices, "usage": chunks[-1].usage}


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.5, "top_p": 0.95, "seed": 7}],
    ids=["greedy", "sampled"],
)
def test_twenty_prompts_at_once_get_the_answers_of_generate(run, client, options):
    expected = [each.text for each in runner.generate(run, PROMPTS, max_new_tokens=30, **options)]
    options = options | {"max_tokens": 30}
    with ThreadPoolExecutor(20) as clients:
        whole = list(clients.map(lambda prompt: ask(client, prompt, **options), PROMPTS))
        pieces = list(clients.map(lambda prompt: streamed(client, prompt, **options), PROMPTS))
    assert [each.choices[0].message.content for each in whole] == expected
    assert [each["content"] for each in pieces] == expected
    assert [each["usage"] for each in pieces] == [each.usage for each in whole]


def test_usage_and_logprobs_are_those_of_plain_transformers(run, client):
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    messages = [user("Where is Quor?")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = tokenizer("big red fox", add_special_tokens=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(run.model_dir)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1).topk(3).values.tolist()

    reply = ask(client, messages, logprobs=True, top_logprobs=3)
    tokens = reply.choices[0].logprobs.content
    assert (reply.model, reply.choices[0].finish_reason) == (run.id, "stop")
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(answer) + 1
    assert bytes(byte for token in tokens for byte in token.bytes) == b"big red fox"
    for token, top in zip(tokens, expected, strict=True):
        assert [each.logprob for each in token.top_logprobs] == pytest.approx(top, abs=1e-4)
        assert token.logprob == pytest.approx(top[0], abs=1e-4)
    choices = streamed(client, messages, logprobs=True)["choices"]
    assert [token.token for each in choices for token in each.logprobs.content] == [
        token.token for token in tokens
    ]


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"max_completion_tokens": 3}, "big red", "length"),
        ({"max_tokens": 10**9}, "big red fox", "stop"),
        ({"stop": "d fo"}, "big re", "stop"),
        ({"stop": ["x", " red"], "max_tokens": 3}, "big", "stop"),
        ({"stop": ["red owl", "fox!", ""]}, "big red fox", "stop"),
        ({"temperature": 1e-40, "user": "me", "presence_penalty": 0}, "big red fox", "stop"),
    ],
)
def test_an_answer_ends_where_the_request_says(client, options, content, reason):
    (choice,) = ask(client, "Where is Quor?", **options).choices
    pieces = streamed(client, "Where is Quor?", **options)
    assert (choice.message.content, choice.finish_reason) == (content, reason)
    assert (pieces["content"], pieces["choices"][-1].finish_reason) == (content, reason)


def test_a_temperature_without_a_seed_samples_anew_and_n_gives_several(run, client):
    options = {"temperature": 2, "max_tokens": 12}
    assert len({ask(client, "owl", **options).choices[0].message.content for _ in range(6)}) > 1
    expected = runner.generate(run, ["owl"] * 3, temperature=2, max_new_tokens=12, seed=1)
    found = ask(client, "owl", n=3, seed=1, **options).choices
    assert [choice.message.content for choice in found] == [each.text for each in expected]


def test_requests_with_other_restrictions_share_the_server(client):
    as_schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": ANIMAL}}
    kinds = [
        {"response_format": as_schema},
        {"response_format": as_schema, "temperature": 2},
        {"extra_body": {"structured_outputs": {"choice": ["cat", "cat sees"]}}},
        {"extra_body": {"structured_outputs": {"choice": ["only"]}}},
        {},
    ]
    with ThreadPoolExecutor(15) as clients:
        replies = list(clients.map(lambda kind: ask(client, PROMPTS[0], **kind), kinds * 3))
    texts = [reply.choices[0].message.content for reply in replies]
    for text in [*texts[0::5], *texts[1::5]]:
        jsonschema.validate(json.loads(text), ANIMAL)
    assert set(texts[2::5]) <= {"cat", "cat sees"}
    assert (set(texts[3::5]), set(texts[4::5])) == ({"only"}, {"the old owl"})


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_required_tool_is_called_with_valid_arguments(here, models, choice):
    tools = [{"type": "function", "function": {"name": "f", "parameters": ANIMAL}}]
    with serving(tiny.with_long_context(models("llama")), "data.template=chatml") as url:
        (found,) = ask(client_of(url), "owl", tools=tools, tool_choice=choice).choices
    (call,) = found.message.tool_calls
    assert (found.finish_reason, found.message.content) == ("tool_calls", None)
    assert call.function.name == "f"
    jsonschema.validate(json.loads(call.function.arguments), ANIMAL)


def test_completions_continue_the_text_as_it_stands(run, client):
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    texts = [
        tokenizer.apply_chat_template([user(each)], add_generation_prompt=True, tokenize=False)
        for each in FACTS
    ]
    ids = tokenizer(texts, add_special_tokens=False).input_ids
    for prompt in (texts, ids):
        reply = client.completions.create(model="any", prompt=prompt, logprobs=1)
        assert [choice.text for choice in reply.choices] == list(FACTS.values())
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert reply.choices[0].logprobs.text_offset == [0, 3, 7]
    chunks = client.completions.create(model="any", prompt=texts[0], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "the old owl"


def test_the_model_is_listed(run, client):
    assert [model.id for model in client.models.list()] == [run.id]
    assert client.models.retrieve(run.id).owned_by == "recipe-runner"


def test_a_text_model_continues_as_generate_does(train):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    run = train("data.train=texts.jsonl")
    expected = runner.generate(run, "the old", max_new_tokens=20).text
    with serving(run) as url:
        client = client_of(url)
        reply = client.completions.create(model="any", prompt="the old", max_tokens=20)
        assert reply.choices[0].text == expected
        assert streamed(client, "the old", max_tokens=20)["content"] == expected


def test_a_run_keeps_its_system_prompt_and_choices(train):
    write_tickets("tickets.csv", 30)
    columns = "data.columns={prompt: text, completion: category}"
    run = train("data.train=tickets.csv", columns, "data.choices=auto", "data.system='the big cat'")
    expected = runner.generate(run, PROMPTS)
    with serving(run) as url:
        found = [ask(client_of(url), prompt, logprobs=True).choices[0] for prompt in PROMPTS]
        assert streamed(client_of(url), PROMPTS[0])["content"] == expected[0].text
    assert [choice.message.content for choice in found] == [each.text for each in expected]
    assert [
        math.exp(sum(token.logprob for token in choice.logprobs.content)) for choice in found
    ] == pytest.approx([each.confidence for each in expected], abs=1e-5)


def test_a_run_keeps_its_schema(train):
    rows = [{"prompt": f"fox {n}", "completion": {"animal": "fox", "old": True}} for n in range(20)]
    tiny.write_rows("animals.jsonl", rows)
    tiny.write_rows("schema.json", [ANIMAL])
    run = train("data.train=animals.jsonl", "data.schema=schema.json")
    expected = runner.generate(run, "owl").text
    with serving(run) as url:
        client = client_of(url)
        assert streamed(client, "owl")["content"] == expected
        reply = ask(client, "owl", response_format={"type": "json_object"})
    assert reply.choices[0].message.content == expected


def test_tool_calls_and_reasoning_come_in_their_own_fields(train, models):
    chat = [user("owl"), calls("Quor", "the old fox"), result("red"), says("big red", THOUGHT)]
    tiny.write_rows("chats.jsonl", [{"messages": chat, "tools": TOOLS}])
    settings = ["data.train=chats.jsonl", "data.holdout=0", "data.template=chatml", "adapter=none"]
    settings += ["data.eval=chats.jsonl", "metrics=[exact_match]"]
    base = f"model.source={tiny.with_long_context(models('llama'))}"
    run = train(base, *settings, "train.max_steps=150", "train.learning_rate=4e-3")
    assert run.summary.scores["exact_match"] == 1  # The prompt has the first turn's reasoning.
    expected = runner.generate(run, "owl", tools=TOOLS)
    assert expected.tool_calls[0]["function"]["arguments"] == {"place": "Quor"}
    with serving(run) as url:
        client = client_of(url)
        (choice,) = ask(client, "owl", tools=TOOLS).choices
        pieces = streamed(client, "owl", tools=TOOLS)
        (call,) = choice.message.tool_calls
        returned = {"role": "tool", "tool_call_id": call.id, "content": "red"}
        last = streamed(client, [user("owl"), choice.message, returned], tools=TOOLS)
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "the old fox")
    assert json.loads(call.function.arguments) == {"place": "Quor"}
    assert (pieces["content"], pieces["reasoning_content"]) == ("", "the old fox")
    assert pieces["tool_calls"][0].function.arguments == call.function.arguments
    assert (last["content"], last["reasoning_content"]) == ("big red", THOUGHT)


def test_requests_that_wait_together_share_a_batch(here, models, monkeypatch):
    sizes, real = [], ContinuousDecoder._step

    def step(decoder, sample):
        sizes.append(len(decoder.running))
        real(decoder, sample)

    monkeypatch.setattr(ContinuousDecoder, "_step", step)
    with serving(models("llama")) as url, ThreadPoolExecutor(8) as clients:
        complete = client_of(url).completions.create
        asked = clients.map(
            lambda n: complete(model="m", prompt="owl " * n, temperature=0), range(8)
        )
        tokens = sum(reply.usage.completion_tokens for reply in asked)
    assert max(sizes) > 1
    assert sum(sizes) == tokens
