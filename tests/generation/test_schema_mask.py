"""Generation under `data.schema`, against the jsonschema library and the trained tokens."""

import json
import pickle
import random

import jsonschema
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data, Hardware
from runner.data.encoder import Encoder
from runner.data.renderer import Template
from runner.data.rows.row import Prompt, Row
from runner.data.schemas.json_schema import ALLOWS_REASONING, ALLOWS_TOOL_CALLS, answer_schema
from runner.data.templates import set_template
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.generation.sampling import SequenceState
from runner.generation.schema_mask import SchemaMask
from runner.model.loader import LoadedModel
from runner.model.tokenizer import stop_token_ids

from support import families, tiny
from support.chats import TOOLS, calls, says, user
from support.json_schemas import random_schema

CPU = Hardware(device="cpu", precision="fp32")
PROMPTS = [Prompt.of(" ".join(tiny.WORDS[:words])) for words in range(1, 7)]
ANIMAL = {
    "type": "object",
    "properties": {"note": {"type": "string", "maxLength": 12}, "legs": {"enum": [2, 4]}},
    "required": ["note", "legs"],
    "additionalProperties": False,
}


def schema_of(content):
    return answer_schema(json.dumps(content))


def chat_tokenizer(tokenizer=None, template="chatml"):
    tokenizer = tokenizer or tiny.tokenizer()
    set_template(tokenizer, Data(train="unread.jsonl", template=template))
    return tokenizer


def sentencepiece_tokenizer(byte_fallback=True):
    """As Llama 2's, it puts a space before the text that follows a special token."""
    pieces = ["<s>", "</s>", *tiny.MARKS, "▁", '{"', "▁{", '▁"', *map(chr, range(33, 127)), "\n"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256) if byte_fallback and byte > 126]
    merges = [("▁", "{"), ("{", '"'), ("▁", '"')]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(BPE(vocabulary, merges, byte_fallback=byte_fallback))
    if byte_fallback:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(pieces[: 2 + len(tiny.MARKS)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def generator_for(content, model=None, tokenizer=None, hardware=CPU):
    model = model or tiny.new_model("spare_rows")
    loaded = LoadedModel(model.eval(), tokenizer or chat_tokenizer(), hardware, True)
    return Generator(loaded, schema=schema_of(content))


def finished_answers(generator, sampling):
    prompts = list(map(generator.encode, PROMPTS))
    answers = zip(PROMPTS, prompts, generator.tokens(prompts, sampling), strict=True)
    return [generator.reply(*each).content for each in answers if generator.ended(each[2])]


def assert_all_valid(generator, sampling):
    answers = finished_answers(generator, sampling)
    assert len(answers) == len(PROMPTS)
    for answer in answers:
        jsonschema.validate(json.loads(answer), generator.schema.content)


def can_generate(schema, tokenizer, turn, tools=None):
    """Whether the mask allows each token that training gives the turn, up to its stop token."""
    encoder = Encoder(tokenizer, Data(train="unread.jsonl"), 10**6, True)
    (row,) = encoder.encode([Row("", "messages", messages=[user("owl"), turn], tools=tools)])
    (example,) = row.examples
    mask = SchemaMask(schema, tokenizer, stop_token_ids(tiny.new_model("gpt2"), tokenizer, True))
    sequence = SequenceState([], 10**6, np.random.default_rng(0))
    for token in example.ids[slice(*example.trained[0])]:
        logits = torch.zeros(1, len(tokenizer))
        mask([sequence], logits)
        if logits[0, token] == -torch.inf:
            return False
        sequence.add([token], ())
    return True


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(20))
def test_every_finished_answer_of_a_random_model_is_valid(seed):
    content, _ = random_schema(random.Random(seed))
    hardware = CPU.model_copy(update={"padded": bool(seed % 2)})
    answers = finished_answers(
        generator_for(content, hardware=hardware), Sampling(180, 1.0, top_k=0, seed=seed)
    )
    assert answers
    for answer in answers:
        jsonschema.validate(json.loads(answer), content)
        assert answer == answer.strip()
        assert "\n" not in answer


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_gives_the_answers_of_single_prompts(device, padded):
    hardware = Hardware(device=device, precision="fp32", padded=padded)
    generator = generator_for(ANIMAL, tiny.new_model("spare_rows").to(device), hardware=hardware)
    assert_all_valid(generator, Sampling(100, 0))
    sampling = Sampling(100, 0.9, top_p=0.9, repetition_penalty=1.2)
    together = list(generator.answers(PROMPTS[:3], sampling))
    for prompt, expected in zip(PROMPTS, together, strict=False):
        pieces = []
        assert generator.answer(prompt, sampling, pieces.append) == expected
        assert "".join(pieces) == expected.text


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_sentencepiece_tokens_are_read_with_their_spaces(byte_fallback):
    template = "{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"
    tokenizer = chat_tokenizer(sentencepiece_tokenizer(byte_fallback), template)
    model = tiny.new_model("untied")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert_all_valid(generator_for(ANIMAL, model, tokenizer), Sampling(100, 1.0))
    note = "é😀 fox" if byte_fallback else "a fox"
    assert can_generate(schema_of(ANIMAL), tokenizer, says(f'{{"note": "{note}", "legs": 4}}'))


def test_no_stop_token_ends_an_answer_early():
    model, tokenizer = tiny.new_model("untied"), chat_tokenizer()
    tokenizer.add_tokens(["a token that the model lacks"])
    # These stop tokens are ordinary text, which a string could otherwise hold.
    model.generation_config.eos_token_id = [1, *tokenizer.convert_tokens_to_ids([*"ABCDEFGH"]), 999]
    assert_all_valid(generator_for(ANIMAL, model, tokenizer), Sampling(100, 2.0, top_k=0))


@pytest.mark.parametrize("seed", range(8))
def test_the_trained_tokens_of_any_answer_can_be_generated(seed):
    content, sample = random_schema(random.Random(seed))
    schema, tokenizer = schema_of(content), chat_tokenizer()
    tokenizer.add_tokens(["<NAME>", "red fox"])
    for _ in range(3):
        answer = json.dumps(sample(), indent=1)
        assert can_generate(schema, tokenizer, says(schema.respell(answer)))
    assert not can_generate(schema, tokenizer, says(answer))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", families.TEMPLATES)
def test_a_turn_is_generated_as_its_template_trains_it(name, here):
    families.save_chat_model(families.TEMPLATES[name].read_text(), "base")
    tokenizer = chat_tokenizer(PreTrainedTokenizerFast.from_pretrained("base"), "auto")
    answer = '{"note": "fox", "legs": 4}'
    strict = schema_of(ANIMAL)
    free = strict.allowing([ALLOWS_REASONING, ALLOWS_TOOL_CALLS])
    assert can_generate(strict, tokenizer, says(answer))
    assert can_generate(free, tokenizer, says(answer))
    assert can_generate(free, tokenizer, says(answer, "It is {red}.\nSo: 4"))
    for wrong in (says("a fox"), says('{"note": "fox"}'), says('{"note": 4}', "hmm")):
        assert not can_generate(free, tokenizer, wrong)
    if Template(tokenizer).shows_calls:
        assert can_generate(free, tokenizer, calls("barn"), TOOLS)
        assert can_generate(free, tokenizer, calls("barn", "look"), TOOLS)
        assert not can_generate(strict, tokenizer, calls("barn"), TOOLS)


def test_an_answer_that_looks_like_a_tool_call_stays_an_answer(here):
    families.save_chat_model(families.TEMPLATES["llama3_1"].read_text(), "base")
    tokenizer = chat_tokenizer(PreTrainedTokenizerFast.from_pretrained("base"), "auto")
    answer = {"name": "seek", "parameters": {"place": "barn"}}
    generator = generator_for({"const": answer}, tokenizer=tokenizer)
    written = tokenizer(json.dumps(answer) + "<|eot_id|>", add_special_tokens=False).input_ids
    reply = generator.reply(PROMPTS[0], [], written)
    assert (json.loads(reply.content), reply.tool_calls) == (answer, [])


def test_saved_answers_are_not_reused_under_another_schema(tmp_path):
    cache = AnswerCache(folder=tmp_path)
    for word in ("fox", "owl"):
        (reply,) = generator_for({"const": word}).answers(PROMPTS[:1], Sampling(), cache)
        assert reply.text == f'"{word}"'


def test_a_schema_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(schema_of(ANIMAL))).content == ANIMAL


def test_an_answer_that_cannot_go_on_is_an_error():
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    generator = generator_for(endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    with pytest.raises(UserError, match=r"data\.schema: llguidance cannot continue an answer"):
        generator.answer(PROMPTS[0], Sampling())
