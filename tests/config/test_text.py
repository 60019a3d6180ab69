"""Text that charset-normalizer alone would misread is read as it was saved, or refused."""

import pytest

from runner.config.text import read_text
from runner.errors import UserError


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("20 °C 20 °C", "utf-8"),
        ("“ok” a", "cp1252"),
        ("x -", "utf-16-le"),
        ("x -", "utf-16-be"),
        ("猫", "utf-16"),
    ],
)
def test_short_text_is_read_as_it_was_saved(tmp_path, text, encoding):
    file = tmp_path / "a.txt"
    file.write_text(text, encoding)
    assert read_text(file) == text


def test_one_very_long_line_of_utf8_is_read_as_utf8(tmp_path):
    text = "这是一个问题" * 200_000
    file = tmp_path / "a.txt"
    file.write_text(text, "utf-8")
    assert read_text(file) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\nab\0c\0d\0\ne", r"a\.txt:2 holds a NUL byte"),
        (bytes(100), r"a\.txt:1 holds a NUL byte"),
        ("привет мир".encode("utf-16-le"), "`encoding`, such as utf-16-le"),
    ],
    ids=["stray", "only NULs", "unmarked UTF-16"],
)
def test_nul_bytes_are_refused_with_their_possible_causes(tmp_path, content, message):
    file = tmp_path / "a.txt"
    file.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(file)
