"""The file readers know nothing of rows or series, which are built on top of them."""

import re

from support.paths import ROOT


def test_file_readers_import_no_other_part_of_data_or_series():
    for file in (ROOT / "runner/data/files").glob("*.py"):
        imports = re.findall(r"^\s*(?:from|import) (runner[\w.]*)", file.read_text(), re.MULTILINE)
        for module in imports:
            if module.startswith(("runner.data", "runner.series")):
                assert module.startswith("runner.data.files"), f"{file} imports {module}"
