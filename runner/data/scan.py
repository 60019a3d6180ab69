"""Reads the data once, without a tokenizer, to find bad rows and duplicates and to split it.

The result is cached by the content of the data files.
"""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.data_folders import data_suffix
from runner.config.input_files import warn_of_split_accents, with_absolute_paths
from runner.config.objective_settings import RowKind
from runner.config.schema import Data, Recipe
from runner.config.sources import Source
from runner.config.text import open_text, split_accents_note, warn_of_guessed_encoding
from runner.data import split
from runner.data.files.readers import BINARY_SUFFIXES
from runner.data.files.records import BadRow, Note, join_names
from runner.data.rows.builder import read_rows
from runner.data.rows.row import NO_ANSWER, Row
from runner.data.split import HELD_OUT, TRAINED, UNDECIDED
from runner.errors import UserError
from runner.runs.cache import cache_of
from runner.runs.identity import describe_data
from runner.runs.pinning import pin_data
from runner.series.codec import series_rows
from runner.system.console import count, printable, warn_once

SCAN_VERSION = 7
SHOWN_BAD_ROWS = 5
_MOST_BAD_ROWS_COUNTED = 1000
_MOST_FIELDS_NAMED = 200
# These keys of `data` affect only tokenization, so they are left out of a scan's cache key.
_TOKEN_SETTINGS = ("template", "template_args", "system", "reasoning", "max_length", "blocks",
                   "loss_on", "too_long")  # fmt: skip


class HasBadRows(UserError):
    """Raised when the data's format was recognised, but some of its rows are faulty."""


class BadRows:
    """Counts bad rows, and keeps the messages of the first few.

    With `data.bad_rows=stop`, it raises `HasBadRows` early once there are very many.
    """

    def __init__(self, data: Data) -> None:
        self.fatal = data.bad_rows == "stop"
        self.total = 0
        self.first: list[str] = []

    def add(self, row: BadRow) -> None:
        self.total += 1
        if self.total <= SHOWN_BAD_ROWS:
            self.first.append(f"{row.source}: {row.reason}")
        if self.total >= _MOST_BAD_ROWS_COUNTED:
            self.stop_if_fatal("At least ")

    def stop_if_fatal(self, prefix: str = "") -> None:
        if self.fatal and self.total:
            lines = [f"{prefix}{count(self.total, 'bad row')}:", *self.first]
            raise HasBadRows("\n  ".join(lines) + "\nFix the data, or type data.bad_rows=drop.")


@dataclass(frozen=True)
class Scan:
    """The result of reading the data once: counts, warnings, and which rows are held out."""

    data: Data
    kind: RowKind
    folder: Path
    """The cache folder that holds each row's digests and its side of the split."""
    formats: dict[str, int]
    """The number of usable rows in each row format, such as `messages` or `text`."""
    bad_rows: int
    first_bad_rows: list[str]
    """The location and the fault of each of the first few bad rows."""
    duplicates: int
    """The number of training rows that repeat another training row."""
    overlap: int
    """The number of held-out rows that are also among the training rows."""
    prompt_overlap: int
    """The number of held-out rows whose prompt is also trained on, ignoring case and spacing."""
    held_out_hash: str | None
    """A hash of the held-out rows that ignores their order, or None if no row is held out."""
    marked_bad: int
    """The number of rows that were skipped because the data marks their answers as not to train."""
    unused_fields: list[str]
    notes: list[str]
    """Warnings for the user about how the files were read and split."""
    first_unanswered: str
    """The location of the first row that has a prompt but no answer, or an empty string."""

    @property
    def has_conversations(self) -> bool:
        return bool(self.formats.keys() - {"text", "series"})

    @property
    def unused_notice(self) -> str:
        """The warning that lists the fields of the data files that training does not use.

        For plain text it adds how to name the columns, as the data may be a table of labels.
        """
        notice = f"Fields that are not used: {printable(', '.join(self.unused_fields))}."
        if "text" not in self.formats:
            return notice
        keys = "data.columns.prompt=NAME data.columns.completion=NAME"
        return f"{notice} The rows are read as plain text; if they have answers, type {keys}."

    def rows(self, every_field: bool = False) -> Iterator[tuple[int, Row, bool]]:
        """Rereads the data, and yields (source index, row, is held out) for each usable row."""
        usable = (
            (number, row)
            for number, row, _ in _read(self.data, self.kind, every_field)
            if isinstance(row, Row) and not row.is_masked
        )
        sides = (self.folder / "held_out").read_bytes()
        try:
            for (number, row), side in zip(usable, sides, strict=True):
                yield number, row, side == HELD_OUT
        except ValueError:
            raise UserError("The data changed while it was being read; run again.") from None

    def digests(self, held_out: bool) -> np.ndarray:
        """Returns a (content hash, prompt hash) pair for each held-out or each training row.

        The pairs are in the order in which the rows are read.
        """
        sides = np.fromfile(self.folder / "held_out", np.uint8)
        return np.fromfile(self.folder / "digests", np.uint64).reshape(-1, 2)[sides == held_out]

    def groups(self, held_out: bool) -> np.ndarray:
        """Returns a number for each held-out or each training row, in the order of reading.

        Rows that are not independent of each other have the same number.
        """
        return np.unique(self.digests(held_out)[:, 1], return_inverse=True)[1]


def _read(
    data: Data, kind: RowKind, every_field: bool = False, note: Note = lambda text: None
) -> Iterator[tuple[int, Row | BadRow, int]]:
    """Yields (source index, row, split) for every row of `data.train` and `data.eval`.

    The split is `TRAINED` or `HELD_OUT` if `data.eval` is given or the row is a window of a time
    series, and otherwise `UNDECIDED`.
    """
    for number, source in enumerate(map(data.complete, [*data.train, *(data.eval or [])])):
        side = UNDECIDED
        if data.eval:
            side = TRAINED if number < len(data.train) else HELD_OUT
        if source.format == "series":
            holdout = 0 if data.eval else data.holdout
            for row, held_out in series_rows(source, data.series, holdout, data.ignore):
                yield number, row, side if data.eval else held_out
        else:
            group_by = None if data.eval else data.group_by
            for row in read_rows(source, group_by, data.ignore, every_field, kind, note):
                yield number, row, side


def row_digest(row: Row) -> int:
    """Returns the hash of a row's content, as `Scan.digests` lists it."""
    return split.text_digest(split.row_content(row))


def _warn_of_left_out(source: Source) -> None:
    """Warns of the files in a data source's folder that are not read, with the reason for each."""
    left_out = source.listing().left_out
    by_reason: dict[str, list[str]] = {}
    for file, reason in left_out.items():
        by_reason.setdefault(reason, []).append(file.name)
    if by_reason:
        reasons = "; ".join(f"{join_names(names)} ({why})" for why, names in by_reason.items())
        warn_once(f"{source.path}: {count(len(left_out), 'file')} left out: {reasons}.")


def first_notes(notes: list[str]) -> list[str]:
    """Returns the first few warnings, followed by a line that counts any others."""
    shown = notes[:SHOWN_BAD_ROWS]
    if len(notes) > len(shown):
        shown.append(f"And {count(len(notes) - len(shown), 'note')} like these.")
    return shown


class _Tally:
    """Collects the hashes of usable data rows, and counts bad or excluded rows, during reading."""

    def __init__(self, data: Data, kind: RowKind) -> None:
        self._seed = data.split_seed
        self._kind = kind
        self._accents_note: str | None = None
        # These five have one entry for each usable row, and are typed arrays to save memory.
        self.content_hashes = array("Q")
        self.prompt_hashes = array("Q")
        self.split_keys = array("Q")
        self.source_numbers = array("I")
        self.sides = bytearray()
        self.formats: Counter[str] = Counter()
        self.bad = BadRows(data)
        self.marked_bad = 0
        self.first_unanswered = ""
        # These two dicts serve as ordered sets.
        self.unused_fields: dict[str, None] = {}
        self.notes: dict[str, None] = {}

    def add(self, source_number: int, row: Row | BadRow, side: int) -> None:
        if isinstance(row, BadRow):
            self.bad.add(row)
            return
        if row.unused_fields and len(self.unused_fields) < _MOST_FIELDS_NAMED:
            self.unused_fields |= dict.fromkeys(row.unused_fields[:_MOST_FIELDS_NAMED])
        if row.notes:
            self.notes |= dict.fromkeys(row.notes)
        if row.is_masked:
            self.marked_bad += 1
            return
        content = split.row_content(row)
        content_hash = split.text_digest(content)
        prompt_hash = split.prompt_digest(row)
        self.content_hashes.append(content_hash)
        self.prompt_hashes.append(prompt_hash)
        key = split.split_key(row, self._kind, content_hash, prompt_hash, self._seed)
        self.split_keys.append(key)
        self.source_numbers.append(source_number)
        self.sides.append(side)
        self.formats[row.format] += 1
        if not self._accents_note:
            self._accents_note = split_accents_note(row.source, content)
            if self._accents_note:
                self.notes[self._accents_note] = None
        is_unanswered = self._kind == "prompts" and NO_ANSWER in (row.messages or [])
        if is_unanswered and not self.first_unanswered:
            self.first_unanswered = row.source

    def no_usable_row(self, key: str) -> UserError:
        """Returns the error for a `data.train` or `data.eval` in which every row was skipped."""
        lines = [f"{key} has no usable row.", *self.bad.first]
        if self.marked_bad:
            lines.append(f"{count(self.marked_bad, 'row')} marked as bad or not to be trained.")
        return UserError("\n  ".join(lines))


def _write_scan(data: Data, kind: RowKind, folder: Path) -> None:
    """Reads the data, splits it into training and held-out rows, and caches the result in `folder`.

    The result has each row's split and hashes, and the counts and warnings about the data.
    """
    tally = _Tally(data, kind)
    for source_number, row, side in _read(data, kind, note=tally.notes.setdefault):
        tally.add(source_number, row, side)
    tally.bad.stop_if_fatal()

    sides = np.array(tally.sides, np.uint8)
    split.decide_sides(sides, np.array(tally.split_keys), data.holdout)
    warnings = split.untrained_source_warnings(data, np.array(tally.source_numbers), sides)
    notes = tally.notes | dict.fromkeys(warnings)
    contents, prompts = np.array(tally.content_hashes), np.array(tally.prompt_hashes)
    trained = contents[sides == TRAINED]
    held_out = np.sort(contents[sides == HELD_OUT])
    if not len(trained):
        raise tally.no_usable_row("data.train")
    if data.eval and not len(held_out):
        raise tally.no_usable_row("data.eval")

    (folder / "held_out").write_bytes(sides.tobytes())
    (folder / "digests").write_bytes(np.stack([contents, prompts], 1).tobytes())
    findings = {
        "formats": tally.formats,
        "marked_bad": tally.marked_bad,
        "first_unanswered": tally.first_unanswered,
        "unused_fields": list(tally.unused_fields),
        "notes": first_notes(list(notes)),
        "bad_rows": tally.bad.total,
        "first_bad_rows": tally.bad.first,
        "duplicates": len(trained) - len(np.unique(trained)),
        "overlap": int(np.isin(held_out, trained).sum()),
        "prompt_overlap": int(np.isin(prompts[sides == HELD_OUT], prompts[sides == TRAINED]).sum()),
        "held_out_hash": hashlib.sha256(held_out.data).hexdigest() if len(held_out) else None,
        "encodings": [_encoding_of(source, file) for source, file in _local_files(data)],
    }
    save_findings(folder, data, findings)


def _local_files(data: Data) -> list[tuple[Source, Path]]:
    return [(source, file) for source in data.local_sources for file in source.files()]


def _file_names(data: Data) -> list[str]:
    return [str(file) for _, file in _local_files(data)]


def _encoding_of(source: Source, file: Path) -> str:
    """Returns the file's guessed text encoding, or UTF-8 if it is binary or has a declared one."""
    if source.encoding or data_suffix(file) in BINARY_SUFFIXES:
        return "utf-8"
    with open_text(file) as stream:
        return stream.encoding


def save_findings(folder: Path, data: Data, findings: dict[str, Any]) -> None:
    """Writes counts and messages about the data to a cache folder, with the data files' paths."""
    (folder / "findings.json").write_text(json.dumps([_file_names(data), findings]))


def load_findings(folder: Path, data: Data) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns what `save_findings` cached, and a map from old to new path for moved data files.

    The cached warnings about the data are updated to name the new paths.
    """
    names, findings = json.loads((folder / "findings.json").read_text())
    moved = {old: new for old, new in zip(names, _file_names(data), strict=True) if old != new}
    for key in findings.keys() & {"first_bad_rows", "notes"}:
        findings[key] = [with_current_path(line, moved) for line in findings[key]]
    return findings, moved


def with_current_path(place: str, moved: dict[str, str]) -> str:
    """Returns a `path:line` location with the file's new path, if `moved` lists the file."""
    for old, new in moved.items():
        if place.startswith(f"{old}:"):
            return new + place.removeprefix(old)
    return place


def scan_data(recipe: Recipe) -> Scan:
    """Checks and splits the recipe's data, or loads that result from the cache.

    No model is needed, so a bad row is found before any weights are downloaded, and before any
    earlier recipe that makes this recipe's base model is trained.
    """
    recipe = pin_data(with_absolute_paths(recipe))
    data = recipe.data
    kind = recipe.objective.reads
    cache = cache_of(recipe)
    key = {k: v for k, v in describe_data(data, cache).items() if k not in _TOKEN_SETTINGS}
    folder = cache.folder("scan", [SCAN_VERSION, key, kind], partial(_write_scan, data, kind))
    findings, moved = load_findings(folder, data)
    findings["first_unanswered"] = with_current_path(findings["first_unanswered"], moved)
    # The user is told of a guessed encoding on every use, though a cached scan opens no file.
    for (_, file), encoding in zip(_local_files(data), findings.pop("encodings"), strict=True):
        warn_of_guessed_encoding(file, encoding)
    for source in data.local_sources:
        _warn_of_left_out(source)
    warn_of_split_accents(recipe)
    return Scan(data, kind, folder, **findings)
