"""Reads all of the data once, without a tokenizer, to find bad rows and to hash the usable ones.

The result is cached by the content of the data files, so a new split or sample reads nothing again.
"""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.data_folders import data_suffix
from runner.config.objective_settings import RowKind
from runner.config.schema import Data
from runner.config.sources import Source
from runner.config.text import open_text, split_accents_note
from runner.data import row_hashes
from runner.data.files.cells import is_null
from runner.data.files.readers import BINARY_SUFFIXES
from runner.data.files.records import BadRow, Note, RowError, Wanted, find_column
from runner.data.files.transforms import Transformed
from runner.data.images.finder import ImageFinder
from runner.data.images.links import LinkedImages
from runner.data.row_hashes import Wordings, text_digest
from runner.data.rows.builder import read_rows
from runner.data.rows.derived_columns import derived_value, is_derived
from runner.data.rows.row import NO_ANSWER, Row, images_of
from runner.errors import UserError
from runner.series.codec import SeriesCodec, series_rows
from runner.system.console import count

# The side of the split that a row is on. A row that is `LEFT_OUT` is neither trained nor scored.
TRAINED, HELD_OUT, UNDECIDED, LEFT_OUT = 0, 1, 2, 3
SHOWN_BAD_ROWS = 5
_MOST_BAD_ROWS_COUNTED = 1000
_MOST_FIELDS_NAMED = 200
_FEWEST_RECORDS_TO_SPLIT = 10
_ROWS_IN_MEMORY = 100_000
_COLUMN_TYPES = {
    "content": np.uint64,
    "opening": np.uint64,
    "prompt": np.uint64,
    "answer": np.uint64,
    "group": np.uint64,
    "place": np.uint64,
    "characters": np.uint32,
    "source": np.uint16,
    "side": np.uint8,
}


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


def read_data(
    data: Data,
    kind: RowKind,
    every_field: bool = False,
    note: Note = lambda text: None,
    wanted: Wanted | None = None,
    on_image_file: Callable[[str], None] | None = None,
) -> Iterator[tuple[int, Row | BadRow, int]]:
    """Yields (source index, row, side) for every row of `data.train` and `data.eval`.

    The side is `TRAINED` or `HELD_OUT` if `data.eval` is given or the row is a window of a time
    series, and otherwise `UNDECIDED`. With `wanted`, only the rows that it selects are built.
    Their images are then known to be good, and are not decoded.
    """
    finder = ImageFinder(data.images, checks=not wanted, on_file=on_image_file)
    sources = [*data.train, *map(data.with_training_names, data.eval or [])]
    for number, source in enumerate(map(data.complete, sources)):
        side = UNDECIDED
        if data.eval:
            side = TRAINED if number < len(data.train) else HELD_OUT
        if source.format == "series":
            holdout = 0 if data.eval else data.holdout
            for row, held_out in series_rows(source, data.series, holdout, data.ignore):
                if not wanted or wanted():
                    yield number, row, side if data.eval else held_out
        else:
            group_by = None if data.eval else data.group_by
            rows = read_rows(
                source, group_by, data.ignore, every_field, kind, note, wanted, data.labels, finder
            )
            for row in rows:
                yield number, row, side


def windows_trained_before(data: Data, trained: np.ndarray) -> np.ndarray:
    """Returns, for each held-out window of a series, whether a value to forecast was trained on.

    `trained` has the hashes of earlier stages' windows, which may start anywhere in the series.
    """
    codec = SeriesCodec(data.series)
    horizon = data.series.horizon
    width = data.series.history + horizon
    known = set(trained.tolist())
    by_slice: dict[bytes, bool] = {}

    def is_trained(values: np.ndarray) -> bool:
        key = values.tobytes()
        if key not in by_slice:
            by_slice[key] = False
            with suppress(UserError):  # A slice that cannot be scaled was not trained on.
                by_slice[key] = row_hashes.wording_digest(codec.text_of(values)) in known
        return by_slice[key]

    found = []
    sources = [source for source in data.train if data.complete(source).format == "series"]
    for _, row, side in read_data(data.model_copy(update={"train": sources}), "answers"):
        if side == HELD_OUT and isinstance(row, Row) and row.window:
            values, first = row.window.values, row.window.start
            starts = range(max(0, first - width + 1), min(first + horizon, len(values) - width + 1))
            found.append(any(is_trained(values[start : start + width]) for start in starts))
    return np.array(found, bool)


def first_notes(notes: list[str]) -> list[str]:
    """Returns the first few warnings, followed by a line that counts any others."""
    shown = notes[:SHOWN_BAD_ROWS]
    if len(notes) > len(shown):
        shown.append(f"And {count(len(notes) - len(shown), 'note')} like these.")
    return shown


def _group_in_fields(row: Row, name: str) -> str | None:
    """Returns the value of a row's `data.group_by` field, or None if it has none."""
    fields = row.fields or {}
    value = next((fields[key] for key in find_column(name, fields)), None)
    if is_derived(name, tuple(fields)):
        with suppress(RowError):
            value = derived_value(name, fields, from_arrow=False, is_optional=True)
    return None if is_null(value) else str(value).strip().encode(errors="replace").decode() or None


class _Tally:
    """Writes the hashes of usable data rows, and counts bad or excluded rows, during reading."""

    def __init__(self, data: Data, kind: RowKind, folder: Path, group_by: str | None) -> None:
        self._seed = data.split_seed
        self._kind = kind
        self._folder = folder
        self._group_by = group_by
        self._groups_siblings = not data.group_by
        """Whether the rows that a transform has made from one record form a group."""
        self._accents_note: str | None = None
        self._waiting = array("Q")
        """The values of `_COLUMN_TYPES` for each row that is not yet written, row after row."""
        self.is_usable = bytearray()
        """Whether each row that was read is neither faulty nor marked as bad."""
        self.formats: Counter[str] = Counter()
        self.bad = BadRows(data)
        self.marked_bad = 0
        self.images = 0
        self.first_unanswered = ""
        # These two dicts serve as ordered sets.
        self.unused_fields: dict[str, None] = {}
        self.notes: dict[str, None] = {}

    def add(self, source_number: int, row: Row | BadRow, side: int) -> None:
        if isinstance(row, BadRow):
            self.is_usable.append(False)
            self.bad.add(row)
            return
        if row.unused_fields and len(self.unused_fields) < _MOST_FIELDS_NAMED:
            self.unused_fields |= dict.fromkeys(row.unused_fields[:_MOST_FIELDS_NAMED])
        if row.notes:
            self.notes |= dict.fromkeys(row.notes)
        if row.is_masked:
            self.is_usable.append(False)
            self.marked_bad += 1
            return
        self.is_usable.append(True)
        self.formats[row.format] += 1
        self.images += len(images_of(row.messages or []))
        content = row_hashes.row_content(row)
        self._add_hashes(row, content, source_number, side)
        if not self._accents_note:
            self._accents_note = split_accents_note(row.source, content)
            if self._accents_note:
                self.notes[self._accents_note] = None
        is_unanswered = self._kind == "prompts" and NO_ANSWER in (row.messages or [])
        if is_unanswered and not self.first_unanswered:
            self.first_unanswered = row.source

    def _add_hashes(self, row: Row, content: str, source_number: int, side: int) -> None:
        content_hash = text_digest(content)
        group = row.group
        if group is None and self._group_by:
            group = _group_in_fields(row, self._group_by)
        if (
            isinstance(row.fields, Transformed)
            and row.fields.has_siblings
            and self._groups_siblings
        ):
            group = ascii(row.fields.original)
        self._waiting.extend(
            (
                content_hash,
                *row_hashes.wording_digests(row),
                0 if group is None else text_digest(f"{self._seed} {group}"),
                content_hash if self._kind == "answers" else row_hashes.prompt_digest(row),
                len(content),
                source_number,
                side,
            )
        )
        if len(self._waiting) >= _ROWS_IN_MEMORY * len(_COLUMN_TYPES):
            self.flush()

    def flush(self) -> None:
        """Appends the waiting rows to the columns' files."""
        columns = np.array(self._waiting, np.uint64).reshape(-1, len(_COLUMN_TYPES)).T
        for values, (name, dtype) in zip(columns, _COLUMN_TYPES.items(), strict=True):
            with (self._folder / name).open("ab") as file:
                file.write(values.astype(dtype).tobytes())
        self._waiting = array("Q")

    def no_usable_row(self, key: str) -> UserError:
        """Returns the error for a `data.train` or `data.eval` in which every row was skipped."""
        lines = [f"{key} has no usable row.", *self.bad.first, *first_notes(list(self.notes))]
        if self.marked_bad:
            lines.append(f"{count(self.marked_bad, 'row')} marked as bad or not to be trained.")
        return UserError("\n  ".join(lines))


class Survey:
    """Reads the columns that `write_survey` wrote, which have one value for each usable row.

    `content` is a hash of the row as it is, and `opening`, `prompt` and `answer` are hashes of
    their wording. `group` is a seeded hash of the row's `data.group_by` value, or of the record
    from which a transform has made several rows, or 0. `place` is the hash from which the row's
    place in the split follows. `characters` is the row's length, `source` its source's index, and
    `side` its side if that is known before the split.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, column: str) -> np.ndarray:
        return np.fromfile(self.folder / column, _COLUMN_TYPES[column])

    def wordings(self) -> Wordings:
        prompt = self["prompt"]
        return Wordings(self["opening"], prompt, row_hashes.combined(prompt, self["answer"]))

    def is_usable(self) -> np.ndarray:
        """Returns whether each row of the files, bad ones included, has values in the columns."""
        return np.fromfile(self.folder / "is_usable", bool)


def _dissolve_if_few_groups(folder: Path, note: Note) -> None:
    """Ungroups the rows that a transform has made, if they come from too few records to split."""
    groups = Survey(folder)["group"]
    records = len(np.unique(groups[groups != 0])) + int((groups == 0).sum())
    if groups.any() and records < _FEWEST_RECORDS_TO_SPLIT:
        np.zeros_like(groups).tofile(folder / "group")
        note(
            f"data.transform makes all rows from {count(records, 'record')}, so rows of one record "
            "are treated as unrelated. To keep some together, set data.group_by."
        )


def write_survey(data: Data, kind: RowKind, needs_groups: bool, folder: Path) -> None:
    """Reads the data, and writes its rows' hashes and the counts and warnings to `folder`.

    With `needs_groups`, a row that lacks the field which `data.group_by` names is a bad row.
    """
    tally = _Tally(data, kind, folder, None if needs_groups else data.group_by)
    settings = data if needs_groups else data.model_copy(update={"group_by": None})
    every_field = bool(data.group_by) and not needs_groups
    links = LinkedImages(folder, data)
    rows = read_data(settings, kind, every_field, tally.notes.setdefault, on_image_file=links.add)
    for source_number, row, side in rows:
        tally.add(source_number, row, side)
    tally.bad.stop_if_fatal()
    tally.flush()
    (folder / "is_usable").write_bytes(tally.is_usable)
    if not data.group_by and data.transforms:
        _dissolve_if_few_groups(folder, tally.notes.setdefault)

    is_held_out = Survey(folder)["side"] == HELD_OUT
    if is_held_out.all():
        raise tally.no_usable_row("data.train")
    if data.eval and not is_held_out.any():
        raise tally.no_usable_row("data.eval")
    findings = {
        "formats": tally.formats,
        "marked_bad": tally.marked_bad,
        "images": tally.images,
        "first_unanswered": tally.first_unanswered,
        "unused_fields": list(tally.unused_fields),
        "notes": first_notes(list(tally.notes)),
        "bad_rows": tally.bad.total,
        "first_bad_rows": tally.bad.first,
        "encodings": [_encoding_of(source, file) for source, file in local_files(data)],
    }
    save_findings(folder, data, findings)


def local_files(data: Data) -> list[tuple[Source, Path]]:
    return [(source, file) for source in data.local_sources for file in source.files()]


def _file_names(data: Data) -> list[str]:
    return [str(file) for _, file in local_files(data)]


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
    if "first_unanswered" in findings:
        findings["first_unanswered"] = with_current_path(findings["first_unanswered"], moved)
    return findings, moved


def with_current_path(place: str, moved: dict[str, str]) -> str:
    """Returns a `path:line` location with the file's new path, if `moved` lists the file."""
    for old, new in moved.items():
        if place.startswith(f"{old}:"):
            return new + place.removeprefix(old)
    return place
