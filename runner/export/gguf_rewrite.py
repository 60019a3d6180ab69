"""Copies a GGUF file with some of its metadata changed.

    python -P gguf_rewrite.py SOURCE TARGET CHANGES.json

It runs as a script in a process of its own, with the `gguf` package that came with the converter.
Without `-P`, Python would import the `gguf.py` beside this file in place of that package.
"""

import json
import sys
from pathlib import Path
from typing import Any


def rewrite(source: Path, target: Path, changes: dict[str, Any]) -> None:
    from gguf import GGUFReader, GGUFValueType, GGUFWriter
    from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

    types = {
        bool: GGUFValueType.BOOL,
        int: GGUFValueType.UINT32,
        float: GGUFValueType.FLOAT32,
        str: GGUFValueType.STRING,
        list: GGUFValueType.ARRAY,
    }
    reader = GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = GGUFWriter(target, architecture, endianess=reader.endianess)
    writer.data_alignment = reader.alignment
    details = {key: MetadataDetails(types[type(value)], value) for key, value in changes.items()}
    copy_with_new_metadata(reader, writer, details, [])


if __name__ == "__main__":
    source, target, changes = map(Path, sys.argv[1:])
    rewrite(source, target, json.loads(changes.read_bytes()))
