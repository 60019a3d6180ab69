"""Checks a recipe's data and decides which rows are trained on and which are held out.

This needs no tokenizer, and the result is cached by the content of the data files.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.data_folders import is_image_name
from runner.config.input_files import (
    refuse_unfilled_fields,
    warn_of_split_accents,
    with_absolute_paths,
)
from runner.config.objective_settings import RowKind
from runner.config.schema import Data, Recipe
from runner.config.sources import Source
from runner.config.text import warn_of_guessed_encoding
from runner.data import split, stages
from runner.data.files.records import BadRow, join_names
from runner.data.images.links import LinkedImages
from runner.data.row_hashes import Wordings, as_held_out, row_content, text_digest
from runner.data.rows.row import Row
from runner.data.schemas.json_schema import (
    ALLOWS_REASONING,
    ALLOWS_TOOL_CALLS,
    AnswerSchema,
    answer_schema,
)
from runner.data.schemas.training_answers import (
    fault_of,
    given_schema,
    inferred_schema,
    needed_keywords,
)
from runner.data.subsample import leave_out_beyond_max_rows
from runner.data.survey import (
    HELD_OUT,
    LEFT_OUT,
    TRAINED,
    BadRows,
    Survey,
    load_findings,
    local_files,
    read_data,
    save_findings,
    write_survey,
)
from runner.errors import UserError
from runner.runs.cache import cache_of, digest_value
from runner.runs.folder import Run
from runner.runs.identity import describe_data
from runner.runs.pinning import pin_data
from runner.system.console import count, printable, warn_once

SCAN_VERSION = 14
SCHEMA_VERSION = 1
# These keys of `data` affect only later steps, so they are left out of a scan's cache key.
_TOKEN_SETTINGS = ("template", "template_args", "system", "reasoning", "max_length", "blocks",
                   "loss_on", "too_long", "schema")  # fmt: skip
# These only choose among the rows, so the files are not read again when they change.
_SPLIT_SETTINGS = ("split_by", "max_held_out", "max_rows")


@dataclass(frozen=True)
class Scan:
    """The result of checking and splitting the data: counts, warnings, and each row's side."""

    recipe: Recipe
    is_scored_set: bool
    """Whether the recipe's `data.train` stands for a held-out set, which is read by itself."""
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
    not_sampled: int
    """The number of training rows that `data.max_rows` leaves out."""
    stages_trained_all: bool
    """Whether nothing is held out because earlier stages have trained on all that could be."""
    held_out_hash: str | None
    """A hash of the held-out rows that ignores their order, or None if no row is held out."""
    marked_bad: int
    """The number of rows that were skipped because the data marks their answers as not to train."""
    unused_fields: list[str]
    notes: list[str]
    """Warnings for the user about how the files were read and split."""
    first_unanswered: str
    """The location of the first row that has a prompt but no answer, or an empty string."""
    images: int
    """The number of images in the usable rows."""
    schema: AnswerSchema | None = None
    """The schema in whose spelling `rows` gives the answers.

    A row's hashes are those of the row as it was read, so a schema moves no row across the split.
    """

    @property
    def data(self) -> Data:
        return self.recipe.data

    @property
    def training_rows(self) -> int:
        """The number of rows to train on, before tokenizing splits or drops any."""
        return int((~self._is_held_out()).sum())

    @property
    def key(self) -> str:
        """A cache key that differs between any two scans whose `rows` could differ."""
        if not self.schema:
            return self.folder.name
        return digest_value([self.folder.name, SCHEMA_VERSION, self.schema.text, self.data.loss_on])

    @property
    def has_conversations(self) -> bool:
        return bool(self.formats.keys() - {"text", "series"})

    def left_out_of(self, source: Source) -> dict[Path, str]:
        """Returns the files in a source's folder that are not read, each with the reason."""
        reasons = source.listing().left_out.items()
        return {
            file: why for file, why in reasons if not (self.images and is_image_name(file.name))
        }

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
        """Rereads the data, and yields (source index, row, is held out) for each row in use."""
        changed = UserError("The data changed while it was being read; run again.")
        is_used = iter((self.folder / "is_used").read_bytes())
        # A row beyond the end of `is_used` counts as used, so that `zip` notices it.
        wanted = partial(next, is_used, True)
        data = self.data.model_copy(update={"group_by": None}) if self.is_scored_set else self.data
        rows = read_data(data, self.kind, every_field, wanted=wanted)
        digests = iter(np.fromfile(self.folder / "content", np.uint64)) if data.transforms else None
        try:
            for (number, row, _), held_out in zip(rows, self._is_held_out().tolist(), strict=True):
                if not isinstance(row, Row):
                    raise changed
                if digests is not None and next(digests) != row_digest(row):
                    raise UserError(
                        f"{row.source}: data.transform gave another row than at the first reading. "
                        "It must be repeatable, so sort any set, do not read the clock, and take "
                        "random choices from `random` or `numpy.random`, which are seeded."
                    )
                if self.schema:
                    row = self.schema.respell_row(row, data.loss_on)
                yield number, row, held_out
        except ValueError:
            raise changed from None
        if next(is_used, None) is not None:
            raise changed

    def _is_held_out(self) -> np.ndarray:
        return np.fromfile(self.folder / "held_out", bool)

    def _column(self, name: str, held_out: bool) -> np.ndarray:
        return np.fromfile(self.folder / name, np.uint64)[self._is_held_out() == held_out]

    def _wordings(self, held_out: bool) -> Wordings:
        columns = ("opening", "prompt", "example")
        return Wordings(*(self._column(name, held_out) for name in columns))

    def digests(self, held_out: bool) -> np.ndarray:
        """Returns a (content hash, prompt hash) pair for each held-out or each training row.

        The pairs are in the order in which the rows are read.
        """
        return np.stack([self._column(name, held_out) for name in ("content", "prompt")], 1)

    def groups(self, held_out: bool) -> np.ndarray:
        """Returns a number for each held-out or each training row, in the order of reading.

        Rows that are not independent have the same number. They are copies, or share their opening
        prompt or their `data.group_by` value.
        """
        wordings = self._wordings(held_out)
        if held_out and not self.data.eval:  # A few held-out rows may well have one prompt.
            prompts = self._column("split_prompt", held_out)
        else:  # A user's set of a few prompts says no more than that many prompts can.
            prompts = split.prompt_hashes(wordings, split.is_common)
        labels = split.related_rows(prompts, self._column("group", held_out))
        return np.unique(labels, return_inverse=True)[1]

    @cached_property
    def hashes_by_stage(self) -> dict[str, np.ndarray]:
        """The hashes of what the recipe's earlier stages have trained on."""
        return stages.hashes_by_stage(self.recipe, _read_trained_hashes)

    @cached_property
    def trained_hashes(self) -> np.ndarray:
        """The hashes of what the recipe and its earlier stages train on.

        What they hold out is there too, under the different hashes of `as_held_out`.
        """
        trained = self._wordings(held_out=False).all_hashes()
        held_out = as_held_out(self._wordings(held_out=True).all_hashes())
        return stages.union([trained, held_out, *self.hashes_by_stage.values()])

    def count_among(self, trained: np.ndarray, held_out: bool) -> int:
        """Counts the held-out or the training rows whose prompt is among the `trained` hashes.

        If nearly all rows open with one prompt, such as a greeting, the whole prompt has to match.
        """
        wordings = self._wordings(held_out)
        if held_out and not self.data.eval:
            prompts = self._column("split_prompt", held_out)
        else:
            prompts = np.where(split.is_common(wordings.opening), wordings.prompt, wordings.opening)
        return int(np.isin(prompts, trained).sum())

    @property
    def prompt_overlap(self) -> int:
        """The number of held-out rows whose prompt the recipe or an earlier stage trains on."""
        return self.count_among(self.trained_hashes, held_out=True) if self.held_out_hash else 0


def row_digest(row: Row) -> int:
    """Returns the hash of a row's content, as `Scan.digests` lists it."""
    return text_digest(row_content(row))


def _warn_of_left_out(source: Source, left_out: dict[Path, str]) -> None:
    """Warns of the files in a data source's folder that are not read, with the reason for each."""
    by_reason: dict[str, list[str]] = {}
    for file, reason in left_out.items():
        by_reason.setdefault(reason, []).append(file.name)
    if by_reason:
        reasons = "; ".join(f"{join_names(names)} ({why})" for why, names in by_reason.items())
        warn_once(f"{source.path}: {count(len(left_out), 'file')} left out: {reasons}.")


def _write_scan(
    survey: Survey, data: Data, trained_before: np.ndarray, dropped: np.ndarray, folder: Path
) -> None:
    """Splits and samples the rows, and writes the hashes and counts of those in use to `folder`.

    Training rows whose content hash is among `dropped` are left out before the sample is taken.
    """
    result = split.split_rows(survey, data, trained_before)
    if len(dropped):
        result.sides[(result.sides == TRAINED) & np.isin(survey["content"], dropped)] = LEFT_OUT
    training_rows = int((result.sides == TRAINED).sum())
    leave_out_beyond_max_rows(result.sides, survey, data)
    rows = np.flatnonzero(result.sides != LEFT_OUT)
    is_held_out = result.sides[rows] == HELD_OUT
    is_used = survey.is_usable()
    is_used[is_used.copy()] = result.sides != LEFT_OUT
    wordings = survey.wordings()
    contents = survey["content"][rows]
    columns = {
        "is_used": is_used,
        "held_out": is_held_out,
        "content": contents,
        "group": survey["group"][rows],
        "split_prompt": split.prompt_hashes(wordings)[rows],
        **vars(wordings[rows]),
    }
    for name, values in columns.items():
        (folder / name).write_bytes(values.data)

    trained = contents[~is_held_out]
    held_out = np.sort(contents[is_held_out])
    findings, _ = load_findings(survey.folder, data)
    findings["notes"] += result.notes
    findings |= {
        "duplicates": len(trained) - len(np.unique(trained)),
        "overlap": int(np.isin(held_out, trained).sum()),
        "held_out_hash": hashlib.sha256(held_out.data).hexdigest() if len(held_out) else None,
        "not_sampled": training_rows - len(trained),
        "stages_trained_all": result.stages_trained_all,
    }
    save_findings(folder, data, findings)


def _read_trained_hashes(recipe: Recipe) -> np.ndarray:
    return scan_data(recipe).trained_hashes


def _settings_of(recipe: Recipe) -> dict[str, Any]:
    described = describe_data(recipe.data, cache_of(recipe))
    return {key: value for key, value in described.items() if key not in _TOKEN_SETTINGS}


def _survey(recipe: Recipe, is_scored_set: bool, settings: dict[str, Any]) -> Survey:
    """Reads the data once, or finds that reading in the cache.

    Which image files the rows name is known only from a reading. If any has changed since, their
    present state goes into the key of another reading.
    """
    data = recipe.data
    kind = recipe.objective.reads
    needs_groups = bool(data.group_by) and not (data.eval or is_scored_set)
    of_files = {key: value for key, value in settings.items() if key not in _SPLIT_SETTINGS}
    key: list[Any] = [SCAN_VERSION, kind, needs_groups, of_files]
    while True:
        folder = cache_of(recipe).folder(
            "scan", key, partial(write_survey, data, kind, needs_groups)
        )
        change = LinkedImages(folder, data).change()
        if change is None:
            return Survey(folder)
        key.append(change)


def linked_images_digest(recipe: Recipe) -> str | None:
    """Returns a digest of the rows if they name image files, whose bytes it covers, or else None.

    It is None for data that cannot be read, too, which is reported when the rows are needed.
    """
    try:
        survey = _survey(recipe, is_scored_set=False, settings=_settings_of(recipe))
    except UserError:
        return None
    if not LinkedImages(survey.folder, recipe.data):
        return None
    return hashlib.sha256(survey["content"].data).hexdigest()


def _scan_rows(recipe: Recipe, is_scored_set: bool, dropped: np.ndarray = stages.NOTHING) -> Scan:
    """Reads, splits and samples the rows, without regard to `data.schema`."""
    data = recipe.data
    kind = recipe.objective.reads
    settings = _settings_of(recipe)
    trained_before = stages.NOTHING
    if data.holdout and not data.eval and data.split_by == "prompt":
        trained_before = stages.union(stages.hashes_by_stage(recipe, _read_trained_hashes).values())
    survey = _survey(recipe, is_scored_set, settings)
    stages_digest = hashlib.sha256(trained_before.data).hexdigest()
    dropped_digest = [hashlib.sha256(dropped.data).hexdigest()] if len(dropped) else []
    key = [survey.folder.name, settings, stages_digest, *dropped_digest]
    write_scan = partial(_write_scan, survey, data, trained_before, dropped)
    folder = cache_of(recipe).folder("scan", key, write_scan)
    findings, _ = load_findings(folder, data)
    # The user is told of a guessed encoding on every use, though a cached scan opens no file.
    for (_, file), encoding in zip(local_files(data), findings.pop("encodings"), strict=True):
        warn_of_guessed_encoding(file, encoding)
    scan = Scan(recipe, is_scored_set, kind, folder, **findings)
    for source in data.local_sources:
        _warn_of_left_out(source, scan.left_out_of(source))
    warn_of_split_accents(recipe)
    if not is_scored_set:
        refuse_unfilled_fields(recipe, findings["unused_fields"])
    return scan


def _training_rows(scan: Scan) -> Iterator[Row]:
    return (row for _, row, held_out in scan.rows() if not held_out)


def _write_schema_check(scan: Scan, given: AnswerSchema | None, folder: Path) -> None:
    """Checks the training answers, and writes the schema and the rows that break it to `folder`."""
    data = scan.data
    schema = given or inferred_schema(_training_rows(scan), data.loss_on)
    bad = BadRows(data)
    dropped = []
    dropped_formats = Counter[str]()
    keywords = set[str]()
    is_any_row_left = False
    for row in _training_rows(scan):
        if scan.kind == "prompts":
            # GRPO does not train a row's answer, and its samples are free to reason and call tools.
            keywords.update(
                [ALLOWS_REASONING, ALLOWS_TOOL_CALLS] if row.tools else [ALLOWS_REASONING]
            )
        elif fault := fault_of(row, schema, data.loss_on):
            bad.add(BadRow(row.source, fault))
            dropped.append(row_digest(row))
            dropped_formats[row.format] += 1
            continue
        keywords.update(needed_keywords(row, data))
        is_any_row_left = True
    if not is_any_row_left:
        raise UserError("\n  ".join(["No training row follows data.schema:", *bad.first]))
    bad.stop_if_fatal()
    np.array(dropped, np.uint64).tofile(folder / "dropped")
    findings = {
        "schema": schema.allowing(sorted(keywords)).text,
        "formats": dropped_formats,
        "first_bad_rows": bad.first,
    }
    save_findings(folder, data, findings)


def _scan_with_schema(recipe: Recipe) -> Scan:
    """Scans the data, and checks all training answers, whatever `data.max_rows` is."""
    data = recipe.data
    given = given_schema(data)
    whole = _scan_rows(recipe.replace("data", max_rows=None), False)
    key = [SCHEMA_VERSION, whole.folder.name, given and given.text, data.loss_on, data.reasoning]
    folder = cache_of(recipe).folder("scan", key, partial(_write_schema_check, whole, given))
    findings, _ = load_findings(folder, data)
    dropped = np.fromfile(folder / "dropped", np.uint64)
    scan = _scan_rows(recipe, False, dropped)
    return replace(
        scan,
        schema=answer_schema(findings["schema"]),
        formats=dict(Counter(scan.formats) - Counter(findings["formats"])),
        bad_rows=scan.bad_rows + len(dropped),
        first_bad_rows=[*scan.first_bad_rows, *findings["first_bad_rows"]],
    )


def scan_data(recipe: Recipe, is_scored_set: bool = False) -> Scan:
    """Checks and splits the recipe's data, or loads that result from the cache.

    No model is needed, so a bad row is found before any weights are downloaded, and before any
    earlier recipe that makes this recipe's base model is trained. `is_scored_set` says that
    `data.train` stands for a held-out set, whose rows need not have the `data.group_by` field.
    Nor need its answers follow `data.schema`, which is left to the caller.
    """
    recipe = pin_data(with_absolute_paths(recipe))
    if recipe.data.schema and not is_scored_set:
        return _scan_with_schema(recipe)
    return _scan_rows(recipe, is_scored_set)


def trained_by(run: Run) -> np.ndarray:
    """Returns the hashes of what a stored run and its earlier stages have trained on."""
    return stages.hashes_of(run, _read_trained_hashes)
