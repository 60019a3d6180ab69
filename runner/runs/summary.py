"""Defines the content of a run's `summary.json` and `row_scores.json`.

The trainer writes the `Counters`, the `Evaluator` the `Scores`, and the `Recorder` the `Usage`.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from runner.config.private import hide
from runner.config.scores import ScoreName

FORMAT_VERSION = 1
Status = Literal["running", "finished", "interrupted", "paused", "failed"]
_SCORES_WITH_A_FIELD = ("eval_loss", "eval_bits_per_byte")


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Alert(_Record):
    """A warning or error raised during training, which the summary and the tracker keep."""

    step: int
    level: Literal["warn", "error"]
    title: str
    text: str


class Lineage(_Record):
    """The base model, data, libraries and device that a run was made from."""

    base_model: str | None = None
    base_revision: str | None = None
    """The base model's Hub commit or, for a local model, one digest of its folder's files."""
    base_files: dict[str, str] = {}
    """The digest of each file of a local base model, by file name."""
    base_run: str | None = None
    """The id of the run whose merged model is the base, if there is one."""
    init_from: str | None = None
    data_hashes: dict[str, str] = {}
    """The digest of each local data file, and the commit of each Hub data set, by path."""
    held_out_hash: str | None = None
    """A digest of the held-out rows. Runs' held-out scores are comparable only if it is equal."""
    tokenizer_hash: str | None = None
    library_versions: dict[str, str] = {}
    device: str | None = None
    git_commit: str | None = None
    """The commit of the git repository that holds the recipe's folder, if there is one."""
    git_dirty: bool | None = None
    """Whether that repository had changes that were not committed."""


class DataCounts(_Record):
    """Counts of the data rows that were read, and of those truncated, split or left out."""

    formats: dict[str, int] = {}
    """The number of rows in each data format."""
    images: int = 0
    """The number of images in the rows that were read."""
    template: str | None = None
    """The name of the chat template, or None if the data has no conversations."""
    max_length: int = 0
    rows_read: int = 0
    rows_cut: int = 0
    rows_split: int = 0
    rows_dropped_too_long: int = 0
    rows_dropped_bad: int = 0
    rows_with_special_tokens: int = 0
    rows_marked_bad: int = 0
    """The number of rows left out because the data marks all their answers as bad or ignored."""
    pairs_equal: int = 0
    """The number of preference pairs left out because truncation made chosen and rejected equal."""
    tokens_lost: int = 0
    """The number of tokens that truncation removed from the ends of rows."""
    conversations_split: int = 0
    """The number of conversations that were split into several examples.

    Splitting makes each answer follow exactly the prompt that it will be served with.
    """
    parts_left_out: dict[str, int] = {}
    """Counts of the conversation parts that were left out because the template cannot render them.

    The keys are `reasoning`, `text_beside_calls`, `tools` and `greetings`, which are assistant
    turns before the first user turn.
    """
    unused_fields: list[str] = []


class Verification(_Record):
    """How much the logits of a saved and reloaded model differ from those of the one in memory."""

    max_difference: float
    relative_difference: float
    tolerance: float


class Counters(_Record):
    """The part of a run's summary that the trainer counts: steps, tokens, loss and speed."""

    steps: int = 0
    train_loss: float | None = None
    stopped_early: bool = False
    tokens_seen: int = 0
    trained_tokens: int = 0
    training_seconds: float = 0.0
    """The time spent in optimizer steps, without loading, evaluating or saving."""
    tokens_per_second: float | None = None
    tokens_per_pass: int | None = None
    """The token budget of one micro-batch."""
    threads: int | None = None
    """The number of CPU threads of each process. A sweep's trial has only a share of the cores."""
    torch_compiled: bool = False
    """Whether the latest step ran through `torch.compile`."""
    not_compiled_because: str | None = None
    """The reason why it did not, if one was recorded."""


class Scores(_Record):
    """The part of a run's summary that holds its held-out scores, before and after training."""

    scores: dict[str, float] = {}
    initial_scores: dict[str, float] = {}
    best_step: int | None = None
    # These fields repeat entries of `scores` and `initial_scores`. Runs of the first release have
    # only these fields.
    initial_eval_loss: float | None = None
    initial_eval_bits_per_byte: float | None = None
    eval_loss: float | None = None
    eval_bits_per_byte: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _sync_score_fields(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Keeps fields such as `eval_loss` equal to their values in the dict `scores`.

        The fields are set from the dict, or the dict from the fields if it is empty. The same is
        done for the scores before training, in `initial_scores`.
        """
        synced = dict(stored)
        for prefix in ("", "initial_"):
            scores = stored.get(f"{prefix}scores")
            if not scores:
                fields = {name: stored.get(prefix + name) for name in _SCORES_WITH_A_FIELD}
                scores = {name: value for name, value in fields.items() if value is not None}
            synced[f"{prefix}scores"] = scores
            for name in _SCORES_WITH_A_FIELD:
                synced[prefix + name] = scores.get(name)
        return synced


Rows = dict[str, list[list[float]]]
"""Maps a score's name to two numbers for each held-out row, in the order of the rows' digests.

The numbers are the row's numerator and denominator or, for macro F1, its predicted and true class.
"""


class RowScores(_Record):
    """The per-row scores in `row_scores.json`, for confidence intervals and comparisons of runs."""

    rows: Rows = {}
    initial_rows: Rows = {}
    sets: dict[str, str] = {}
    """A digest of each held-out set's rows, by set name. The main set's name is empty."""
    groups: dict[str, list[int]] = {}
    """A number for each row of each set, by set name. Rows that are not independent share theirs.

    It is empty for a run that was stored without groups, whose rows then count as independent.
    """
    groups_by_score: dict[str, list[int]] = {}
    """The groups of each score that covers only some of its set's rows, or has its own."""
    definitions: dict[str, str] = {}
    """A digest for each score whose metric has `args`, or has been revised since its release."""

    def groups_of(self, score: str) -> list[int] | None:
        """Returns the group of each row in `rows[score]`, or None if the groups are not stored."""
        held_out_set = ScoreName.parse(score).held_out_set
        return self.groups_by_score.get(score) or self.groups.get(held_out_set)


class Usage(_Record):
    """The part of a run's summary that holds its time, its peak memory and its alerts."""

    elapsed_seconds: float = 0.0
    peak_memory_mb: float | None = None
    peak_memory_percent: float | None = None
    """The peak memory as a percentage of the GPU's total. It is set only on CUDA."""
    alerts: list[Alert] = []


class Summary(Usage, Scores, Counters):
    """The content of a run's `summary.json`: its status, counts, scores and lineage."""

    format_version: int = FORMAT_VERSION
    id: str | None = None
    """The run's id. It is None only for a sweep's trial that failed before it had a folder."""
    name: str
    path: str | None = None
    status: Status
    error: str | None = None
    planned_steps: int | None = None
    resumed_from: int | None = None
    """The step from which the run was last resumed, or None if it never was."""
    train_rows: int | None = None
    """The number of data rows that were sampled for training, before any was split or dropped."""
    train_examples: int | None = None
    eval_examples: int | None = None
    base_parameters: int | None = None
    trainable_parameters: int | None = None
    trainable_percent: float | None = None
    intervals: dict[str, tuple[float, float]] = {}
    """The 95% confidence interval of each score that has one."""
    initial_intervals: dict[str, tuple[float, float]] = {}
    no_interval_because: dict[str, str] = {}
    """The reason for each score that has no interval, such as too few independent rows."""
    initial_no_interval_because: dict[str, str] = {}
    overlap: dict[str, int] = {}
    """The number of held-out rows whose prompt was trained on, also by an earlier stage, by set."""
    scored_with: str | None = None
    """A digest of the `metrics`, `data.choices` and `data.also_eval` used to score the run."""
    padded_because: str | None = None
    """The reason why rows were padded instead of packed, or None if they were packed."""
    data: DataCounts | None = None
    exports: dict[str, Verification] = {}
    lineage: Lineage | None = None

    @property
    def has_images(self) -> bool:
        """Whether any row of the run's data has an image."""
        return bool(self.data and self.data.images)

    @property
    def has_row_scores(self) -> bool:
        """Whether the run has written `row_scores.json`, from which its intervals are computed."""
        return bool(self.intervals or self.no_interval_because)

    def updated(self, changes: dict[str, Any]) -> Self:
        """Returns a validated copy of the summary with these fields changed."""
        return self.model_validate(self.model_dump() | changes)

    def without(self, private: list[str]) -> Self:
        """Returns a copy with the secrets in `private` masked in names, paths and messages."""
        changes = hide(private, self.model_dump(include={"name", "path", "error"}))
        changes["alerts"] = [
            alert.model_dump() | {"text": hide(private, alert.text)} for alert in self.alerts
        ]
        if lineage := self.lineage:
            paths = hide(private, lineage.model_dump(include={"base_model", "init_from"}))
            files = {hide(private, file): digest for file, digest in lineage.data_hashes.items()}
            changes["lineage"] = lineage.model_copy(update=paths | {"data_hashes": files})
        return self.updated(changes)

    def as_json(self) -> dict[str, Any]:
        """Returns the summary as a JSON object, in which each score is also a top-level key."""
        first = ("format_version", "id", "name", "path", "status")
        return dict.fromkeys(first) | self.model_dump(mode="json") | self.scores
