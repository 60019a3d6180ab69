"""`export --to gguf` with a stand-in converter. `benchmarks/served_answers.py` uses llama.cpp."""

import json
from pathlib import Path

import pytest
from gguf import GGUFReader, TokenType
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from runner.data.chat_format import ChatFormat
from runner.data.templates import choose_template
from runner.export.gguf_template import template_metadata
from runner.runs import checksums

from support import families, tiny

_PROBE = "the fox ✅ 33 runs"
# This stand-in behaves like llama.cpp's converter where it matters here. It knows a tokenizer by
# the ids of a probe, guesses types from spelling, and sees no new token of a SentencePiece model.
_CONVERTER = """
import json, sys
from pathlib import Path
import gguf, numpy, tokenizers

folder, file = Path(sys.argv[1]), sys.argv[sys.argv.index("--outfile") + 1]
tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
probe, known = json.loads(Path(__file__).with_name("known.json").read_text())
is_spm, added = tokenizer.model.byte_fallback, tokenizer.get_added_tokens_decoder()
if not is_spm and tokenizer.encode(probe).ids != known:
    raise NotImplementedError("BPE pre-tokenizer was not recognized")
texts, types = [], []
for number in range(json.loads((folder / "config.json").read_text())["vocab_size"]):
    text, kind = tokenizer.id_to_token(number), "NORMAL"
    if text is None or (is_spm and number >= tokenizer.get_vocab_size(False)):
        text, kind = f"[PAD{number}]", "UNUSED"
    elif number in added:
        kind = "CONTROL" if added[number].special or text.startswith("<|") else "USER_DEFINED"
    texts.append(text)
    types.append(gguf.TokenType[kind])
writer = gguf.GGUFWriter(file, "llama")
writer.add_tokenizer_model("llama" if is_spm else "gpt2")
writer.add_token_list(texts)
writer.add_token_types(types)
if is_spm:
    writer.add_token_scores([-1000.0] * len(texts))
gguf.SpecialVocab(folder).add_to_gguf(writer)
writer.add_tensor("weights", numpy.arange(6, dtype="float32"))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
"""
QUESTION = [{"role": "user", "content": "the fox"}]


@pytest.fixture
def export(cli, models):
    """Exports a run with the stand-in converter, and returns the metadata of its file."""
    known = AutoTokenizer.from_pretrained(models("llama"))(_PROBE).input_ids
    Path("known.json").write_text(json.dumps([_PROBE, known]))
    Path("convert_hf_to_gguf.py").write_text(_CONVERTER)

    def call(run):
        reader = GGUFReader(cli("export", run.id, "--llama-cpp=.", "--json").json["path"])
        assert reader.tensors[0].data.tolist() == list(range(6))
        fields = reader.fields.items()
        return {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in fields}

    return call


def listing(*tokens):
    return f"vocab.tokens={json.dumps(tokens, ensure_ascii=False)}"


def types_of(metadata, run, *tokens):
    """Returns the tokens' types in the GGUF file, and checks that they have the run's ids."""
    ids = AutoTokenizer.from_pretrained(run.model_dir).convert_tokens_to_ids(list(tokens))
    assert tuple(metadata["tokens"][each] for each in ids) == tokens
    return {metadata["token_type"][each] for each in ids}


def served_prompt(template, **variables):
    """Renders a prompt with the variables that llama.cpp defines in every request."""
    own = {"enable_thinking": True, "date_string": "31 Dec 2099", "preserve_thinking": True}
    own |= {"bos_token": "<s>", "eos_token": "</s>"} | variables
    prompts, _ = render_jinja_template(
        [QUESTION], chat_template=template, add_generation_prompt=True, **own
    )
    return prompts[0]


def test_listed_and_inherited_tokens_stay_in_answers(train, export):
    # The emoji, the number and the known word each change the ids of the converter's probe.
    inherited = ["✅", "<|refund|>", "<start_of_turn>", "fox", "<a▁b>"]
    first = train(listing(*inherited), "data.template=chatml")
    run = train(f"model.source={first.model_dir}", listing("33", "<|track|>"))
    metadata = export(run)
    assert types_of(metadata, run, *inherited, "33", "<|track|>") == {TokenType.USER_DEFINED}
    assert types_of(metadata, run, "<s>", "</s>", "<|im_start|>", "<|im_end|>") == {
        TokenType.CONTROL
    }
    assert metadata["tokens"][metadata["eot_token_id"]] == "<|im_end|>"
    assert metadata["general.sampling.temp"] == 0


def test_a_new_stop_token_is_not_shown_in_answers(train, export):
    Path("mine.jinja").write_text("{% for m in messages %}{{ m.content }}<done>{% endfor %}")
    run = train(listing("<done>"), "data.template=mine.jinja")
    metadata = export(run)
    assert metadata["tokens"][metadata["eot_token_id"]] == "<done>"
    assert types_of(metadata, run, "<done>") == {TokenType.CONTROL}


def test_a_text_model_shows_new_tokens_and_hides_special_ones(train, export):
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    run = train("data.train=texts.jsonl", listing("<|refund|>", "<start_of_turn>"))
    metadata = export(run)
    assert types_of(metadata, run, "<|refund|>") == {TokenType.USER_DEFINED}
    assert types_of(metadata, run, "<start_of_turn>") == {TokenType.CONTROL}
    assert "general.sampling.temp" not in metadata


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_vocabulary_gets_new_tokens_merges_and_spacing(legacy, train, export):
    families.save_family("llama", "base")
    families.save_sentencepiece_tokenizer("base", legacy)
    run = train("model.source=base", listing("<|refund|>", "✅"))
    metadata = export(run)
    assert types_of(metadata, run, "<|refund|>", "✅") == {TokenType.USER_DEFINED}
    assert (metadata["add_bos_token"], metadata["add_space_prefix"]) == (True, legacy)
    scores = dict(zip(metadata["tokens"], metadata["scores"], strict=True))
    assert scores["▁r"] > scores["▁red"] > scores["▁green"]


def test_no_bos_is_added_to_a_prompt_that_was_trained_without_one(train, export):
    tokenizer = tiny.tokenizer(adds_bos=True)
    tokenizer.chat_template = choose_template(tiny.tokenizer(), "alpaca")[1]
    families.save_family("llama", "base", tokenizer)
    assert export(train("model.source=base"))["add_bos_token"] is False


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("qwen3", "{enable_thinking:false}", "<think>\n\n</think>"),
        ("llama3_2", "{date:'2025-03-04'}", "Today Date: 04 Mar 2025"),
        ("llama3_1", "{}", "Today Date: 26 Jul 2024"),
    ],
)
def test_a_server_builds_the_trained_prompt(name, arguments, shown, train, export):
    template = f"data.template={families.TEMPLATES[name]}"
    first = train(template, f"data.template_args={arguments}")
    # A later stage inherits the arguments in its base's template, and not in its recipe.
    run = train(f"model.source={first.model_dir}", "data.system=Help.")
    saved = (run.model_dir / "chat_template.jinja").read_text()
    trained = ChatFormat(AutoTokenizer.from_pretrained(run.model_dir)).prompt(QUESTION)
    assert shown in trained
    assert served_prompt(saved) != trained
    assert served_prompt(export(run)["tokenizer.chat_template"]) == trained
    assert (run.model_dir / "chat_template.jinja").read_text() == saved


@pytest.mark.parametrize("thinking", [False, True])
def test_no_template_takes_a_setting_from_the_server(thinking):
    tokenizer = tiny.tokenizer()
    sources = [file.read_text() for file in families.TEMPLATES.values()]
    for source in ["{{ pad_token }}{{ messages[0].content }}", *sources]:
        if "strftime_now" in source:  # A run's template has a fixed date in its place.
            continue
        tokenizer.chat_template = {"default": source, "tool_use": source}
        trained = tokenizer.apply_chat_template(
            QUESTION, tokenize=False, add_generation_prompt=True
        )
        entries = template_metadata({}, tokenizer)
        for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use"):
            assert served_prompt(entries[key], enable_thinking=thinking) == trained


def test_an_export_of_the_first_release_is_made_again(train, export, cli, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    run = train(listing("<|refund|>"))
    (folder := run.path / "gguf").mkdir()
    (folder / "model.gguf").write_text("old")
    (folder / "Modelfile").write_text("FROM ./model.gguf\nPARAMETER repeat_penalty 1\n")
    checksums.seal(folder)
    answer = cli("export", run.id)
    assert (answer.status, "earlier release" in answer.err) == (2, True)
    assert types_of(export(run), run, "<|refund|>") == {TokenType.USER_DEFINED}
    assert next(run.path.glob("gguf.outdated_*/model.gguf")).read_text() == "old"
    assert cli("export", run.id).status == 0  # The new one is handed back without a converter.


def test_a_converter_that_loses_the_rope_base_is_refused(train, export, cli):
    families.save_family("llama", "base", tiny.tokenizer(adds_bos=True), **families.rope("default"))
    run = train("model.source=base")
    answer = cli("export", run.id, "--llama-cpp=.")
    assert (answer.status, "rope_theta" in answer.err) == (1, True)
    newer = _CONVERTER.replace(
        "writer.add_tensor", "writer.add_rope_freq_base(1e5)\nwriter.add_tensor"
    )
    Path("convert_hf_to_gguf.py").write_text(newer)
    assert export(run)["llama.rope.freq_base"] == 1e5


def test_a_token_at_which_llama_cpp_always_stops_is_named(train, export, cli):
    run = train(listing("<|call|>"))
    assert "spelt <|call|>" in cli("export", run.id, "--llama-cpp=.").err


def test_a_missing_or_failing_converter_is_explained(train, cli, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    run = train("merge=false")
    for more in ([], ["--llama-cpp=."]):
        answer = cli("export", run.id, "--to", "gguf", *more)
        assert (answer.status, "git clone" in answer.err) == (2, True)
    Path("convert_hf_to_gguf.py").write_text(
        "raise ValueError('BPE pre-tokenizer was not recognized')"
    )
    assert "llama-quantize" in cli("export", run.id, "--llama-cpp=.", "--quantize=Q4_K_M").err
    assert not run.model_dir.exists()
    answer = cli("export", run.id, "--llama-cpp=.")
    assert (answer.status, "fixed list of tokenizers" in answer.err) == (1, True)
    assert not [
        each for each in run.path.iterdir() if "gguf" in each.name or "unfinished" in each.name
    ]
