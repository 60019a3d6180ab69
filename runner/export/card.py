"""The model card in `adapter/` and `model/`. It is made to be published: no paths, no secrets."""

import re
from pathlib import PurePath
from typing import Any

from runner.config.private import hide
from runner.config.yaml_files import escape, recipe_settings, to_yaml
from runner.evaluation.metrics import score_lines
from runner.runs import storage
from runner.runs.checksums import CARD
from runner.runs.folder import Run
from runner.runs.summary import Lineage, Summary

_SECRET_KEY = re.compile(r"(^|_)(token|secret|password|api_key)$")
_SECRET_VALUE = re.compile(r"\b(hf_|sk-)[\w-]{16,}|(?<=://)[^/\s]+@")


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if not _SECRET_KEY.search(key)}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, str):
        path = PurePath(value)
        return path.name if path.is_absolute() else _SECRET_VALUE.sub("[removed]", value)
    return value


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _card(run: Run, summary: Summary, is_adapter: bool) -> str:
    recipe, lineage = run.stored_recipe, summary.lineage or Lineage()

    def public(value: Any) -> Any:
        return _public(hide(recipe.private, value))

    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["recipe-runner", *({recipe.adapter.kind} - {"none"})],
    }
    if recipe.model.revision and recipe.model.source == public(recipe.model.source or []):
        metadata["base_model"] = lineage.base_model
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    if datasets := [s.path for s in recipe.data.train if s.on_hub and s.path == public(s.path)]:
        metadata["datasets"] = datasets
    origin = lineage.model_dump(exclude_none=True, exclude={"base_files"})
    origin["data_hashes"] = [{public(name): digest} for name, digest in lineage.data_hashes.items()]
    rows = [("Score", "Before", "After", "95% interval"), ("---",) * 4, *score_lines(summary)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    title = re.sub(r"[^\w .-]", lambda found: f"&#{ord(found[0])};", public(summary.name))
    parts = [
        f"---\n{to_yaml(metadata)}---",
        f"# {title}",
        f"{'An adapter' if is_adapter else 'A model'} from Recipe Runner's run {summary.id}: "
        f"{summary.steps:,} steps on {summary.train_examples:,} examples.",
        "## Scores",
        table if summary.scores else "No data was held out.",
        "## Lineage",
        _fenced(to_yaml(public(origin))),
        "## Recipe",
        _fenced(to_yaml(escape(public(recipe_settings(recipe.replace(private=[])))))),
    ]
    return "\n\n".join(parts) + "\n"


def write_cards(run: Run, summary: Summary) -> None:
    for folder in (run.adapter_dir, run.model_dir):
        if folder.is_dir():
            storage.write_text(folder / CARD, _card(run, summary, folder == run.adapter_dir))
