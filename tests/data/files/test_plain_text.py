"""Plain text files are split into rows, and no text is lost."""

from hypothesis import given
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.data.rows.builder import read_rows

from support.data_files import read


def test_long_plain_text_is_cut_at_blank_lines_and_loses_nothing(here):
    text = ("word " * 300 + "\n\n") * 5
    rows = read("a.md", text)
    assert [row.source for row in rows] == ["a.md:1", "a.md:5", "a.md:9"]
    assert "".join(row.text for row in rows) == text


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "ab ", "a. ", "ab\n", "\n", "語"]), st.integers(1, 9000)),
        max_size=6,
    )
)
def test_text_without_blank_lines_becomes_many_rows_and_loses_nothing(tmp_path_factory, runs):
    text = "x" + "".join(piece * times for piece, times in runs)
    (file := tmp_path_factory.mktemp("text") / "a.txt").write_text(text, encoding="utf-8")
    rows = [row.text for row in read_rows(Source(path=str(file)))]
    assert "".join(rows).strip() == text.strip()
    assert max(len(row.strip()) for row in rows) <= 8000
