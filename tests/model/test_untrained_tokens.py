"""Which of a base's chat tokens are found to be untrained."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from support import tiny

START, END = "<|im_start|>", "<|im_end|>"


@pytest.fixture
def untrained(models, basics, cli):
    """Returns a function that gives tokens an unused token's rows and lists what `check` finds."""

    def call(kind, *overrides, embedding=(), head=()):
        shutil.copytree(models(kind), "base")
        model, id_of = AutoModelForCausalLM.from_pretrained("base"), tiny.tokenizer().vocab
        layers = {model.get_input_embeddings(): embedding, model.get_output_embeddings(): head}
        with torch.no_grad():
            for layer, tokens in layers.items():
                for token in tokens:
                    layer.weight[id_of[token]] = layer.weight[id_of["<|eot_id|>"]]
        model.save_pretrained("base")
        settings = ["model.source=base", "data.template=chatml", *overrides]
        return cli("check", *basics, *settings, "--json").json["untrained_tokens"]

    return call


@pytest.mark.parametrize(
    ("kind", "embedding", "head", "expected"),
    [
        pytest.param("untied", [END], [], [], id="written with a trained head, as in SmolVLM"),
        pytest.param("untied", [], [START], [], id="only read, with a trained embedding"),
        pytest.param("untied", [], [END], [END], id="written with an untrained head"),
        pytest.param("untied", [START], [], [START], id="read with an untrained embedding"),
        pytest.param("untied", [], [START, END], [START, END], id="a head without the format"),
        pytest.param("llama", [START, END], [], [START, END], id="tied, as in SmolLM2's base"),
        pytest.param("llama", [], [], [], id="tied and trained"),
    ],
)
def test_a_token_is_judged_by_the_row_that_it_needs(kind, embedding, head, expected, untrained):
    assert untrained(kind, embedding=embedding, head=head) == expected


@pytest.mark.parametrize(("table", "expected"), [("embedding", []), ("head", [END])])
def test_the_stop_token_counts_as_written_where_rows_are_only_prompts(table, expected, untrained):
    settings = ["objective=grpo", "objective.rewards=[exact_match]"]
    assert untrained("untied", *settings, **{table: [END]}) == expected
