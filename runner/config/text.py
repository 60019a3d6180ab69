"""Decodes users' text files, however they were saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from runner.errors import UserError, first_line

# Stands in for bytes that cannot be decoded, so that a reader can name the row and carry on.
# It is a lone surrogate, which no decoded text holds.
DAMAGED = "\udfff"
codecs.register_error("mark_damage", lambda error: (DAMAGED, error.end))

_BLOCK_BYTES = 1 << 20
_SAMPLE_LINES = 1000
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY_KINDS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    b"%PDF-": "a PDF document; save it as text",
    b"PAR1\x15": "a Parquet file; its name must end in .parquet",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")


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
            raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = encoding or _detect_encoding(path, raw)
            raw.seek(0)
            try:
                stream = io.TextIOWrapper(raw, encoding, errors="mark_damage")
            except LookupError:
                raise UserError(f"{path}: `encoding` {encoding!r} is not known.") from None
            with stream:
                if stream.read(1) != "\ufeff":
                    stream.seek(0)
                yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a cut-off or damaged gzip file: {first_line(error)}.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not in `encoding` {encoding}: {first_line(error)}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None


def _detect_encoding(path: Path, raw: io.BufferedIOBase) -> str:
    head = raw.read(8192)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for magic, kind in _BINARY_KINDS.items():
        if head.startswith(magic):
            raise UserError(f"{path} is not a text file but {kind}.")
    if b"\0" in head:
        return _wide_encoding(path, head)
    raw.seek(0)
    return _narrow_encoding(path, _non_ascii_lines(raw))


def _wide_encoding(path: Path, head: bytes) -> str:
    """UTF-16 or UTF-32 without a mark: the reading that has the most ASCII and no control codes."""
    shares = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = codecs.getincrementaldecoder(encoding)("mark_damage").decode(head)
        if text and DAMAGED not in text and not _CONTROL.search(text):
            shares[encoding] = len(text.encode("ascii", "ignore")) / len(text)
    # One stray NUL in an 8-bit file also reads as a single ASCII character among ideographs.
    if max(shares.values(), default=0) > (0.002 if head.count(0) > 2 else 0.2):
        return max(shares, key=shares.__getitem__)
    line = head.count(b"\n", 0, head.index(0)) + 1
    raise UserError(
        f"{path} is a binary file: line {line} holds a NUL byte. "
        "If it is text, save it as UTF-8 or set the source's `encoding`."
    )


def _non_ascii_lines(raw: io.BufferedIOBase) -> list[bytes]:
    """The first lines that tell encodings apart, however far into the file they lie."""
    lines: list[bytes] = []
    while block := raw.read(_BLOCK_BYTES) + raw.readline(_BLOCK_BYTES):
        if not block.isascii():
            lines += [line for line in block.splitlines() if not line.isascii()]
            if len(lines) >= _SAMPLE_LINES or sum(map(len, lines)) >= _BLOCK_BYTES:
                break
    return lines[:_SAMPLE_LINES]


def _narrow_encoding(path: Path, lines: list[bytes]) -> str:
    """UTF-8, even if damaged, unless its sequences are so few that they are there by chance."""
    texts = [line.decode("utf-8", "mark_damage") for line in lines]
    damaged_lines = sum(DAMAGED in text for text in texts)
    if (len(texts) - damaged_lines) * 20 >= damaged_lines:
        return "utf-8"
    joined = "".join(texts)
    invalid = joined.count(DAMAGED)
    if len(joined) - len(joined.encode("ascii", "ignore")) - invalid >= invalid:
        return "utf-8"
    # Western text has an accent here and there; whole words of high bytes are another script.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", b"\n".join(lines))]
    if sum(run for run in runs if run >= 4) * 2 > sum(runs):
        raise UserError(
            f"{path} is neither UTF-8 nor Windows-1252. Save it as UTF-8, "
            "or set the source's `encoding` (such as cp1251, gbk or shift_jis)."
        )
    return "cp1252"
