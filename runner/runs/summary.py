"""What a run reports: `summary.json`, and its parts, each of which has one writer."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from runner.config.private import hide

FORMAT_VERSION = 1
Status = Literal["running", "finished", "interrupted", "paused", "failed"]
_OWN_FIELDS = ("eval_loss", "eval_bits_per_byte")


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Alert(_Record):
    step: int
    level: Literal["warn", "error"]
    title: str
    text: str


class Lineage(_Record):
    base_model: str | None = None
    base_revision: str | None = None
    """A Hub commit, or the digest of a folder's files."""
    base_files: dict[str, str] = {}
    """The digest of each of those files."""
    base_run: str | None = None
    init_from: str | None = None
    data_hashes: dict[str, str] = {}
    held_out_hash: str | None = None
    """Equal for runs whose held-out scores can be compared."""
    tokenizer_hash: str | None = None
    library_versions: dict[str, str] = {}
    device: str | None = None


class DataCounts(_Record):
    formats: dict[str, int] = {}
    template: str | None = None
    """None when there is no conversation in the data."""
    max_length: int = 0
    rows_read: int = 0
    rows_cut: int = 0
    rows_split: int = 0
    rows_dropped_too_long: int = 0
    rows_dropped_bad: int = 0
    rows_with_special_tokens: int = 0
    rows_marked_bad: int = 0
    """Left out, as the data marks all their answers as bad or as not to be trained."""
    pairs_equal: int = 0
    """Left out, as their two sides are the same, or are once they are cut."""
    tokens_lost: int = 0
    """From the ends of the rows that were cut."""
    conversations_split: int = 0
    """Into several examples, so that each answer follows the prompt that it is served with."""
    parts_left_out: dict[str, int] = {}
    """What the template has no form for: `reasoning`, `text_beside_calls`, `tools`, `greetings`."""
    unused_fields: list[str] = []


class Verification(_Record):
    """How far the logits of an export, read back from disk, are from its origin's."""

    max_difference: float
    relative_difference: float
    tolerance: float


class Counters(_Record):
    """What the trainer counts."""

    steps: int = 0
    train_loss: float | None = None
    stopped_early: bool = False
    tokens_seen: int = 0
    trained_tokens: int = 0
    training_seconds: float = 0.0
    """Inside optimizer steps: no loading, evaluating or saving."""
    tokens_per_second: float | None = None
    tokens_per_pass: int | None = None
    threads: int | None = None
    """The CPU threads of each process. In a sweep, this is the trial's share of the cores."""


class Scores(_Record):
    """What the evaluator finds, by the metrics' names."""

    scores: dict[str, float] = {}
    initial_scores: dict[str, float] = {}
    best_step: int | None = None
    # Copies from the two above. Runs of commit 30ad813 have only these.
    initial_eval_loss: float | None = None
    initial_eval_bits_per_byte: float | None = None
    eval_loss: float | None = None
    eval_bits_per_byte: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_both_places(cls, stored: dict[str, Any]) -> dict[str, Any]:
        for when in ("", "initial_"):
            own = {name: stored.get(when + name) for name in _OWN_FIELDS}
            scores = stored.get(f"{when}scores") or {n: x for n, x in own.items() if x is not None}
            stored = stored | {f"{when}scores": scores} | {when + n: scores.get(n) for n in own}
        return stored


Rows = dict[str, list[list[float]]]
"""For each score, two numbers for each held-out row, in the order of the rows' digests."""


class RowScores(_Record):
    """`row_scores.json`: what intervals and comparisons are computed from."""

    rows: Rows = {}
    initial_rows: Rows = {}
    sets: dict[str, str] = {}
    """A digest of the rows of each set. The run's own has no name."""


class Usage(_Record):
    """What the recorder notes."""

    elapsed_seconds: float = 0.0
    peak_memory_mb: float | None = None
    peak_memory_percent: float | None = None
    """Of the card, on a CUDA GPU."""
    alerts: list[Alert] = []


class Summary(Usage, Scores, Counters):
    format_version: int = FORMAT_VERSION
    id: str | None = None
    """None only for a sweep's trial that failed before it had a folder."""
    name: str
    path: str | None = None
    status: Status
    error: str | None = None
    planned_steps: int | None = None
    resumed_from: int | None = None
    train_examples: int | None = None
    eval_examples: int | None = None
    base_parameters: int | None = None
    trainable_parameters: int | None = None
    trainable_percent: float | None = None
    intervals: dict[str, tuple[float, float]] = {}
    """95% intervals of `scores`. One held-out row gives none."""
    initial_intervals: dict[str, tuple[float, float]] = {}
    scored_with: str | None = None
    """A digest of the metrics, choices and further sets that `scores` come from, if any."""
    padded_because: str | None = None
    data: DataCounts | None = None
    exports: dict[str, Verification] = {}
    lineage: Lineage | None = None

    def updated(self, changes: dict[str, Any]) -> Self:
        return self.model_validate(self.model_dump() | changes)

    def without(self, private: list[str]) -> Self:
        """With these texts hidden wherever a name, a path or a message may hold them."""
        shown = self.model_dump(include={"name", "path", "error"})
        changes = hide(private, shown)
        changes["alerts"] = [x.model_dump() | {"text": hide(private, x.text)} for x in self.alerts]
        if lineage := self.lineage:
            places = hide(private, lineage.model_dump(include={"base_model", "init_from"}))
            files = {hide(private, file): digest for file, digest in lineage.data_hashes.items()}
            changes["lineage"] = lineage.model_copy(update=places | {"data_hashes": files})
        return self.updated(changes)

    def as_json(self) -> dict[str, Any]:
        first = ("format_version", "id", "name", "path", "status")
        return dict.fromkeys(first) | self.model_dump(mode="json") | self.scores
