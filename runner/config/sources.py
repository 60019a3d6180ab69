"""Where data comes from, and how numeric series become tokens."""

import glob
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from runner.config.data_folders import (
    DATA_SUFFIXES,
    Listing,
    data_suffix,
    list_folder,
    list_named,
)
from runner.config.section import Section, Switch, Word
from runner.errors import UserError, did_you_mean

Format = Literal["auto", "text", "prompt_completion", "alpaca", "messages", "sharegpt", "series"]
Column = Literal[
    "text", "prompt", "completion", "system", "instruction", "input", "output",
    "messages", "conversations", "tools", "history", "context", "values", "series",
    "chosen", "rejected",
]  # fmt: skip

SAMPLES = Path(__file__).parent.parent / "samples"
SAMPLE_PREFIX = "sample:"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source(Section):
    path: Word
    """A file, a folder, a glob, a Hub data set or a bundled `sample:NAME`. A bare string stands for this key."""
    format: Format | None = None
    """Overrides `data.format` for this source."""
    columns: dict[Column, Word] | None = None
    """Overrides `data.columns` for this source."""
    weight: float | None = Field(None, gt=0)
    """This source's share of an epoch's rows, relative to the others. Without weights, sources are concatenated."""
    encoding: str | None = None
    """The text encoding, where it cannot be detected."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The cell separator of a CSV file, where it cannot be detected."""
    quoting: Switch = True
    """`false` reads a table's quotes as plain text, so that each line is one row."""
    split: str = "train"
    """The split of a Hub data set or a folder; slices such as `train[:1000]` work."""
    subset: Word | None = None
    """The subset (configuration) of a Hub data set, or the sheet of a workbook."""
    revision: Word | None = None
    """The branch, tag or commit of a Hub data set."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if type(value) in (str, int) else value

    @property
    def on_hub(self) -> bool:
        path = Path(self.path)
        return bool(
            HUB_ID.fullmatch(self.path)
            and data_suffix(path) not in DATA_SUFFIXES
            and not path.parent.is_dir()
        )

    @property
    def _local_path(self) -> Path:
        is_sample = self.path.startswith(SAMPLE_PREFIX)
        return SAMPLES / self.path.removeprefix(SAMPLE_PREFIX) if is_sample else Path(self.path)

    def listing(self) -> Listing:
        if (path := self._local_path).is_dir():
            return list_folder(path, self.split)
        found = [path] if path.is_file() else map(Path, glob.glob(self.path, recursive=True))
        if files := sorted(file for file in found if file.is_file()):
            return list_named(files, self.split, path)
        siblings = [file.name for file in path.parent.glob("*")]
        raise UserError(f"No file matches {path}.{did_you_mean(path.name, siblings)}")

    def files(self) -> list[Path]:
        """The local files, in a fixed order."""
        return self.listing().files


class Series(Section):
    history: int = Field(64, ge=1)
    """Values at the start of a window, which set its scale."""
    horizon: int = Field(8, ge=1)
    """Values that follow the history."""
    stride: int = Field(4, ge=1)
    """Values between the starts of two windows."""
    most_held_out: int | None = Field(None, ge=1)
    """Evaluate on at most this many of the windows that `data.holdout` takes from a source. By default, all."""
    bos: bool = False
    """Begin each window with BOS, or else EOS, even if the tokenizer adds none."""
    bins: int = Field(10_000, ge=2, le=1_000_000)
    """Equal bins between the limits."""
    low: float = -1.0
    """The lower limit, after scaling."""
    high: float = 1.0
    """The upper limit, after scaling."""
    decimals: int = Field(4, ge=0, le=15)
    """Decimals in a token's spelling."""
    separator: str = " "
    """Text between two tokens."""
    flag: str = "###"
    """Text on both sides of a token's number."""
    gap: str = Field("Nan", min_length=1)
    """The spelling of a missing value."""

    def midpoints(self) -> list[float]:
        width = (self.high - self.low) / self.bins
        return [self.low + (index + 0.5) * width for index in range(self.bins)]

    def tokens(self) -> list[str]:
        """One token for each bin, in order, and then the gap's."""
        numbers = [f"{midpoint:z.{self.decimals}f}" for midpoint in self.midpoints()]
        return [f"{self.flag}{spelling}{self.flag}" for spelling in [*numbers, self.gap]]

    @model_validator(mode="after")
    def _tokens_are_distinct(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        # Spelling out every token is slow, and numbers this far apart cannot round alike.
        far_apart = (self.high - self.low) / self.bins > 1.5 * 10**-self.decimals
        if far_apart and not re.search(r"\d", self.gap):
            return self
        if (distinct := len(set(self.tokens()))) <= self.bins:
            raise ValueError(
                f"{self.bins + 1:,} tokens would share {distinct:,} spellings; "
                "use more decimals or fewer bins"
            )
        return self
