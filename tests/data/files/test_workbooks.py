"""Excel workbooks: their cells, the choice of a sheet, and the size limits."""

import datetime
import json
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.prompts import read_prompt_rows
from runner.errors import UserError
from runner.series.reader import read_series

from support.data_files import ROWS, read_as_dicts

FRAME = pd.DataFrame(ROWS)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_reads_as_its_cells_show(here):
    values = ["two\nlines_x000D_\n", 7, 0.1 + 0.2, 12.0, True, datetime.date(2025, 1, 31), "NA"]
    rows = [["Tickets"], [], [None, "Prompt", "Completion"], *([None, "q", x] for x in values)]
    book = workbook(cover=[["Exported today"]], first=rows, second=[list(ROWS[0]), ["a", "b"]])
    book["first"]["C5"].number_format = "000"
    book.save("b.xlsx")
    notes = []
    found = [row["completion"] for row in read_as_dicts("b.xlsx", notes)]
    assert found == ["two\nlines\n", "007", "0.3", "12", "TRUE", "2025-01-31", "NA"]
    assert "only the sheet 'first' is read, and not 'second'" in notes[0]
    assert [row.source for row in read_rows(Source(path="b.xlsx"))][1] == "b.xlsx:5"
    assert read_as_dicts("b.xlsx", subset="second") == [{"prompt": "a", "completion": "b"}]
    assert len(read_prompt_rows(Path("b.xlsx"), {})) == len(values)
    with pytest.raises(UserError, match="Did you mean second"):
        read_as_dicts("b.xlsx", subset="secnd")
    days = [[datetime.date(2025, 1, day), day / 2] for day in (4, 2, 1)]
    workbook(first=[["date", "sales"], *days]).save("s.xlsx")
    assert str(next(read_series(Source(path="s.xlsx"))).values) == "[0.5, 1.0, nan, 2.0]"


def test_a_workbook_past_a_limit_or_damaged_is_refused(here, monkeypatch):
    FRAME.to_excel("b.xlsx", index=False)
    monkeypatch.setattr("runner.data.files.workbooks.MAX_CELLS", 15)
    with pytest.raises(UserError, match="more than 15 cells"):
        read_as_dicts("b.xlsx")
    monkeypatch.setattr("runner.data.files.workbooks.MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile("b.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("more", bytes(10**6))
    with pytest.raises(UserError, match="unpacks to more than 1 MB"):
        read_as_dicts("b.xlsx")
    Path("b.xlsx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    with pytest.raises(UserError, match="If it has a password"):
        read_as_dicts("b.xlsx")


def test_empty_cells_count_towards_the_limit(here):
    book = workbook(first=[["prompt", "completion"], ["a", "b"]])
    book["first"]["XFD400"] = "far"
    book.save("far.xlsx")
    Path("sparse.json").write_text(json.dumps({f"c{n}": {n: "a"} for n in range(2300)}))
    for name in ("far.xlsx", "sparse.json"):
        with pytest.raises(UserError, match="more than 5,000,000 cells"):
            read_as_dicts(name)
