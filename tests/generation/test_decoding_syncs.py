"""Decoding waits for a GPU once a token for packed rows, and twice for padded ones."""

import json
from itertools import pairwise

import pytest

from runner.config.schema import Data, Hardware
from runner.data.schemas.json_schema import answer_schema
from runner.data.templates import set_template
from runner.generation import generator as generator_module
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.model.loader import LoadedModel

from support import tiny
from support.syncs import recorded_syncs

pytestmark = pytest.mark.gpu
PROMPTS = [[*range(20, 24), *range(40 + row, 41 + row + row % 3)] for row in range(12)]
LABELS = [f"{colour} {animal}" for colour in ("red", "blue") for animal in ("fox", "owl", "owl a")]
SCHEMA = {"type": "array", "items": {"enum": [1, 22, "fox"]}, "minItems": 1, "maxItems": 3}
SAMPLED = Sampling(8, temperature=1.5, top_p=0.9, repetition_penalty=1.3)
JOBS = {
    "greedy": (Sampling(8, temperature=0), {}),
    "sampled with a penalty": (SAMPLED, {}),
    "choices": (SAMPLED, {"choices": LABELS}),
    "schema": (SAMPLED, {"schema": answer_schema(json.dumps(SCHEMA))}),
}


def answers(kind, job, device, padded):
    model, tokenizer = tiny.new_model(kind).eval().to(device), tiny.tokenizer()
    sampling, restriction = JOBS[job]
    if restriction:
        set_template(tokenizer, Data(train="unread.jsonl", template="chatml"))
    else:  # With this many stop tokens, rows end at different times.
        model.generation_config.eos_token_id = list(range(1, 300, 7))
    hardware = Hardware(device=device, precision="fp32", padded=padded)
    generator = Generator(LoadedModel(model, tokenizer, hardware, bool(restriction)), **restriction)
    return list(generator.generate(PROMPTS, sampling))


@pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])
@pytest.mark.parametrize(
    ("kind", "job"),
    [
        ("gemma3", "greedy"),
        ("gemma2", "greedy"),  # Its eager attention has masks of another kind.
        ("untied", "sampled with a penalty"),
        ("untied", "choices"),
        ("untied", "schema"),
    ],
)
def test_the_syncs_of_a_token_do_not_depend_on_the_batch(kind, job, padded, monkeypatch):
    expected = answers(kind, job, "cpu", padded)
    real, counts, sizes = generator_module.sample_next_tokens, [], []

    def sample(sequences, logits, **options):
        counts.append((len(syncs), max(len(sequence.written) for sequence in sequences)))
        sizes.append(len(sequences))
        real(sequences, logits, **options)

    monkeypatch.setattr(generator_module, "sample_next_tokens", sample)
    with recorded_syncs() as syncs:
        found = answers(kind, job, "cuda", padded)
    assert sizes[0] == len(PROMPTS) > sizes[-1]
    # A choice may settle several tokens at once, which padded rows then pass one at a time.
    for (before, written), (after, now_written) in pairwise(counts):
        most = 2 * max(1, now_written - written) if padded else 1
        assert 1 <= after - before <= most, syncs[before:after]
    assert [answer.tokens for answer in found] == [answer.tokens for answer in expected]
    confidences = [answer.confidence for answer in expected]
    assert [answer.confidence for answer in found] == pytest.approx(confidences, abs=1e-4)
