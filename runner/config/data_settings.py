"""The recipe's `data` section: which rows are read, and how they become training examples."""

import warnings
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from runner.config.answer_schema import SchemaSetting
from runner.config.column_formats import ColumnSetting
from runner.config.data_folders import data_suffix
from runner.config.scores import Choices, SetName
from runner.config.section import Count, Fraction, OneOrMore, Section, Seed, Switch, Word
from runner.config.sources import Column, Format, Series, Source, Transform

TEXT_ROW_TOKENS = 2048
"""The most tokens in an example of plain text, unless `data.max_length` is set."""
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
Sources = Annotated[list[Source], Field(min_length=1), OneOrMore]
# The key hides only `BaseModel.schema`, a deprecated method that nothing calls.
warnings.filterwarnings("ignore", 'Field name "schema" in "Data" shadows', UserWarning)


class Data(Section):
    """The `data` section: the sources of rows, the held-out split, and how rows are tokenized."""

    train: Sources
    """The training data, as one source or a list of sources."""
    eval: Sources | None = None
    """The held-out data, as one source or a list of sources. If it is not set, `data.holdout` takes held-out rows from the training data."""
    holdout: Fraction = 0.1
    """The fraction of the training rows that is held out for evaluation when `data.eval` is not set. With 0, every row is trained on."""
    max_held_out: Count | Literal["auto"] | None = "auto"
    """The most rows that `data.holdout` takes. All other rows are trained on. `auto` allows 1,000 rows, or as many as hold about a million characters if that is fewer, and `null` sets no limit."""
    split_by: Literal["prompt", "row"] = "prompt"
    """What stays on one side of the held-out split. With `prompt`, rows that open with the same prompt do, whatever its case or spacing, and no prompt is held out that an earlier stage has trained on. With `row`, only exact copies do, and preference pairs or GRPO rows with the same whole prompt."""
    split_seed: Seed = 0
    """The random seed that decides which rows are held out, and which rows `data.max_rows` samples. The top-level `seed` has no effect on either."""
    max_rows: Count | None = None
    """The number of training rows to keep, as a random sample that is taken before tokenizing. A smaller sample lies within a larger one, class labels keep their shares, and the held-out rows stay the same."""
    group_by: Word | None = None
    """The name of a field that marks related rows. Rows with the same value in that field are either all trained on or all held out."""
    format: Format = "auto"
    """The format of the rows. `auto` detects it from the names of their fields."""
    columns: dict[Column, ColumnSetting] = {}
    """A mapping from the column names that the runner expects to the fields of your data, as in `{prompt: ticket, completion: reply}`. A dotted name such as `request.text` reaches into an object, and a format such as `"{schema} Q: {question}"` builds a text from several fields."""
    transform: Transform | None = None
    """Your own function, written as `{_target_: module.function}`, optionally with keyword `args`. It takes each record of the data, and returns a record, a list of records, or `None` to leave the record out. Its code counts in the run's id."""
    labels: Literal["auto", "stored"] = "auto"
    """How answers are spelt that a file stores in another form. `auto` uses the names that a Parquet file, an Arrow file or a Hub data set gives its classes, writes a column of whole numbers without `.0`, and writes a column of lists or objects that `to_csv` printed as JSON. `stored` trains all of these as they are stored."""
    images: Literal["local", "fetch", "refuse"] = "local"
    """Which images a row may have. `local` reads files and the bytes in the data, `fetch` also downloads `http` and `https` URLs, and with `refuse` a row that has an image is a bad row."""
    ignore: Annotated[list[Word], OneOrMore] = []
    """The names of fields that the runner must not read. Use it when a field such as `context` or `label` means something else in your data than the runner assumes."""
    template: str = "auto"
    """The chat template: `model` for the model's own, one of the built-in `alpaca`, `chatml` and `plain`, the path of a Jinja file, or the text of a template. `auto` uses the model's template if it has one, and otherwise `alpaca`."""
    template_args: dict[str, Any] = {}
    """Variables that are passed to the chat template, such as `{enable_thinking: false}` or `{date: 2025-01-31}`. They are saved with the model."""
    system: Word | None = Field(None, min_length=1)
    """The system prompt that is added to every conversation that has none. It is saved with the model."""
    reasoning: Literal["auto", "inline", "drop"] = "inline"
    """How the reasoning that comes with an answer is trained. `inline` and `auto` both use the chat template's own format for reasoning. If the template has no such format, `inline` puts the reasoning before the answer in `<think>` tags, and `auto` leaves it out. `drop` never trains reasoning."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in one row. By default, the limit is the model's context length, and for plain text it is at most 2,048."""
    blocks: Switch = False
    """Whether to concatenate the plain-text rows and cut the result into blocks of `data.max_length` tokens."""
    loss_on: Literal["responses", "last", "all"] = "responses"
    """Which tokens of a conversation count in the loss. `responses` trains every assistant answer, `last` only the last answer, and `all` the whole conversation. In plain text, every token always counts."""
    too_long: Literal["auto", "cut", "split", "drop", "stop"] = "auto"
    """What happens to a row that exceeds the length limit. `cut` truncates the row, `drop` leaves it out, and `stop` stops the run. `split` continues plain text in further rows, and truncates a conversation. `auto` splits plain text too, truncates a conversation only if you set `data.max_length`, and stops the run in every other case, including an example cut from a numeric series."""
    bad_rows: Literal["stop", "drop"] = "stop"
    """Whether a row that cannot be read stops the run or is dropped."""
    series: Series = Series.model_construct()
    """The settings that turn a numeric series into tokens."""
    choices: Choices = None
    """The only answers that the model may generate, such as the labels of a classification task. Give a list, or `auto` to take the answers of the training rows."""
    schema: SchemaSetting = None  # type: ignore[assignment]
    """The JSON Schema that every answer follows. Write it in the recipe, give the path of a JSON or YAML file with one, or use `auto` to infer it from the training answers. Generation is restricted to the schema, and answers are trained in its order of keys."""
    max_new_tokens: Count | None = None
    """The most tokens that are generated for an answer that `metrics` score. The default is the length of the longest held-out answer plus 50%, and at least 16 tokens more than that answer. Under GRPO, the default is `objective.max_new_tokens`."""
    shots: Annotated[int, Field(ge=0, le=1000, strict=True)] = 0
    """The number of rows of `data.train` that go before each prompt as examples, when `eval`, `generate` or `serve` is given a model that is no run. Training refuses this key."""
    also_eval: dict[SetName, Sources] = {}
    """Additional held-out sets, each under a name of your choice. For example, with `{general: FILE}` the loss on that file is reported as `general/eval_loss`."""

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: list[Source]) -> list[Source]:
        if len({source.weight is None for source in sources}) > 1:
            raise ValueError("give every source a weight, or none")
        return sources

    def complete(self, source: Source) -> Source:
        """Returns the source with the section's format, columns and transform where it sets none."""
        settings = {
            "format": source.format or self.format,
            "columns": self.columns if source.columns is None else source.columns,
            "transform": self.transform if source.transform is None else source.transform,
        }
        return source.model_copy(update=settings)

    def with_training_names(self, source: Source) -> Source:
        """Returns a held-out table with the column `names` of the training data, if it has none."""
        named = next((each for each in self.train if each.names), None)
        if not named or source.names:
            return source
        suffix = data_suffix(Path(source.path))
        is_table = suffix in TABLE_SUFFIXES or suffix == data_suffix(Path(named.path))
        return source.model_copy(update={"names": named.names}) if is_table else source

    @property
    def transforms(self) -> list[Transform]:
        """The distinct transforms of the training sources and of all held-out sets."""
        sources = chain(self.train, self.eval or [], *self.also_eval.values())
        transforms = [self.transform, *(source.transform for source in sources)]
        return list({str(each): each for each in transforms if each}.values())

    @property
    def local_sources(self) -> list[Source]:
        """The sources of `data.train` and `data.eval` that are on disk rather than on the Hub."""
        return [source for source in [*self.train, *(self.eval or [])] if not source.on_hub]

    @property
    def has_series(self) -> bool:
        return any(self.complete(source).format == "series" for source in self.train)
