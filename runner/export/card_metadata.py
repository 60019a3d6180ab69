"""Writes the YAML metadata of a model card, which the Hub reads, and keeps secrets out of cards."""

import math
import re
from functools import partial
from pathlib import PurePath
from typing import Any

from runner.config.private import hide
from runner.config.schema import Recipe
from runner.config.scores import ScoreName
from runner.runs.summary import Lineage, Summary
from runner.scoring.metrics import metric_named

_SECRET_KEY = re.compile(r"(^|_)(token|secret|password|api_key)$")
_SECRET_VALUE = re.compile(r"\b(hf_|sk-)[\w-]{16,}|(?<=://)[^/\s]+@")


def _without_secrets(value: Any) -> Any:
    """Returns the value without what looks like a credential, and with paths cut to file names."""
    if isinstance(value, dict):
        return {
            key: _without_secrets(item)
            for key, item in value.items()
            if not _SECRET_KEY.search(key)
        }
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str):
        path = PurePath(value)
        return path.name if path.is_absolute() else _SECRET_VALUE.sub("[removed]", value)
    return value


def publishable(private: list[str], value: Any) -> Any:
    """Returns the value without credentials, absolute paths and the strings in `private`.

    Those are the recipe's values that must not be shared, such as environment variables.
    """
    return _without_secrets(hide(private, value))


def _task(summary: Summary) -> str:
    return "image-text-to-text" if summary.has_images else "text-generation"


def origin_metadata(
    recipe: Recipe, summary: Summary, lineage: Lineage, is_adapter: bool
) -> dict[str, Any]:
    """Returns the metadata that says what the model is, and what it was made from.

    It leaves out a base model or data set whose name holds a credential, an absolute path or a
    value from the recipe's `private` list, such as an environment variable's.
    """
    public = partial(publishable, recipe.private)
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": _task(summary),
        "tags": ["recipe-runner"],
    }
    if recipe.adapter.kind != "none":
        metadata["tags"].append(recipe.adapter.kind)
    if recipe.model.revision and recipe.model.source == public(recipe.model.source or []):
        metadata["base_model"] = lineage.base_model
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    on_hub = [source.path for source in recipe.data.train if source.on_hub]
    if datasets := [path for path in on_hub if path == public(path)]:
        metadata["datasets"] = datasets
    return metadata


def _dataset(recipe: Recipe, set_name: str) -> dict[str, str]:
    """Returns the name of a held-out set, which for local data is only that of its first file."""
    data = recipe.data
    source = (data.also_eval.get(set_name) or data.eval or data.train)[0]
    path = publishable(recipe.private, source.path)
    name = path if source.on_hub else PurePath(path).name
    is_split_off = not (set_name or data.eval)
    return {"type": name, "name": f"Held-out rows of {name}" if is_split_off else set_name or name}


def results_metadata(recipe: Recipe, summary: Summary) -> dict[str, Any]:
    """Returns the `model-index` with the scores on each held-out set, or nothing without scores."""
    by_set: dict[str, list[dict[str, Any]]] = {}
    for name, score in summary.scores.items():
        set_name, metric = ScoreName.parse(name)
        if math.isfinite(score):
            entry = {"type": metric, "name": metric_named(metric).title, "value": round(score, 4)}
            by_set.setdefault(set_name, []).append(entry)
    results = [
        {"task": {"type": _task(summary)}, "dataset": _dataset(recipe, name), "metrics": metrics}
        for name, metrics in by_set.items()
    ]
    model = {"name": publishable(recipe.private, summary.name), "results": results}
    return {"model-index": [model]} if results else {}
