"""Sequences that join and leave a running batch get the answers of plain transformers."""

import random

import numpy as np
import pytest
import torch

from runner.config.schema import Hardware
from runner.generation.continuous_decoder import ContinuousDecoder
from runner.generation.decoding_settings import Sampling
from runner.generation.sampling import SequenceState, sample_next_tokens
from runner.model import packing

from support import tiny

CPU = Hardware(device="cpu", precision="fp32")


def plainly(model, sequence):
    ids = torch.tensor([sequence.prompt], device=model.device)
    options = {"max_new_tokens": sequence.limit, "do_sample": False, "eos_token_id": 1}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(sequence.prompt) :].tolist()


def some_sequences(rng, number):
    """Prompts that share starts of all lengths, as system prompts and chats' histories do."""
    prompts = [[rng.randrange(8, 300)]]
    while len(prompts) < number:
        other = rng.choice(prompts)
        more = rng.choices(range(8, 300), k=rng.choice([0, 1, 3, 25]))
        prompts.append(other[: rng.randint(1, 80)] + more)
    return [SequenceState(ids, rng.randint(1, 45), np.random.default_rng(0)) for ids in prompts]


def run_with_arrivals(decoder, sequences, rng):
    """Lets the sequences arrive at random steps, and returns the size of each batch."""
    coming, sizes = list(sequences), []

    def arrive():
        for _ in range(min(len(coming), rng.choice([0, 0, 1, 1, 4]))):
            decoder.waiting.append(coming.pop(0))

    def sample(batch, logits):
        sizes.append(len(batch))
        sample_next_tokens(batch, logits, Sampling(temperature=0), [1])

    while coming:
        arrive()
        decoder.drain(sample, arrive)
    return sizes


def assert_as_plain(kind, seed, hardware=CPU, **limits):
    rng = random.Random(seed)
    model = tiny.new_model(kind).to(hardware.device).eval()
    decoder = ContinuousDecoder(model, hardware)
    vars(decoder).update(limits)
    sequences = some_sequences(rng, 24)
    sizes = run_with_arrivals(decoder, sequences, rng)
    assert [each.written for each in sequences] == [plainly(model, each) for each in sequences]
    return sizes


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "lfm2", "mamba"])
def test_answers_do_not_depend_on_when_they_arrive(kind):
    assert max(assert_as_plain(kind, seed=len(kind))) > 1


@pytest.mark.gpu
def test_answers_on_a_gpu_do_not_depend_on_when_they_arrive():
    assert_as_plain("llama", 0, Hardware(device="cuda", precision="fp32"))


@pytest.mark.parametrize("seed", range(3))
def test_a_small_cache_and_short_passes_change_no_answer(seed):
    assert max(assert_as_plain("llama", seed, _room=150, _tokens_per_pass=10)) <= 24


def test_the_cache_stays_within_its_room():
    decoder = ContinuousDecoder(tiny.new_model("llama").eval(), CPU)
    decoder._room = 200
    sequences = [SequenceState([9 + n], 100, np.random.default_rng(0)) for n in range(20)]
    held = []

    def sample(batch, logits):
        held.append(len(batch) * max(len(each.tokens) for each in batch))
        sample_next_tokens(batch, logits, Sampling(temperature=0), [])

    decoder.waiting.extend(sequences)
    decoder.drain(sample, lambda: None)
    assert 150 < max(held) <= 200
    assert {len(each.written) for each in sequences} == {100}


def test_a_shared_start_is_read_once(monkeypatch):
    decoder = ContinuousDecoder(tiny.new_model("llama").eval(), CPU)
    read, real = [], packing.next_token_logits
    monkeypatch.setattr(
        packing,
        "next_token_logits",
        lambda model, ids, *more: read.append(len(ids)) or real(model, ids, *more),
    )
    for last in (7, 8, 9):
        decoder.waiting.append(SequenceState([*range(20, 120), last], 1, np.random.default_rng(0)))
        decoder.drain(lambda *due: sample_next_tokens(*due, Sampling(), []), lambda: None)
    assert read == [101, 1, 1]


def test_running_out_of_memory_shrinks_the_batch_and_changes_no_answer(monkeypatch):
    real = packing.next_token_logits

    def scarce(model, ids, positions, cache, wanted):
        if len(cache.lengths) > 3:
            raise torch.OutOfMemoryError
        return real(model, ids, positions, cache, wanted)

    monkeypatch.setattr(packing, "next_token_logits", scarce)
    assert max(assert_as_plain("llama", 0)) <= 3
