"""Which tokens are trained."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data, Hardware
from runner.data.encoder import Encoder
from runner.data.files.records import BadRow
from runner.data.length_limits import Fitter, LengthLimits
from runner.data.rows.row import Prompt, Row
from runner.data.templates import choose_template
from runner.generation.generator import Generator
from runner.model.loader import LoadedModel
from runner.runs.summary import DataCounts

from support import families, tiny

LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ ' ' ~ m.content | trim ~ ' ' ~ eos_token }}"
    "{% elif m.role == 'user' %}{{ bos_token ~ '[INST] ' ~ m.content | trim ~ ' [/INST]' }}"
    "{% else %}<<SYS>>{{ m.content }}<</SYS>>{% endif %}{% endfor %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}{{ '<|start_header_id|>' ~ m.role ~ "
    "'<|end_header_id|>\\n\\n' ~ m.content | trim ~ '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}"
    "{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{{ '<start_of_turn>' ~ m.role | replace('assistant', "
    "'model') ~ '\\n' ~ m.content | trim ~ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
MARKED = (
    "{% for m in messages %}{{ m.role ~ ':\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content ~ eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
# Template, whether it trims, and the stop token.
STYLES = {
    "chatml": ("chatml", False, "<|im_end|>"),
    "alpaca": ("alpaca", False, "</s>"),
    "llama2": (LLAMA2, True, " </s>"),
    "llama3": (LLAMA3, True, "<|eot_id|>"),
    "gemma": (GEMMA, True, "<end_of_turn>"),
    "generation markers": (MARKED, False, "</s>"),
    "placeholders": ("Q: {prompt}\nA:\n{response}", False, "</s>"),
}


def setup(template, loss_on="responses", tokenizer=None):
    tokenizer = tokenizer or tiny.tokenizer(adds_bos=True)
    _, tokenizer.chat_template = choose_template(tokenizer, template)
    return tokenizer, Encoder(tokenizer, Data(train="unused", loss_on=loss_on), 9999, True)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    if system:
        turns.insert(0, {"role": "system", "content": system})
    return Row("here", "messages", messages=turns)


def only(encoder, row):
    (example,) = encoder.encode([row])[0].examples
    return example


def trained(tokenizer, encoded):
    return [tokenizer.decode(encoded.ids[start:end]) for start, end in encoded.trained]


SETUPS = {name: setup(style[0]) for name, style in STYLES.items()}
PIECES = [
    *tiny.WORDS,
    " ",
    " ",
    "\n",
    "å",
    "🦊",
    "assistant\n",
    "### Response:\n",
    "[/INST]",
    "{{ x }}",
]
contents = st.lists(st.sampled_from([*PIECES, "<|im_start|>"]), min_size=1, max_size=8).map("".join)
exchanges = st.lists(st.tuples(*[contents.filter(str.strip)] * 2), min_size=1, max_size=4)


@pytest.mark.parametrize("style", STYLES)
@given(exchanges, st.none() | contents)
def test_exactly_the_answers_and_their_stop_tokens_are_trained(style, exchanges, system):
    (tokenizer, encoder), (_, trims, stop_token) = SETUPS[style], STYLES[style]
    row = chat(*(turn for exchange in exchanges for turn in exchange), system=system)
    encoded = only(encoder, row)
    assert encoded.ids == tokenizer.apply_chat_template(row.messages)["input_ids"]
    found = trained(tokenizer, encoded)
    if style == "llama2":  # The template's space comes after the prompt.
        found = [each.removeprefix(" ") for each in found]
    assert found == [(answer.strip() if trims else answer) + stop_token for _, answer in exchanges]


@pytest.mark.parametrize(("question", "answer"), [("the ", "red"), ("a\n\n", "b"), ("the fo", "x")])
def test_an_answer_never_changes_the_tokens_of_its_prompt(question, answer):
    tokenizer, encoder = setup("plain", tokenizer=families.tokenizer_for(""))
    served = tokenizer(question).input_ids
    assert tokenizer(question + answer).input_ids[: len(served)] != served
    encoded = only(encoder, chat(question, answer))
    assert encoded.ids[: encoded.trained[0][0]] == served
    assert trained(tokenizer, encoded) == [f"{answer}</s>"]


def test_a_sentencepiece_style_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([" ".join(tiny.WORDS), "[INST] [/INST]"], trainer)
    pieces = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer, encoder = setup(LLAMA2, tokenizer=pieces)
    encoded = only(encoder, chat("red fox", "red fox", "owl", "the owl"))
    assert trained(tokenizer, encoded) == ["red fox </s>", "the owl </s>"]


@pytest.mark.parametrize("template", [LLAMA3, "alpaca", MARKED])
def test_one_bos_in_training_and_in_generation(template):
    tokenizer, encoder = setup(template)
    row = chat("fox", "owl")
    prompt = Generator(
        LoadedModel(tiny.new_model("llama"), tokenizer, Hardware(device="cpu"), chat=True)
    ).encode(Prompt.of("fox"))
    for ids in (only(encoder, row).ids, prompt):
        assert (ids[0], ids.count(0)) == (0, 1)


@pytest.mark.parametrize("text", ["fox", "<s>fox</s>"])
def test_text_has_one_bos_and_one_eos(text):
    tokenizer, encoder = setup("alpaca")
    assert trained(tokenizer, only(encoder, Row("here", "text", text))) == ["<s>fox</s>"]


def test_a_template_without_a_stop_token_gets_eos():
    tokenizer, encoder = setup(
        "{% for m in messages %}{{ m.role ~ '\\n' ~ m.content ~ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
    )
    assert trained(tokenizer, only(encoder, chat("fox", "owl"))) == ["owl</s>"]


def test_loss_on_all_trains_the_prompt_too():
    tokenizer, encoder = setup("plain", loss_on="all")
    assert trained(tokenizer, only(encoder, chat("fox ", "owl"))) == ["<s>fox owl</s>"]


def test_tool_calls_are_trained_and_their_results_are_not():
    row = chat("weather?", "", "unused", "sunny")
    row.messages[1]["tool_calls"] = [{"function": {"name": "look_up", "arguments": {"day": 1}}}]
    row.messages[2] = {"role": "tool", "content": "21 degrees"}
    tokenizer, encoder = setup("chatml")
    call = '<tool_call>{"name": "look_up", "arguments": {"day": 1}}</tool_call>'
    assert trained(tokenizer, only(encoder, row)) == [f"{call}<|im_end|>", "sunny<|im_end|>"]
    assert setup(LLAMA3)[1].encode([row]) == [
        BadRow("here", "the chat template does not show tool calls; data.template=chatml does")
    ]


def fit(row, max_length, **settings):
    tokenizer, encoder = setup("chatml")
    counts = DataCounts(max_length=max_length)
    data = Data(train="unused", max_length=max_length, **settings)
    fitter = Fitter(data, LengthLimits(max_length, max_length), counts)
    whole = only(encoder, row)
    return tokenizer, whole, fitter.fit(whole) + fitter.close_block(), counts


def test_a_cut_answer_keeps_its_template_and_gets_no_stop_token():
    tokenizer, whole, (cut,), counts = fit(chat("fox " * 10, "the" + " owl" * 30), 40)
    assert (cut.ids, counts.rows_cut) == (whole.ids[:40], 1)
    assert tokenizer.decode(cut.ids[: cut.trained[0][0]]).endswith("<|im_start|>assistant\n")
    assert trained(tokenizer, cut)[0].endswith(" owl")


def test_a_prompt_that_fills_the_row_is_dropped_and_counted():
    _, _, rows, counts = fit(chat("fox " * 40, "owl"), 8)
    assert (rows, counts.rows_dropped_too_long) == ([], 1)


@given(st.integers(1, 40), st.integers(2, 12))
def test_splitting_predicts_every_token_once(words, max_length):
    _, whole, rows, _ = fit(Row("here", "text", " fox" * words), max_length, too_long="split")
    assert [token for row in rows for token in row.ids[1:]] == whole.ids[1:]
    assert max(len(row.ids) for row in rows) <= max_length
