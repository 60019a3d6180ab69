"""The batched generator, against plain transformers on one row at a time."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from runner.config.schema import Data, Hardware
from runner.data.rows.row import Prompt
from runner.data.templates import set_template
from runner.generation import decoder
from runner.generation.answer_cache import AnswerCache
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.model import packing
from runner.model.cpu.fused_lora import use_fused_layers
from runner.model.loader import LoadedModel

from support import families, tiny
from support.family_checks import EVERY

CPU = Hardware(device="cpu", precision="fp32")
PADDED = Hardware(device="cpu", precision="fp32", padded=True)
START = [*range(20, 31)]
PROMPTS = [[*START, *range(40 + n, 40 + 2 * n)] for n in (9, 1, 0, 4, 4, 14, 2)] + [
    [*START, 7, 9, 8, 6]
]
LABELS = ["red", "red fox", "red fox runs", "owl", "007", "größe"]


def generator_for(model, hardware=CPU, choices=()):
    tokenizer = tiny.tokenizer()
    if choices:
        set_template(tokenizer, Data(train="unread.jsonl", template="chatml"))
    return Generator(LoadedModel(model.eval(), tokenizer, hardware, bool(choices)), choices)


def plainly(model, prompt, length, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_greedy_as_plain(model, hardware=CPU):
    # A token that some rows write early becomes the stop, so that rows end at different times.
    model.eval().generation_config.eos_token_id = [1, plainly(model, PROMPTS[1], 3)[-1]]
    expected = [plainly(model, prompt, 10) for prompt in PROMPTS]
    assert list(generator_for(model, hardware).tokens(PROMPTS, Sampling(10, 0))) == expected


@pytest.mark.parametrize("hardware", [CPU, PADDED], ids=["packed", "padded"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2", "granite", "lfm2", "mamba"])
def test_greedy_answers_are_those_of_plain_transformers(kind, hardware):
    assert_greedy_as_plain(tiny.new_model(kind), hardware)


@pytest.mark.parametrize(("kind", "layer"), [("gpt2", "c_attn"), ("qwen2", "v_proj")])
def test_fused_lora_answers_as_it_does_one_row_at_a_time(kind, layer):
    config, base = LoraConfig(target_modules=[layer], init_lora_weights=False), tiny.new_model(kind)
    for name, weight in base.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * name.endswith("bias")
    use_fused_layers(config)
    model = get_peft_model(base, config).eval()
    expected = [plainly(model, prompt, 10) for prompt in PROMPTS]
    assert list(generator_for(model).tokens(PROMPTS, Sampling(10, 0))) == expected


@pytest.mark.parametrize("family", EVERY)
def test_every_family_answers_as_plain_transformers(family, tmp_path):
    folder = families.save_family(family, tmp_path / "base")
    auto = families.auto_class(family)
    assert_greedy_as_plain(auto.from_pretrained(folder, attn_implementation="eager"))


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_it_answers_on_a_gpu(padded):
    hardware = Hardware(device="cuda", precision="fp32", padded=padded)
    assert_greedy_as_plain(tiny.new_model("mistral").cuda(), hardware)


def test_the_repetition_penalty_is_that_of_transformers():
    model = tiny.new_model("llama").eval()
    found = generator_for(model).tokens(PROMPTS, Sampling(8, 0, repetition_penalty=1.7))
    assert list(found) == [plainly(model, each, 8, repetition_penalty=1.7) for each in PROMPTS]


@pytest.fixture(scope="module")
def llama():
    return tiny.new_model("untied").eval()


@settings(max_examples=15)
@given(
    order=st.permutations(range(8)),
    rows=st.integers(1, 8),
    tokens=st.integers(1, 40),
    padded=st.booleans(),
)
def test_batching_does_not_change_what_is_sampled(llama, order, rows, tokens, padded):
    sampling, prompts = Sampling(6, temperature=1, top_p=0.9, seed=3), [PROMPTS[n] for n in order]
    expected = zip(PROMPTS, generator_for(llama).tokens(PROMPTS, sampling), strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(decoder.MOST_ROWS, "cpu", rows)
        patch.setitem(decoder._TOKENS_PER_PASS, "cpu", tokens)
        found = generator_for(llama, PADDED if padded else CPU).tokens(prompts, sampling)
        assert sorted(zip(prompts, found, strict=True)) == sorted(expected)


def test_samples_follow_the_models_own_chances(llama):
    drawn = generator_for(llama).tokens([START] * 2000, Sampling(1, temperature=0.2, top_k=4))
    logits, tokens = llama(torch.tensor([START])).logits[0, -1].topk(4)
    expected = dict(zip(tokens.tolist(), (logits / 0.2).softmax(0).tolist(), strict=True))
    shares = {token: times / 2000 for (token,), times in Counter(map(tuple, drawn)).items()}
    assert shares == pytest.approx(expected, abs=0.03)


def watch_forward_calls(monkeypatch, fail_above=10**9):
    sizes, real = [], packing.next_token_logits

    def counted(model, ids, positions, cache, wanted):
        if len(cache.lengths) > fail_above and len(sizes) > 3:
            raise torch.OutOfMemoryError
        sizes.append(len(ids))
        return real(model, ids, positions, cache, wanted)

    monkeypatch.setattr(packing, "next_token_logits", counted)
    return sizes


def test_shared_tokens_are_computed_once_and_ended_rows_leave(monkeypatch):
    model = tiny.new_model("untied").eval()
    prompts = [PROMPTS[0], PROMPTS[0], [*START, *range(200, 214)]]
    model.generation_config.eos_token_id = plainly(model, prompts[2], 2)[-1]
    sizes = watch_forward_calls(monkeypatch)
    written = list(generator_for(model).tokens(prompts, Sampling(7, 0)))
    assert list(map(len, written)) == [7, 7, 2]
    assert sizes == [len(START), 8 + 13, 3, 3, 2, 2, 2, 2, 2]


def test_running_out_of_memory_makes_the_batch_smaller(llama, monkeypatch):
    sampling = Sampling(6, temperature=1)
    expected = list(generator_for(llama).tokens(PROMPTS, sampling))
    watch_forward_calls(monkeypatch, fail_above=2)
    assert list(generator_for(llama).tokens(PROMPTS, sampling)) == expected


def test_rows_near_the_end_of_a_table_of_positions_stop_there():
    model, prompts = tiny.new_model("gpt2").eval(), [[5] * 254, [6] * 3]
    for hardware in (CPU, PADDED):
        found = generator_for(model, hardware).tokens(prompts, Sampling(5, 0))
        assert list(found) == [plainly(model, prompts[0], 2), plainly(model, prompts[1], 5)]


@pytest.mark.parametrize("hardware", [CPU, PADDED], ids=["packed", "padded"])
def test_choices_are_as_transformers_restricts_them(llama, hardware):
    generator = generator_for(llama, hardware, LABELS)
    tokenizer, prompts = generator.tokenizer, [Prompt.of(word) for word in tiny.WORDS]
    paths = [tokenizer(f"{label}<|im_end|>").input_ids for label in LABELS]
    for prompt, reply in zip(prompts, generator.answers(prompts, Sampling()), strict=True):
        start = len(ids := generator.encode(prompt))

        def allowed(batch, so_far, start=start):
            written = so_far[start:].tolist()
            return [path[len(written)] for path in paths if path[: len(written)] == written]

        expected = plainly(
            llama, ids, 20, prefix_allowed_tokens_fn=allowed, eos_token_id=paths[0][-1]
        )
        assert reply.text == tokenizer.decode(expected[:-1])
    drawn = generator.answers(prompts[:1] * 200, Sampling(temperature=5))
    assert {reply.text for reply in drawn} == set(LABELS)


def test_a_stopped_job_goes_on_with_the_same_answers(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("runner.generation.generator._ROWS_AT_A_TIME", 4)
    sampling, answer_cache = Sampling(5, temperature=1), AnswerCache("Job", tmp_path, "llama")
    expected = list(generator_for(llama).tokens(PROMPTS, sampling))
    job = generator_for(llama).tokens(PROMPTS, sampling, answer_cache)
    next(job)
    job.close()
    (file,) = tmp_path.glob("[!.]*")
    file.write_text(file.read_text() + '\n[[[5, [9, 9]]], "wrong checksum"]\n[[[6, [1')
    assert list(generator_for(llama).tokens(PROMPTS, sampling, answer_cache)) == expected
    assert "8 rows; 4 are kept" in capsys.readouterr().err
    sizes = watch_forward_calls(monkeypatch)
    assert list(generator_for(llama).tokens(PROMPTS, sampling, answer_cache)) == expected
    assert not sizes
    assert (
        list(generator_for(llama).tokens(PROMPTS, Sampling(5, 1, seed=1), answer_cache)) != expected
    )
