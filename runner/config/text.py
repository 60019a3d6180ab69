"""Decodes users' text files, however they were saved."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from runner.errors import UserError, first_line
from runner.system.console import warn_once

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Stands in for bytes that cannot be decoded, so that a reader can name the row and carry on.
# It is a lone surrogate, which no decoded text holds.
DAMAGED = "\udfff"
codecs.register_error("mark_damage", lambda error: (DAMAGED, error.end))

_PACKINGS: list[tuple[bytes, Any]] = [
    (rb"\x1f\x8b", gzip),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd),
    (rb"BZh[1-9]1AY&SY", bz2),
    (rb"\xfd7zXZ\0", lzma),
]
_BLOCK_BYTES, _SAMPLE_LINES = 1 << 20, 200
# Left to choose among all that it knows, the library misreads short files.
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_NARROW = ["cp1252"]


def read_text(path: Path) -> str:
    """A whole file, with `\\n` for every kind of line ending."""
    with open_text(path) as stream:
        text = stream.read()
    if (damage := text.find(DAMAGED)) >= 0:
        line = text.count("\n", 0, damage) + 1
        raise UserError(
            f"{path}:{line} holds bytes that are not valid {stream.encoding}. "
            "Retype that line and save the file as UTF-8."
        )
    return text


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """A stream without a byte-order mark, with `\\n` line endings and `DAMAGED` for bad bytes."""
    try:
        with path.open("rb") as file:
            packing = next((how for mark, how in _PACKINGS if re.match(mark, file.peek(10))), None)
            raw = packing.open(file) if packing else file
            if not encoding:
                name_guess(path, encoding := _guess_encoding(path, raw))
            raw.seek(0)
            try:
                stream = io.TextIOWrapper(raw, encoding, errors="mark_damage")
            except LookupError:
                raise UserError(f"{path}: `encoding` {encoding!r} is not known.") from None
            with stream:
                if stream.read(1) != "\ufeff":
                    stream.seek(0)
                yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError) as error:
        kind = getattr(packing, "__name__", "").rpartition(".")[2]
        raise UserError(
            f"{path} is a cut-off or damaged {kind} file: {first_line(error)}."
        ) from None
    except UnicodeError as error:
        raise UserError(f"{path} is not in `encoding` {encoding}: {first_line(error)}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _guess_encoding(path: Path, raw: io.BufferedIOBase) -> str:
    sample = raw.read(8192)
    # A byte-order mark, or the NULs of a first letter, leave one choice.
    marked = json.detect_encoding(sample)
    if marked.startswith("utf-8") and sample.count(0) in (1, 2):
        line = sample.count(b"\n", 0, sample.index(0)) + 1
        raise UserError(f"{path}:{line} holds a NUL byte, as only a binary file should. Remove it.")
    if not marked.startswith("utf-8") or b"\0" in sample:
        choices: list[str] = _WIDE if marked.startswith("utf-8") else [marked]
        while re.search(rb"(?s)[\xd8-\xdb].?\Z", sample[-2:]):  # Half of a surrogate pair.
            sample = sample[:-4]
    else:
        raw.seek(0)
        # Only lines beyond ASCII tell encodings apart, however far into the file they lie.
        blocks = iter(lambda: raw.read(_BLOCK_BYTES) + raw.readline(_BLOCK_BYTES), b"")
        found = (line for each in blocks if not each.isascii() for line in each.splitlines())
        lines = list(islice((line for line in found if not line.isascii()), _SAMPLE_LINES))
        # The library would call UTF-8 with a damaged line Windows-1252, and garble all the others.
        damaged = sum(DAMAGED in line.decode("utf-8", "mark_damage") for line in lines)
        if damaged <= 20 * (len(lines) - damaged):
            return "utf-8"
        sample, choices = b"\n".join(lines), _NARROW
    from charset_normalizer import from_bytes

    if guess := from_bytes(sample, threshold=1, cp_isolation=choices).best():
        return codecs.lookup(guess.encoding).name
    raise UserError(
        f"{path} is binary, or not in UTF-8, UTF-16, UTF-32 or Windows-1252. Save a workbook as "
        ".xlsx and a document as text, or set the source's `encoding`, such as cp1251."
    )


def split_accents_note(place: str, text: str) -> str | None:
    """The text is kept as it is, since only the user knows which form the model will be sent."""
    words = [] if unicodedata.is_normalized("NFC", text) else text.replace("\0", " ").split()
    if not (word := next((x for x in words if len(unicodedata.normalize("NFC", x)) < len(x)), "")):
        return None
    return (
        f"{place}: accents are stored apart from their letters (Unicode NFD), as in {word[:30]}. "
        "A keyboard gives other tokens for it. Unless that is meant, convert the text to NFC."
    )


def name_guess(path: Path, encoding: str) -> None:
    if encoding != "utf-8":
        warn_once(
            f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8, "
            'or set a data source\'s `encoding`, as in "data.train={path:FILE,encoding:cp1250}".'
        )
