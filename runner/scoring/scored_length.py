"""Describes what the length limit did to the held-out rows, which can change a loss by itself."""

from dataclasses import dataclass
from typing import Self

from runner.config.data_settings import TEXT_ROW_TOKENS
from runner.runs.summary import DataCounts


@dataclass(frozen=True)
class ScoredLength:
    """The length limit under which a held-out set was scored, and what that may have done to it."""

    limit: int | None = None
    """The most tokens in an example of plain text or, if the set has pairs, in one of those."""
    truncates: bool = False
    """Whether a row may have lost its end."""
    splits: bool = False
    """Whether a plain text may have been split, so that its later tokens had less context."""
    joins: bool = False
    """Whether `data.blocks` joined the plain texts, so that each had others as its context."""

    @classmethod
    def of(
        cls,
        max_length: int | None,
        blocks: bool,
        counts: DataCounts | None,
        loss_rows: list[list[float]],
        has_pairs: bool,
        is_counted: bool = True,
    ) -> Self:
        """Works it out from `data.max_length`, `data.blocks` and the counts of tokenized data.

        `is_counted` says that the set is part of that data. `loss_rows` has each held-out row's
        loss and number of tokens, and is empty if those are not stored.
        """
        limit = max_length
        if counts and not limit:
            limit = counts.max_length if has_pairs else min(counts.max_length, TEXT_ROW_TOKENS)
        # The counts include the training rows, which may be the only ones that were split.
        has_long_row = not loss_rows or max(tokens for _, tokens in loss_rows) >= (limit or 0)
        if not (counts and is_counted):
            return cls(limit, bool(max_length), has_long_row and not has_pairs, blocks)
        joins = blocks and bool(counts.formats.keys() & {"text", "series"})
        return cls(limit, bool(counts.rows_cut), bool(counts.rows_split) and has_long_row, joins)

    @property
    def has_effect(self) -> bool:
        return self.truncates or self.splits or self.joins

    def truncates_otherwise(self, other: Self) -> bool:
        """Returns whether the same rows may have been truncated at different lengths."""
        return self.limit != other.limit and (self.truncates or other.truncates)

    def gives_other_context(self, other: Self) -> bool:
        """Returns whether the same tokens of plain text may have followed different contexts."""
        if self.joins != other.joins:
            return True
        return self.limit != other.limit and (self.joins or self.splits or other.splits)
