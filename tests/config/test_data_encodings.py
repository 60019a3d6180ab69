"""Text encodings of data files are detected, or named by the user."""

import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.text import read_text
from runner.errors import UserError

from support import tiny
from support.data_files import jsonl, read


def test_a_damaged_line_does_not_turn_utf8_into_windows_1252(here, tmp_path):
    content = '{"text": "café"}\n'.encode() + b'{"text": "\xff\xfe\xe9 \xe9"}\n'
    good, bad = read("a.jsonl", content)
    assert (good.text, bad.source) == ("café", "a.jsonl:2")
    assert "encoding" in bad.reason
    with pytest.raises(UserError, match=r"a\.jsonl:2 .* utf-8"):
        read_text(tmp_path / "a.jsonl")


def test_an_encoding_is_detected_far_into_a_file_or_named(here):
    late = jsonl({"text": "x" * 3_000_000}, {"text": "café"})
    assert read("a.jsonl", late.encode("cp1252"))[1].text == "café"
    assert read("a.txt", "привет".encode("cp1251"), encoding="cp1251")[0].text == "привет"


def test_utf16_is_read_wherever_the_sample_ends(here):
    for start in range(4088, 4098):
        text = "word " * (start // 5) + "x" * (start % 5) + "😀😀 and more"
        assert read("a.txt", text.encode("utf-16"))[0].text == text


@given(
    st.lists(st.sampled_from(["café", "“ok”", "—", "€5", "Größe", "20 °C", "a", "12,"]), min_size=3)
)
def test_western_text_is_read_as_it_was_saved(tmp_path_factory, words):
    text, file = "Note: " + " ".join(words), tmp_path_factory.mktemp("text") / "a.txt"
    for encoding in ("utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert read(file, text.encode(encoding))[0].text == text


@pytest.mark.slow
def test_a_guess_is_named_with_its_key_also_from_the_cache(cli, basics):
    Path("a.csv").write_bytes("text\nprzesyłka doszła\nnie ma\n".encode("cp1250"))
    command = [sys.executable, "-m", "runner", "preview", *basics, "data.train=a.csv"]
    for _ in "ab":
        warned = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert (
            len(re.findall(r"a\.csv is not UTF-8, and is read as cp1252.*`encoding`", warned)) == 1
        )
    told = cli("preview", *basics, "data.train={path:a.csv,encoding:cp1250}", "data.holdout=0")
    assert ("przesyłka" in told.out, "UTF-8" in told.err) == (True, False)


def test_an_assumed_encoding_is_named_with_its_key(cli, basics):
    Path("pl.csv").write_text("question,answer\ngdzie jest przesyłka,jutro dotrze\n", "cp1250")
    answer = cli("preview", *basics, "data.train=pl.csv")
    assert "is read as cp1252" in answer.err
    assert "encoding:cp1250" in answer.err
    assert "przesyłka" in cli("preview", *basics, "data.train={path:pl.csv,encoding:cp1250}").out


@pytest.mark.parametrize("word", ["café", "한글", "Tiếng"])
def test_split_accents_are_kept_and_named(cli, basics, word):
    def preview(text):
        rows = [{"prompt": "a", "completion": "b"}, *[{"prompt": "c", "completion": text}] * 2]
        tiny.write_rows("rows.jsonl", rows)
        own = [f"data.system='{text}'", f"samples.prompts=['{text}']", f"data.choices=[b,'{text}']"]
        return cli("preview", *basics, "data.train=rows.jsonl", "data.holdout=0", *own)

    assert "NFD" not in preview(word).err
    answer = preview(split := unicodedata.normalize("NFD", word))
    assert split in answer.out
    places = re.findall(r"([\w.:]+): accents are stored apart", answer.err)
    assert sorted(places) == ["data.choices", "data.system", "rows.jsonl:2", "samples.prompts"]
