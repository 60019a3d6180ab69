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
from typing import Any, BinaryIO, TextIO

from runner.errors import UserError, first_line
from runner.system.console import warn_once

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# This character replaces bytes that cannot be decoded, so that a reader can report the row and
# carry on. It is a lone surrogate, which no correctly decoded text holds.
DAMAGED = "\udfff"
codecs.register_error("mark_damage", lambda error: (DAMAGED, error.end))

# The first bytes of each kind of compressed file, and the module that opens it.
_COMPRESSIONS: list[tuple[bytes, Any]] = [
    (rb"\x1f\x8b", gzip),
    (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd),
    (rb"BZh[1-9]1AY&SY", bz2),
    (rb"\xfd7zXZ\0", lzma),
]
_HEAD_BYTES = 8192
_BLOCK_CHARACTERS = 1 << 20
_SAMPLE_LINES = 200
_MOST_DAMAGED_LINES_PER_VALID_LINE = 20


def read_text(path: Path) -> str:
    """Returns the text of a whole file, with `\\n` for every kind of line ending."""
    with open_text(path) as stream:
        text = stream.read()
    if DAMAGED in text:
        raise UserError(
            f"{path}:{_line_of(DAMAGED, text)} holds bytes that are not valid {stream.encoding}. "
            "Retype that line and save the file as UTF-8."
        )
    return text


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Opens a text file, which may be compressed, and detects its encoding if none is given.

    The stream has no byte-order mark, ends its lines in `\n`, and has the marker character
    `DAMAGED` in place of bytes that cannot be decoded.
    """
    try:
        with path.open("rb") as file:
            compression = _compression_of(file.peek(10))
            raw = compression.open(file) if compression else file
            if not encoding:
                encoding = _detect_encoding(path, raw)
                warn_of_guessed_encoding(path, encoding)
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
        kind = getattr(compression, "__name__", "").rpartition(".")[2]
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


def _compression_of(first_bytes: bytes) -> Any:
    """Returns the module that decompresses a file with these first bytes, or None."""
    for signature, module in _COMPRESSIONS:
        if re.match(signature, first_bytes):
            return module
    return None


def _line_of(character: str, text: str) -> int:
    return text.count("\n", 0, text.index(character)) + 1


def _detect_encoding(path: Path, raw: BinaryIO) -> str:
    """Returns the file's encoding, which is UTF-8, UTF-16, UTF-32 or Windows-1252.

    The charset-normalizer library is asked only whether the text is Windows-1252. Given all four
    encodings to choose from, it takes some valid UTF-8 for Windows-1252, some Windows-1252 for
    UTF-16, and short UTF-16 for the other byte order.
    """
    head = raw.read(_HEAD_BYTES)
    encoding = json.detect_encoding(head)  # This reads a byte-order mark, or a first letter's NULs.
    text = head.decode(encoding, "mark_damage")
    if "\0" in text:
        line_number = _line_of("\0", text)
        raise UserError(
            f"{path}:{line_number} holds a NUL byte, as only a binary file should. Remove it, or "
            "save a workbook as .xlsx and a document as text. For UTF-16 or UTF-32 without a "
            "byte-order mark, set the source's `encoding`, such as utf-16-le."
        )
    if encoding.startswith("utf-8"):
        lines = _sample_non_ascii_lines(raw)
        # A few damaged lines must not turn UTF-8 into Windows-1252, which would garble the rest.
        damaged = sum(DAMAGED in line.decode("utf-8", "mark_damage") for line in lines)
        if damaged <= _MOST_DAMAGED_LINES_PER_VALID_LINE * (len(lines) - damaged):
            return "utf-8"
        from charset_normalizer import from_bytes

        if from_bytes(b"\n".join(lines), threshold=1, cp_isolation=["cp1252"]):
            return "cp1252"
    elif DAMAGED not in text[:-1]:  # The head may end in the middle of a character.
        return encoding
    raise UserError(
        f"{path} is binary, or not in UTF-8, UTF-16, UTF-32 or Windows-1252. Save a workbook as "
        ".xlsx and a document as text, or set the source's `encoding`, such as cp1251."
    )


def _sample_non_ascii_lines(raw: BinaryIO) -> list[bytes]:
    """Returns the first lines that are not plain ASCII, however far into the file they lie.

    Only such lines tell UTF-8 from Windows-1252, and the whole file may not fit in memory.
    """
    raw.seek(0)
    # Blocks are read as text, so that none ends in the middle of a UTF-8 character.
    stream = io.TextIOWrapper(raw, "utf-8", errors="surrogateescape")
    blocks = iter(lambda: stream.read(_BLOCK_CHARACTERS), "")
    lines = (line for block in blocks if not block.isascii() for line in block.split("\n"))
    sample = list(islice((line for line in lines if not line.isascii()), _SAMPLE_LINES))
    stream.detach()
    return [line.encode("utf-8", "surrogateescape") for line in sample]


def split_accents_note(place: str, text: str) -> str | None:
    """Returns a warning if the text stores accents apart from their letters (Unicode NFD).

    The text is never normalized, since only the user knows which form the model will be sent.
    """
    if unicodedata.is_normalized("NFC", text):
        return None
    for word in text.replace("\0", " ").split():
        if len(unicodedata.normalize("NFC", word)) < len(word):
            return (
                f"{place}: accents are stored apart from their letters (Unicode NFD), as in "
                f"{word[:30]}. A keyboard gives other tokens for it. Unless that is meant, "
                "convert the text to NFC."
            )
    return None


def warn_of_guessed_encoding(path: Path, encoding: str) -> None:
    """Warns that the file is read in a guessed encoding, unless that encoding is UTF-8."""
    if encoding != "utf-8":
        warn_once(
            f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8, "
            'or set a data source\'s `encoding`, as in "data.train={path:FILE,encoding:cp1250}".'
        )
