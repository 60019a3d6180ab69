"""The settings of one data source, and the settings that turn a numeric series into tokens."""

import glob
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from runner.config.column_formats import ColumnSetting
from runner.config.data_folders import (
    DATA_SUFFIXES,
    Listing,
    data_suffix,
    list_folder,
    list_named,
)
from runner.config.scores import has_target
from runner.config.section import OneOrMore, Section, Switch, Word
from runner.errors import UserError, did_you_mean

Format = Literal["auto", "text", "prompt_completion", "alpaca", "messages", "sharegpt", "series"]
Column = Literal[
    "text", "prompt", "completion", "system", "instruction", "input", "output",
    "messages", "conversations", "tools", "history", "context", "values", "series",
    "chosen", "rejected", "images",
]  # fmt: skip

SAMPLES = Path(__file__).parent.parent / "samples"
SAMPLE_PREFIX = "sample:"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _as_transform(value: Any) -> Any:
    """Validates a `transform`. A bare name stands for its `_target_`, and `false` for none."""
    if value in (False, {}):
        return {}
    transform = {"_target_": value} if isinstance(value, str) else value
    if not isinstance(transform, dict) or not has_target(transform):
        raise ValueError("write {_target_: module.function}, without a folder or .py")
    if unknown := transform.keys() - {"_target_", "args"}:
        raise ValueError(f"{min(unknown)} is unknown; put keyword arguments under `args`")
    if not isinstance(transform.get("args", {}), dict):
        raise ValueError("args is a mapping of keyword arguments, as in {limit: 3}")
    return {key: transform[key] for key in ("_target_", "args") if transform.get(key)}


def _distinct_names(names: list[str]) -> list[str]:
    if len({name.strip().casefold() for name in names}) < len(names):
        raise ValueError("give each column a name of its own")
    return names


Transform = Annotated[dict[str, Any], BeforeValidator(_as_transform)]
"""A user's function under `_target_`, with any `args`. An empty dict stands for no function."""
Names = Annotated[list[Word], Field(min_length=1), OneOrMore, AfterValidator(_distinct_names)]


class Source(Section):
    """One entry of `data.train`, `data.eval` or `data.also_eval`: where rows are read, and how."""

    path: Word
    """Where the rows come from: a file, a folder of data files or of images, a glob, a Hub data set, or `sample:NAME` for a bundled sample. A source that is written as a bare string sets only this key."""
    format: Format | None = None
    """The format of this source's rows, which overrides `data.format`."""
    columns: dict[Column, ColumnSetting] | None = None
    """The column mapping for this source, which overrides `data.columns`."""
    transform: Transform | None = None
    """The transform for this source, which overrides `data.transform`. With `false`, the source has none."""
    names: Names | None = None
    """The names of the columns of a table that has no header, in their order. A table in `data.eval` or `data.also_eval` that has no header takes the names of the first training source that has any."""
    weight: float | None = Field(None, gt=0)
    """This source's share of the rows in an epoch, relative to the weights of the other sources. Without weights, the sources are concatenated."""
    encoding: str | None = None
    """The text encoding of the source's files, such as `cp1251`. Set it when the encoding is not detected correctly."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The character that separates the cells of a CSV file. Set it when the separator is not detected correctly."""
    quoting: Switch = True
    """Whether quotation marks in a CSV or TSV file enclose cells. With `false`, they are read as ordinary characters, so each line is one row."""
    split: str = "train"
    """The split to read from a Hub data set or a folder. A slice such as `train[:1000]` reads only those rows."""
    subset: Word | None = None
    """The subset (configuration) to read from a Hub data set, the sheet to read from a workbook, or the key that holds the rows of a JSON file."""
    revision: Word | None = None
    """The branch, tag or commit to read when the data set comes from the Hub."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if type(value) in (str, int) else value

    @property
    def on_hub(self) -> bool:
        """Whether the path names a data set on the Hub rather than local files."""
        path = Path(self.path)
        return bool(
            HUB_ID.fullmatch(self.path)
            and data_suffix(path) not in DATA_SUFFIXES
            and not path.parent.is_dir()
        )

    @property
    def local_path(self) -> Path:
        is_sample = self.path.startswith(SAMPLE_PREFIX)
        return SAMPLES / self.path.removeprefix(SAMPLE_PREFIX) if is_sample else Path(self.path)

    def listing(self) -> Listing:
        """Returns the local files that the source reads, and those that it leaves out."""
        path = self.local_path
        if path.is_dir():
            return list_folder(path, self.split)
        matches = [path] if path.is_file() else map(Path, glob.glob(self.path, recursive=True))
        if files := sorted(file for file in matches if file.is_file()):
            return list_named(files, self.split, path)
        siblings = [file.name for file in path.parent.glob("*")]
        raise UserError(f"No file matches {path}.{did_you_mean(path.name, siblings)}")

    def files(self) -> list[Path]:
        """Returns the local files that the source reads, in a fixed order."""
        return self.listing().files


class Series(Section):
    """The `data.series` section: how a numeric series is cut into windows and written as tokens."""

    history: int = Field(64, ge=1)
    """The number of past values from which the model forecasts, in each example cut from a numeric series. The whole example is scaled by the range of these values."""
    horizon: int = Field(8, ge=1)
    """The number of values to forecast, which follow the `data.series.history` past values in each example cut from a numeric series."""
    stride: int = Field(4, ge=1)
    """The number of values between the starts of two consecutive examples (sliding windows) cut from a numeric series."""
    most_held_out: int | None = Field(None, ge=1)
    """The most held-out examples (sliding windows over a numeric series) of each data source that are evaluated, out of those that `data.holdout` takes. By default, all of them are."""
    bos: bool = False
    """Whether each example cut from a numeric series starts with the BOS token even if the tokenizer does not add one. If the tokenizer has no BOS token, EOS is used."""
    bins: int = Field(10_000, ge=2, le=1_000_000)
    """The number of equally wide bins between `data.series.low` and `data.series.high` into which the scaled values of a numeric series are quantized. Each bin gets its own token."""
    low: float = -1.0
    """The lower end of the range that is divided into bins, one token each, for a numeric series. It applies to the values after each example has been scaled."""
    high: float = 1.0
    """The upper end of the range that is divided into bins, one token each, for a numeric series. It applies to the values after each example has been scaled."""
    decimals: int = Field(4, ge=0, le=15)
    """The number of decimal places in a token that stands for a value of a numeric series, such as the four in `###0.3571###`."""
    separator: str = " "
    """The text that is put between the tokens of two consecutive values of a numeric series."""
    flag: str = "###"
    """The marker on both sides of the number in a token that stands for a value of a numeric series, such as the `###` in `###0.3571###`."""
    gap: str = Field("Nan", min_length=1)
    """The text that replaces the number in the token for a missing value of a numeric series."""

    def midpoints(self) -> list[float]:
        """Returns, in ascending order, the centres of the bins for a series' scaled values."""
        width = (self.high - self.low) / self.bins
        return [self.low + (index + 0.5) * width for index in range(self.bins)]

    def tokens(self) -> list[str]:
        """Returns a token for each bin of a series' values, in order, then the gap token.

        The gap token stands for a missing value.
        """
        numbers = [f"{midpoint:z.{self.decimals}f}" for midpoint in self.midpoints()]
        return [f"{self.flag}{spelling}{self.flag}" for spelling in [*numbers, self.gap]]

    @model_validator(mode="after")
    def _tokens_are_distinct(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        # Listing every token is slow, and numbers this far apart cannot round to the same text.
        far_apart = (self.high - self.low) / self.bins > 1.5 * 10**-self.decimals
        if far_apart and not re.search(r"\d", self.gap):
            return self
        distinct = len(set(self.tokens()))
        if distinct <= self.bins:
            raise ValueError(
                f"{self.bins + 1:,} tokens would share {distinct:,} spellings; "
                "use more decimals or fewer bins"
            )
        return self
