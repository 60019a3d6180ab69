"""`load` and `merge`: a finished run's model, in memory or as a merged folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function, open_for_loading
from runner.export import rebuild
from runner.runs.checksums import CHECKSUMS
from runner.runs.folder import Run


@dataclass(frozen=True)
class Merge:
    """A run's `model/` folder, which plain transformers can load, after `merge` has checked it."""

    run: Run
    path: Path
    is_new: bool
    """Whether `merge` wrote the `model/` folder. If not, it was already there and undamaged."""
    max_difference: float
    """The largest difference between the logits of the saved model and of the trained one."""
    has_checksums: bool
    """Whether `model/` has checksums. Without them, the only damage noticed is a truncated file."""

    def as_json(self) -> dict[str, Any]:
        return self.run.summary.as_json()


@api_function
def load(
    run: RunReference, output_dir: str | Path = "outputs", *, trust_code: bool = False
) -> tuple[Any, Any]:
    """Returns the trained model of a run, and its tokenizer."""
    import runner.system.preload  # noqa: F401
    from runner.model.loader import load_trained

    opened = open_for_loading(run, output_dir, trust_code)
    rebuild.make_loadable(opened)
    loaded = load_trained(opened)
    return loaded.model, loaded.tokenizer


@api_function
def merge(
    run: RunReference, *, output_dir: str | Path = "outputs", trust_code: bool = False
) -> Merge:
    """Merges a finished run's adapter into its base as `model/`, if that folder is missing.

    It also rebuilds the run's saved adapter or model if that is lost or damaged.
    """
    opened = open_for_loading(run, output_dir, trust_code)
    opened.require_finished()
    rebuilt = rebuild.repair(opened, reread=True)
    is_new = opened.model_dir in rebuilt or rebuild.merge(opened)
    return Merge(
        run=opened,
        path=opened.model_dir,
        is_new=is_new,
        max_difference=opened.summary.exports["model"].max_difference,
        has_checksums=(opened.model_dir / CHECKSUMS).exists(),
    )
