"""What a run reports: `summary.json`, and the part of it that a checkpoint carries."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1
Status = Literal["running", "finished", "interrupted", "paused", "failed"]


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


class Verification(_Record):
    """How far the logits of an export, read back from disk, are from its origin's."""

    max_difference: float
    relative_difference: float
    tolerance: float


class Counters(_Record):
    format_version: int = FORMAT_VERSION
    steps: int = 0
    train_loss: float | None = None
    initial_eval_loss: float | None = None
    initial_eval_bits_per_byte: float | None = None
    eval_loss: float | None = None
    eval_bits_per_byte: float | None = None
    best_step: int | None = None
    stopped_early: bool = False
    tokens_seen: int = 0
    trained_tokens: int = 0
    elapsed_seconds: float = 0.0
    training_seconds: float = 0.0
    """Inside optimizer steps: no loading, evaluating or saving."""
    tokens_per_second: float | None = None
    peak_memory_mb: float | None = None
    peak_memory_percent: float | None = None
    """Of the card, on a CUDA GPU."""
    tokens_per_pass: int | None = None
    alerts: list[Alert] = []


class Progress(Counters):
    """With the weights and the optimizer, all that resuming needs: `steps` fixes the rows."""

    done: bool = False
    interval_loss_sum: float = 0.0
    interval_tokens: int = 0
    best_scores: dict[str, float] = {}
    evaluations_since_best: int = 0
    library_versions: dict[str, str] = {}


class Summary(Counters):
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
    padded_because: str | None = None
    data: DataCounts | None = None
    exports: dict[str, Verification] = {}
    lineage: Lineage | None = None

    def take(self, progress: Progress) -> None:
        for name in Counters.model_fields:
            setattr(self, name, getattr(progress, name))

    def as_json(self) -> dict[str, Any]:
        first = ("format_version", "id", "name", "path", "status")
        return dict.fromkeys(first) | self.model_dump(mode="json")
