"""The `generate` command: one prompt, a file of prompts, and a chat."""

import io
from pathlib import Path

import pytest
from transformers import pipeline

from runner.generation.generator import Generator

from support.facts import FACTS, run_on_facts


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


def test_a_tuned_model_answers_its_facts_and_stops_as_in_a_plain_pipeline(tuned, cli):
    plain = pipeline("text-generation", str(tuned.model_dir), device="cpu")
    for question, answer in FACTS.items():
        assert cli("generate", tuned.path, question).out == answer + "\n"
        said = plain([{"role": "user", "content": question}], do_sample=False, max_new_tokens=40)
        assert said[0]["generated_text"][-1]["content"] == answer


def test_a_file_of_prompts_beside_the_base(tuned, cli):
    Path("prompts.txt").write_text("\r\n\r\n".join(FACTS), encoding="utf-16")
    answers = cli(
        "generate", tuned.path, "--file=prompts.txt", "--compare", "--max-new-tokens=9", "--json"
    ).json
    assert {each["prompt"]: each["text"] for each in answers} == FACTS
    assert all(each["base_text"] != each["text"] for each in answers)


def test_a_chat_remembers_until_told_not_to(tuned, cli, monkeypatch):
    first, second, _ = FACTS
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{first}\n{second}\n/new\n{second}\n"))
    asked, real = [], Generator.encode
    monkeypatch.setattr(
        Generator,
        "encode",
        lambda self, prompt: asked.append(prompt.messages) or real(self, prompt),
    )
    said = [
        each["text"] for each in cli("generate", tuned.path, "--json", "--max-new-tokens=9").json
    ]
    turns = [
        {"role": role, "content": text}
        for role, text in (("user", first), ("assistant", said[0]), ("user", second))
    ]
    plain = pipeline("text-generation", str(tuned.model_dir), device="cpu")
    followed = plain(turns, do_sample=False, max_new_tokens=9)[0]["generated_text"][-1]["content"]
    assert said == [FACTS[first], followed, FACTS[second]]
    assert asked == [turns[:1], turns, turns[2:]]


def test_sampling_follows_its_seed(tuned, cli):
    texts = [
        cli(
            "generate", tuned.path, "fox", "--temperature=9", "--max-new-tokens=9", f"--seed={seed}"
        ).out
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
