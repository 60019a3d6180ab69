"""A source's `names` stand for the header that its table lacks."""

import openpyxl
import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.prompts import read_prompt_rows
from runner.errors import UserError
from runner.scoring.sets import held_out_sets

from support.data_files import contents, read
from support.scans import scan_of

pytestmark = pytest.mark.usefixtures("here")
COLUMNS = {"prompt": "text", "completion": "label"}
NAMES = ["label", "text"]
ROWS = [["Why, then?", "question"], ["So.", "7"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'question,"Why, then?"\n7,So.\n'),
        ("a.csv", 'question, "Why, then?"\r\n\r\n7, So.'),
        ("a.csv", "\ufeffsep=;\nquestion;Why, then?;\n7;So.;\n"),
        ("a.tsv", "question\tWhy, then?\n7\tSo.\n"),
        ("a.txt", "question\tWhy, then?\n7\tSo.\n"),
        ("a.csv", 'Text,Label\n"Why, then?",question\nSo.,7\n'),
        ("a.jsonl", '["question", "Why, then?"]\n[7, "So."]\n'),
    ],
)
def test_the_first_row_is_data_unless_it_names_the_columns(name, text):
    assert contents(read(name, text, names=NAMES, columns=COLUMNS)) == ROWS


def test_spaces_after_most_separators_are_skipped():
    rows = read("a.csv", 'a, b\nc,"d, e"\nf, g\n', names=NAMES, columns=COLUMNS)
    assert [texts[0] for texts in contents(rows)] == ["b", "d, e", "g"]


def test_a_sheet_without_a_header():
    book = openpyxl.Workbook()
    for text, label in ROWS:
        book.active.append([label, text])
    book.save("a.xlsx")
    assert contents(read_rows(Source(path="a.xlsx", names=NAMES, columns=COLUMNS))) == ROWS


def test_names_that_do_not_fit_the_table_are_refused():
    with pytest.raises(UserError, match=r"a.csv:1 has 3 cells and no header, but `names` lists 2"):
        read("a.csv", "a,b,c\nd,e,f\n", names=NAMES, columns=COLUMNS)
    rows = read("a.csv", "a,b\nc,d\ne,f,g\n", names=NAMES, columns=COLUMNS)
    assert (rows[2].source, "3 cells and `names` has 2" in rows[2].reason) == ("a.csv:3", True)


@pytest.mark.parametrize("text", ["x\tNew?\n", "id,text,label\n1,New?,x\n"])
def test_held_out_tables_and_prompt_files_take_the_training_names(here, text):
    (here / "train.tsv").write_text("a\tb\nc\td\n")
    (here / "test.csv").write_text(text)
    train = {"path": "train.tsv", "names": NAMES}
    scan = scan_of([], train=train, eval="test.csv", columns=COLUMNS)
    assert contents(row for _, row, is_held_out in scan.rows() if is_held_out) == [["New?", "x"]]
    assert contents(held_out_sets(scan.recipe)[0].rows()) == [["New?", "x"]]
    assert read_prompt_rows(here / "test.csv", COLUMNS, names=NAMES)[0][1].text == "New?"


def test_a_prompt_file_may_lack_the_column_of_answers(here):
    (here / "a.csv").write_text("One?\nTwo?\nThree, then?\n")
    rows = read_prompt_rows(here / "a.csv", COLUMNS | {"prompt": "Q: {text}"}, names=NAMES)
    assert [prompt.text for _, prompt in rows] == ["Q: One?", "Q: Two?", "Q: Three, then?"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,id\n"hi, there",1\n"buy, now",2\n'),
        ("a.csv", 'id,Text\n1,"hi, there"\n2,"buy, now"\n'),
        ("a.tsv", "hi, there\nbuy, now\n"),
    ],
)
def test_the_training_names_yield_to_a_prompt_file_of_another_shape(here, name, text):
    (here / name).write_text(text)
    rows = read_prompt_rows(here / name, COLUMNS, names=NAMES)
    assert [prompt.text for _, prompt in rows] == ["hi, there", "buy, now"]
