"""Tokenizes the checked and split data into files, cached by data, tokenizer and `data` keys."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data
from runner.data.encoder import EncodedRow, Encoder
from runner.data.files.records import BadRow
from runner.data.images.processor import ImageProcessor
from runner.data.length_limits import Fitter, LengthLimits
from runner.data.rows.row import Row
from runner.data.scan import Scan
from runner.data.store import RowWriter, StoredRows
from runner.data.survey import BadRows, load_findings, save_findings
from runner.errors import UserError
from runner.runs.cache import Cache, digest_value
from runner.runs.identity import describe_data
from runner.runs.summary import DataCounts
from runner.system.console import count, log

TOKENS_VERSION = 7
_CHARACTERS_PER_CHUNK = 500_000
_CHARACTERS_PER_IMAGE = 2000
ScannedRow = tuple[int, Row, bool]
"""A row as `Scan.rows` yields it: its source's index, the row, and whether it is held out."""


@dataclass(frozen=True)
class TokenizedData:
    """A recipe's training and held-out examples as tokens on disk, with their statistics."""

    key: str
    """The name of the tokens' cache folder, which is a hash of everything that they depend on."""
    train: StoredRows
    eval: StoredRows
    source_sizes: list[int]
    """The number of training examples from each source. They are stored in this order."""
    trained_tokens: int
    """The number of tokens in the training examples that the loss is taken on."""
    counts: DataCounts
    first_bad_rows: list[str]
    tokenizer_hash: str
    moved: dict[str, str]
    """A map from old to new path for the data files that have moved since they were tokenized."""
    limits: LengthLimits

    @property
    def row_capacity(self) -> int:
        """The longest sequence to prepare the model for, which may be far below its context.

        It is the number of tokens in the longest example, or the length limit for plain text if
        that is more.
        """
        longest = max(int(rows.lengths().max(initial=0)) for rows in (self.train, self.eval))
        return max(longest, self.limits.text)


def _chunks(rows: Iterator[ScannedRow]) -> Iterator[list[ScannedRow]]:
    """Groups rows into lists of about `_CHARACTERS_PER_CHUNK` characters. The last may be empty."""
    chunk, size = [], 0
    for scanned in rows:
        _, row, _ = scanned
        chunk.append(scanned)
        size += 50 + len(row.text or "") + sum(len(turn["content"]) for turn in row.messages or [])
        size += sum(_CHARACTERS_PER_IMAGE + len(image.data or b"") // 32 for image in row.images)
        if size >= _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _encoded(scan: Scan, encoder: Encoder) -> Iterator[tuple[ScannedRow, EncodedRow | BadRow]]:
    """Yields each usable row of the data with its tokens, in order.

    Threads let the tokenizer work on one chunk of rows while Python reads and renders the next.
    """

    def encode(chunk: list[ScannedRow]) -> list[tuple[ScannedRow, EncodedRow | BadRow]]:
        return list(zip(chunk, encoder.encode([row for _, row, _ in chunk]), strict=True))

    with ThreadPoolExecutor(max_workers=2) as pool:
        running: deque[Any] = deque()
        for chunk in _chunks(scan.rows()):
            running.append(pool.submit(encode, chunk))
            # A chunk that ends in a very long row takes too much memory to run beside another.
            has_long_row = chunk and sum(map(len, chunk[-1][1].texts)) > _CHARACTERS_PER_CHUNK
            while len(running) > (0 if has_long_row else 2):
                yield from running.popleft().result()
        for job in running:
            yield from job.result()


def _write_tokens(
    scan: Scan,
    tokenizer: PreTrainedTokenizerFast,
    limits: LengthLimits,
    counts: DataCounts,
    processor: ImageProcessor | None,
    folder: Path,
) -> None:
    """Tokenizes the training and held-out rows into Arrow files in `folder`, with statistics.

    The numbers of dropped, truncated and split rows are added to `counts`.
    """
    data = scan.data
    bad = BadRows(data)
    train_writer = RowWriter(folder / "train.arrow", scan.kind, bool(processor))
    eval_writer = RowWriter(folder / "eval.arrow", scan.kind, bool(processor))
    # Both lists are indexed by whether a row is held out.
    writers = [train_writer, eval_writer]
    fitters = [Fitter(data, limits, counts), Fitter(data, limits, counts)]
    source_sizes = [0] * len(data.train)
    current_source = 0

    def end_source() -> None:
        for writer, fitter in zip(writers, fitters, strict=True):
            writer.add(fitter.close_block())
        if current_source < len(source_sizes):
            source_sizes[current_source] = train_writer.rows - sum(source_sizes)

    encoder = Encoder(tokenizer, data, limits.conversation, scan.has_conversations, processor)
    left_out = Counter[str]()
    for (source_number, _, held_out), row in _encoded(scan, encoder):
        if source_number != current_source:
            end_source()
            current_source = source_number
        writers[held_out].rows_read += 1
        if isinstance(row, BadRow):
            bad.add(row)
            continue
        left_out.update(row.left_out)
        if row.has_special_token:
            counts.rows_with_special_tokens += 1
        if len(row.examples) > 1:
            counts.conversations_split += 1
        counts.rows_dropped_too_long += row.too_long
        for example in row.examples:
            writers[held_out].add(fitters[held_out].fit(example))
    end_source()
    for writer in writers:
        writer.close()
    bad.stop_if_fatal()
    counts.rows_dropped_bad += bad.total
    counts.parts_left_out = {part: number for part, number in left_out.items() if number}
    _require_rows(data, source_sizes, eval_writer.rows, bad.total, counts)
    findings = {
        "source_sizes": source_sizes,
        "trained_tokens": train_writer.trained_tokens,
        "counts": counts.model_dump(exclude={"template"}),
        "first_bad_rows": [*scan.first_bad_rows, *bad.first],
    }
    save_findings(folder, data, findings)


def _require_rows(
    data: Data, source_sizes: list[int], eval_size: int, bad_rows: int, counts: DataCounts
) -> None:
    """Raises if dropping bad and overlong rows has left no training example.

    It also raises if `data.eval`, or a training source with a sampling `weight`, has none left.
    """
    empty = [source.path for source, size in zip(data.train, source_sizes, strict=True) if not size]
    lacks_training_rows = not any(source_sizes) or (empty and data.train[0].weight)
    if lacks_training_rows or (data.eval and not eval_size):
        equal = f"{counts.pairs_equal:,} had equal sides, " if counts.pairs_equal else ""
        sample = f" within data.max_rows={data.max_rows}" if empty and data.max_rows else ""
        raise UserError(
            f"No row is left of {empty[0] if empty else 'data.eval'}{sample}: "
            f"{bad_rows:,} were bad, "
            f"{equal}and "
            f"{counts.rows_dropped_too_long:,} too long for data.max_length={counts.max_length}."
        )


def tokenize_data(
    scan: Scan,
    tokenizer: PreTrainedTokenizerFast,
    template: str | None,
    limits: LengthLimits,
    cache: Cache,
    processor: ImageProcessor | None = None,
) -> TokenizedData:
    """Tokenizes the rows that `scan_data` checked and split, or loads their tokens from the cache.

    The tokenizer must already have its chat template. `template` is only the template's display
    name. Rows with images need the model's `processor`.
    """
    counts = DataCounts(
        formats=scan.formats,
        max_length=limits.conversation if scan.has_conversations else limits.text,
        rows_read=sum(scan.formats.values()) + scan.bad_rows + scan.marked_bad,
        rows_marked_bad=scan.marked_bad,
        unused_fields=scan.unused_fields,
        rows_dropped_bad=scan.bad_rows,
        images=scan.images if processor else 0,
    )
    tokenizer_hash = digest_value(tokenizer.backend_tokenizer.to_str())
    data = scan.data.model_copy(update={"schema": None})  # The scan's key has the schema itself.
    key = [TOKENS_VERSION, describe_data(data, cache), astuple(limits), tokenizer_hash]
    key += [tokenizer.chat_template, tokenizer.special_tokens_map, scan.key]
    key.append(processor and processor.key)
    write = partial(_write_tokens, scan, tokenizer, limits, counts, processor)
    folder = cache.folder("tokens", key, write)
    findings, moved = load_findings(folder, scan.data)
    findings["counts"] = DataCounts(template=template, **findings["counts"])
    return TokenizedData(
        key=folder.name,
        train=StoredRows(folder / "train.arrow"),
        eval=StoredRows(folder / "eval.arrow"),
        tokenizer_hash=tokenizer_hash,
        moved=moved,
        limits=limits,
        **findings,
    )


_LEFT_OUT = {
    "reasoning": "The reasoning of {answers} is not trained, as this template and its prompt have "
    "no place for it. Type {remedy}, or data.reasoning=drop.",
    "text_beside_calls": "The template leaves out the text beside the tool calls of {answers}.",
    "tools": "The template leaves out the tools of {rows}; data.template=chatml shows them.",
    "greetings": "No prompt can come before {answers} at a conversation's start: context only.",
}


def _thinking_switch(template: str) -> str | None:
    """Returns the name of the template's variable that turns reasoning on, if it has one."""
    if "enable_thinking" in template:
        return "enable_thinking"
    if re.search(r"(?<![\w.'\"])thinking is (not )?(un)?defined", template):
        return "thinking"
    return None


def _reasoning_remedy(data: Data, template: str) -> str:
    """Returns the command-line override to suggest if the chat template drops reasoning."""
    if data.loss_on == "all":
        return "data.loss_on=responses"
    name = _thinking_switch(template)
    if name and data.template_args.get(name) is not True:
        return f"data.template_args.{name}=true"
    return "data.template=chatml" if data.reasoning == "inline" else "data.reasoning=inline"


def warn_about_rows(
    prepared: TokenizedData, scan: Scan, tokenizer: PreTrainedTokenizerFast, with_notes: bool = True
) -> None:
    """Warns of data rows that were truncated, dropped or look wrong, even if tokens are cached.

    `with_notes` adds the scan's warnings about how the files were read and split.
    """
    counts = prepared.counts
    data = scan.data
    limit = f"data.max_length={counts.max_length}"
    for number, text in (
        (counts.rows_cut, f"cut to {limit}. That loses {count(counts.tokens_lost, 'token')}."),
        (counts.rows_dropped_too_long, f"dropped as too long for {limit}."),
        (counts.rows_dropped_bad, "\n  ".join(["dropped as bad:", *prepared.first_bad_rows])),
        (counts.rows_marked_bad, "left out, as marked bad or not to be trained."),
        (counts.pairs_equal, f"left out, as the pair's sides are equal within {limit}."),
        (counts.rows_with_special_tokens, "with a special token spelt out, read as that token."),
        (scan.overlap, "both trained on and held out."),
        (
            max(scan.prompt_overlap - scan.overlap, 0),
            "held out, with a prompt that is trained on too.",
        ),
    ):
        if number:
            log.warning(f"{count(number, 'row')} {text}")
    for note in scan.notes if with_notes else ():
        log.warning(note)
    remedy = _reasoning_remedy(data, str(tokenizer.chat_template))
    for part, number in counts.parts_left_out.items():
        amounts = {"answers": count(number, "answer"), "rows": count(number, "row")}
        log.warning(_LEFT_OUT[part].format(remedy=remedy, **amounts))
    if counts.conversations_split:
        log.info(
            f"{count(counts.conversations_split, 'conversation')} split into several examples, so "
            "that each answer follows the prompt that it will be served with."
        )
    if scan.not_sampled:
        log.info(f"data.max_rows={data.max_rows} leaves out {count(scan.not_sampled, 'row')}.")
    if scan.stages_trained_all:
        log.warning(
            "An earlier stage has trained on all of these prompts, so none can be held out. Every "
            "row is trained on, and there is no held-out score. To get one, set data.eval=FILE."
        )
    elif data.holdout and not scan.held_out_hash:
        log.warning("There are too few distinct rows to hold any out; nothing will be evaluated.")
    elif scan.held_out_hash and not len(prepared.eval):
        log.warning("Every held-out row was dropped, so training has nothing to evaluate.")
