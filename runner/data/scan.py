"""The first reading of the data, with no tokenizer: bad rows, duplicates and the held-out split."""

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
from runner.config.text import name_guess, open_text, split_accents_note
from runner.data.files.readers import BINARY_SUFFIXES
from runner.data.files.records import Note, list_names
from runner.data.rows.builder import read_rows
from runner.data.rows.row import NO_ANSWER, BadRow, Row
from runner.errors import UserError
from runner.runs.cache import cache_of
from runner.runs.identity import describe_data
from runner.runs.pinning import pin_data
from runner.series.codec import series_rows
from runner.system.console import count, printable, warn_once

SCAN_VERSION = 7
SHOWN_BAD_ROWS = 5
_UNDECIDED = 2
_MOST_FIELDS_NAMED = 200
_TOKEN_SETTINGS = ("template", "template_args", "system", "reasoning", "max_length", "blocks",
                   "loss_on", "too_long")  # fmt: skip


class HasBadRows(UserError):
    """The data is of a known format, and some of its rows are faulty."""


class BadRows:
    """Counts bad rows and keeps the first few; stops the reading early if they are fatal."""

    def __init__(self, data: Data) -> None:
        self.fatal = data.bad_rows == "stop"
        self.total = 0
        self.first: list[str] = []

    def add(self, row: BadRow) -> None:
        self.total += 1
        if self.total <= SHOWN_BAD_ROWS:
            self.first.append(f"{row.source}: {row.reason}")
        if self.total >= 1000:
            self.stop_if_fatal("At least ")

    def stop_if_fatal(self, prefix: str = "") -> None:
        if self.fatal and self.total:
            lines = [f"{prefix}{count(self.total, 'bad row')}:", *self.first]
            raise HasBadRows("\n  ".join(lines) + "\nFix the data, or type data.bad_rows=drop.")


@dataclass(frozen=True)
class Scan:
    data: Data
    kind: RowKind
    folder: Path
    formats: dict[str, int]
    bad_rows: int
    first_bad_rows: list[str]
    duplicates: int
    overlap: int
    """Held-out rows that are trained on too."""
    prompt_overlap: int
    """Those, and the ones that differ only in their answer, letter case or spacing."""
    held_out_hash: str | None
    marked_bad: int
    unused_fields: list[str]
    notes: list[str]
    first_unanswered: str
    """The place of a row that has only a prompt."""

    @property
    def has_conversations(self) -> bool:
        return bool(self.formats.keys() - {"text", "series"})

    @property
    def unused_notice(self) -> str:
        """A table of texts and labels reads as plain text, which is seldom what was meant."""
        notice = f"Fields that are not used: {printable(', '.join(self.unused_fields))}."
        if "text" not in self.formats:
            return notice
        keys = "data.columns.prompt=NAME data.columns.completion=NAME"
        return f"{notice} The rows are read as plain text; if they have answers, type {keys}."

    def rows(self, every_field: bool = False) -> Iterator[tuple[int, Row, bool]]:
        """Each good row again, with the number of its source and whether it is held out."""
        read = _read(self.data, self.kind, every_field)
        good = ((n, row) for n, row, _ in read if isinstance(row, Row) and not row.is_masked)
        sides = (self.folder / "held_out").read_bytes()
        try:
            for (number, row), side in zip(good, sides, strict=True):
                yield number, row, bool(side)
        except ValueError:
            raise UserError("The data changed while it was being read; run again.") from None

    def digests(self, held_out: bool) -> np.ndarray:
        """For each row of one side, in order: a digest of it, and one of its prompt."""
        sides = np.fromfile(self.folder / "held_out", np.uint8)
        return np.fromfile(self.folder / "digests", np.uint64).reshape(-1, 2)[sides == held_out]


def _read(
    data: Data, kind: RowKind, every_field: bool = False, note: Note = lambda known: None
) -> Iterator[tuple[int, Row | BadRow, int]]:
    for number, source in enumerate(map(data.complete, [*data.train, *(data.eval or [])])):
        side = number >= len(data.train) if data.eval else _UNDECIDED
        if source.format == "series":
            holdout = 0 if data.eval else data.holdout
            for row, held_out in series_rows(source, data.series, holdout, data.ignore):
                yield number, row, side if data.eval else held_out
        else:
            group_by = None if data.eval else data.group_by
            for row in read_rows(source, group_by, data.ignore, every_field, kind, note):
                yield number, row, side


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _content(row: Row) -> str:
    if row.messages is None:
        return row.text or ""
    messages = (message for side in row.sides for message in side.messages or [])
    turns = (f"{m['role']}\0{m['content']}\0{m.get('tool_calls', '')}" for m in messages)
    return "\0".join(turns)


def row_digest(row: Row) -> int:
    return _hash(_content(row))


def _prompt(row: Row) -> str:
    """What is asked, whatever its letter case and spacing. Of plain text, all."""
    asked = [
        turn["content"] for turn in (row.messages or [])[: row.prompt_turns if row.rejected else -1]
    ]
    return " ".join(" \0 ".join(asked or [row.text or ""]).casefold().split())


def _held_out_groups(keys: np.ndarray, share: float) -> np.ndarray:
    """Whole groups, in the order of their keys, as near to the share as they come."""
    groups, sizes = np.unique(keys, return_counts=True)
    if not share or len(groups) < 2:
        return np.zeros(len(keys), bool)
    last = np.abs(sizes.cumsum()[:-1] - share * len(keys)).argmin()
    return keys <= groups[last]


def _wholly_held_out(data: Data, numbers: np.ndarray, held_out: np.ndarray) -> Iterator[str]:
    """A row's side follows from its own content, so the split knows nothing of sources."""
    for number in np.setdiff1d(numbers, numbers[held_out == 0]).tolist():
        if number < len(data.train) and not held_out.all():
            text = (
                f"{data.train[number].path}: the held-out split took all its rows, so none is "
                "trained. Type another data.split_seed, data.holdout=0, or data.eval=FILE."
            )
            if data.train[number].weight:
                raise UserError(text)
            yield text


def _warn_of_left_out(source: Source) -> None:
    listing, by_reason = source.listing(), dict[str, list[str]]()
    for file, reason in listing.left_out.items():
        by_reason.setdefault(reason, []).append(file.name)
    if by_reason:
        reasons = "; ".join(f"{list_names(names)} ({why})" for why, names in by_reason.items())
        warn_once(f"{source.path}: {count(len(listing.left_out), 'file')} left out: {reasons}.")


def first_notes(notes: list[str]) -> list[str]:
    more = len(notes) - SHOWN_BAD_ROWS
    return notes[:SHOWN_BAD_ROWS] + [f"And {count(more, 'note')} like these."] * (more > 0)


def _write_scan(data: Data, kind: RowKind, folder: Path) -> None:
    contents, prompts, keys, sides = array("Q"), array("Q"), array("Q"), bytearray()
    formats: Counter[str] = Counter()
    bad, marked_bad, unanswered = BadRows(data), 0, ""
    unused: dict[str, None] = {}
    notes: dict[str, None] = {}
    numbers, accents = array("I"), None
    for number, row, side in _read(data, kind, note=notes.setdefault):
        if isinstance(row, BadRow):
            bad.add(row)
            continue
        if row.unused_fields and len(unused) < _MOST_FIELDS_NAMED:
            unused |= dict.fromkeys(row.unused_fields[:_MOST_FIELDS_NAMED])
        if row.notes:
            notes.update(dict.fromkeys(row.notes))
        if row.is_masked:
            marked_bad += 1
            continue
        contents.append(_hash(text := _content(row)))
        if not accents and (accents := split_accents_note(row.source, text)):
            notes[accents] = None
        prompts.append(_hash(_prompt(row)))
        # Keyed by content, a row keeps its side when the file is reordered, as do its copies.
        # Several pairs often share a prompt, and must not lie on both sides.
        content = (contents if kind == "answers" else prompts)[-1]
        keys.append(_hash(f"{data.split_seed} {content if row.group is None else row.group}"))
        sides.append(side)
        numbers.append(number)
        if kind == "prompts" and not unanswered and NO_ANSWER in (row.messages or []):
            unanswered = row.source
        formats[row.format] += 1
    bad.stop_if_fatal()
    held_out, hashes = np.array(sides, np.uint8), np.array(contents)
    undecided = held_out == _UNDECIDED
    held_out[undecided] = _held_out_groups(np.array(keys)[undecided], data.holdout)
    notes |= dict.fromkeys(_wholly_held_out(data, np.array(numbers), held_out))
    trained, evaluated = hashes[held_out == 0], np.sort(hashes[held_out == 1])
    for key, rows, needed in (("train", trained, True), ("eval", evaluated, data.eval)):
        if needed and not len(rows):
            marked = [f"{count(marked_bad, 'row')} marked as bad or not to be trained."]
            reasons = [*bad.first, *marked * bool(marked_bad)]
            raise UserError("\n  ".join([f"data.{key} has no usable row.", *reasons]))
    (folder / "held_out").write_bytes(held_out.tobytes())
    asked = np.array(prompts)
    (folder / "digests").write_bytes(np.stack([hashes, asked], 1).tobytes())
    found = {
        "formats": formats,
        "marked_bad": marked_bad,
        "first_unanswered": unanswered,
        "unused_fields": list(unused),
        "notes": first_notes(list(notes)),
        "bad_rows": bad.total,
        "first_bad_rows": bad.first,
        "duplicates": len(trained) - len(np.unique(trained)),
        "overlap": int(np.isin(evaluated, trained).sum()),
        "prompt_overlap": int(np.isin(asked[held_out == 1], asked[held_out == 0]).sum()),
        "held_out_hash": hashlib.sha256(evaluated.data).hexdigest() if len(evaluated) else None,
    }
    found["encodings"] = [_encoding_of(source, file) for source, file in _local_files(data)]
    save_findings(folder, data, found)


def _local_files(data: Data) -> list[tuple[Source, Path]]:
    return [(source, file) for source in data.local_sources for file in source.files()]


def _file_names(data: Data) -> list[str]:
    return [str(file) for _, file in _local_files(data)]


def _encoding_of(source: Source, file: Path) -> str:
    """What was guessed for the file, or UTF-8 where there was nothing to guess."""
    if source.encoding or data_suffix(file) in BINARY_SUFFIXES:
        return "utf-8"
    with open_text(file) as stream:
        return stream.encoding


def save_findings(folder: Path, data: Data, found: dict[str, Any]) -> None:
    (folder / "findings.json").write_text(json.dumps([_file_names(data), found]))


def load_findings(folder: Path, data: Data) -> tuple[dict[str, Any], dict[str, str]]:
    """The cached findings, and the new name of each file that has moved since they were made."""
    names, found = json.loads((folder / "findings.json").read_text())
    moved = {old: new for old, new in zip(names, _file_names(data), strict=True) if old != new}
    for key in found.keys() & {"first_bad_rows", "notes"}:
        found[key] = [rename(line, moved) for line in found[key]]
    return found, moved


def rename(place: str, moved: dict[str, str]) -> str:
    old = next((old for old in moved if place.startswith(f"{old}:")), None)
    return moved[old] + place.removeprefix(old) if old else place


def scan_data(recipe: Recipe) -> Scan:
    """Needs no model, so a bad row is found before any stage is trained or weight is fetched."""
    recipe = pin_data(with_absolute_paths(recipe))
    data, kind, cache = recipe.data, recipe.objective.reads, cache_of(recipe)
    key = {k: v for k, v in describe_data(data, cache).items() if k not in _TOKEN_SETTINGS}
    folder = cache.folder("scan", [SCAN_VERSION, key, kind], partial(_write_scan, data, kind))
    found, moved = load_findings(folder, data)
    found["first_unanswered"] = rename(found["first_unanswered"], moved)
    # A cached scan opens no file, and a guess is to be named each time that it is used.
    for (_, file), encoding in zip(_local_files(data), found.pop("encodings"), strict=True):
        name_guess(file, encoding)
    for source in data.local_sources:
        _warn_of_left_out(source)
    warn_of_split_accents(recipe)
    return Scan(data, kind, folder, **found)
