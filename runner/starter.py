"""Writes a first recipe for a user's data."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.compose import compose, is_choice
from runner.config.input_files import with_absolute_paths
from runner.config.library import Library
from runner.config.overrides import parse_overrides
from runner.config.schema import Recipe
from runner.config.schema_docs import json_schema
from runner.config.scores import targets_of
from runner.config.yaml_files import escape, to_yaml
from runner.data.class_labels import answers_are_labels, label_columns
from runner.data.rows.formats import OtherKind
from runner.data.scan import Scan, scan_data
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import Run
from runner.runs.pinning import run_at
from runner.scoring.sets import label_of, stored_choices
from runner.system.console import count, log

_ENOUGH_STEPS, _MOST_EPOCHS = 100, 10
_LABEL_METRICS = ["exact_match", "macro_f1"]
_SCHEMA_FILE = "recipe.schema.json"
_COMMENTS = {
    "holdout": "the share of rows kept back to measure the model",
    "rank": "higher learns more, and takes more memory",
    "learning_rate": "the first thing to tune; sweep=auto finds it",
    "batch_size": "rows in one step, on any hardware",
    "epochs": "passes over the data",
    "eval_every": "steps between evaluations, as there are many held-out rows",
    "choices": "answers keep to the training rows' labels",
    "metric": "what picks a sweep's winner",
}


def _suggestions(
    scan: Scan, typed: dict[str, str], is_classifier: bool
) -> tuple[dict[str, str], keys.Settings]:
    formats = scan.formats
    is_text = set(formats) <= {"text", "series"}
    options = {"model": "smollm2" if is_text else "smollm2_instruct", "adapter": "all_linear"}
    if typed.get("model") in ("snip", "snip_llama"):
        options["adapter"] = "none"
    options |= typed
    epochs = min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS * 8 / sum(formats.values())))
    settings: keys.Settings = {"data": {"holdout": 0.1}, "adapter": {}}
    if options["adapter"] in ("lora", "all_linear", "dora", "vocab_extension"):
        settings["adapter"]["rank"] = 16
    # A label is a few tokens, and a classifier has no style of its base to keep.
    rate = 5e-5 if options["adapter"] == "none" else 1e-3 if is_classifier else 5e-4
    if scan.kind != "answers":  # These refine a model that can already answer.
        rate, epochs = (5e-6 if options["adapter"] == "none" else 1e-4), min(epochs, 3)
    settings["train"] = {"learning_rate": rate, "batch_size": 8, "epochs": epochs}
    # Evaluating then takes about an eighth as long as training.
    if (steps := round(len(scan.digests(held_out=True)) // 3, -2)) > 100:
        settings["train"]["eval_every"] = steps
    return options, settings


def _scan_or_find_labels(recipe: Recipe) -> tuple[Scan, dict[str, str] | None]:
    """The scan, and the columns that it needed if the data is a table of texts and labels."""
    if recipe.objective.kind != "sft" or any(
        source.columns or source.format != "auto"
        for source in map(recipe.data.complete, recipe.data.train)
    ):
        return scan_data(recipe), None
    try:
        scan = scan_data(recipe)
    except UserError as error:
        if isinstance(error, OtherKind):
            raise
        if not (columns := label_columns(with_absolute_paths(recipe).data, is_text=False)):
            raise
    else:
        may_have_labels = scan.unused_fields and not scan.has_conversations
        if not (may_have_labels and (columns := label_columns(scan.data, is_text=True))):
            return scan, None
    return scan_data(recipe.replace("data", columns=columns)), columns


def _set_up_classifier(settings: keys.Settings, scan: Scan, columns: dict[str, str] | None) -> None:
    found = "the answers are labels."
    if columns:
        settings["data"]["columns"] = escape(columns)
        found = f"`{columns['completion']}` holds the labels of `{columns['prompt']}`."
        found += " To train on the text alone, type data.format=text." * (
            columns["prompt"].lower() == "text"
        )
    log.info(f"Set up as a classifier, as {found}")
    settings["data"]["choices"] = "auto"
    if scan.held_out_hash:
        settings |= {"metrics": _LABEL_METRICS, "sweep": {"metric": "exact_match"}}


def _base_run(recipe: Recipe) -> Run | None:
    """Only warns, and asks no Hub, as a recipe may be written before its base is there."""
    place = (recipe.model.source or [""])[0]
    with suppress(UserError):
        if run := run_at(place, recipe.output_dir):
            return run
    if re.fullmatch(r"\w+", place) and not Path(place).exists():
        log.warning(f"model.source: {place} is no run or folder here, so it has to be on the Hub.")
    return None


def _keep_choices(settings: keys.Settings, scan: Scan, base: Run) -> None:
    """A stage on a classifier stays one if it prefers that classifier's labels."""
    choices = stored_choices(base)
    if all(row.messages and label_of(row.messages[-1]) in choices for _, row, _ in scan.rows()):
        log.info(f"The answers keep to the labels of the base, run {base.id}.")
        settings["data"]["choices"] = escape(choices)
        settings |= {"metrics": _LABEL_METRICS} if scan.held_out_hash else {}
    else:
        log.info(
            f"The data.choices of run {base.id} are not kept, as these rows have other answers."
        )


def _commented(text: str) -> str:
    line = rf"(?m)^  ({'|'.join(_COMMENTS)}): [\w.-]+$"
    return re.sub(line, lambda found: f"{found[0]}  # {_COMMENTS[found[1]]}", text)


def write_recipe(name: str, arguments: Sequence[str], config_dir: Path | None) -> Path:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"init {name}: a name is letters, digits, _ and -, as in: init tickets.")
    path, library = Path("recipes", f"{name}.yaml"), Library(config_dir)
    if path.exists():
        raise UserError(f"{path} exists; pick another name, or edit it.")
    overrides = parse_overrides(arguments)
    typed = {o.key_or_group: str(o.value()) for o in overrides if is_choice(o, library)}
    values: dict[str, Any] = {
        o.key_or_group: o.value() for o in overrides if o.key_or_group not in typed
    }
    extends = "recipe" in typed
    if extends and (typed["recipe"] == name or not library.find("recipe", typed["recipe"])):
        raise UserError(
            f"recipe={typed['recipe']}: to extend a recipe, give its name and a new one."
        )
    recipe = compose(arguments, config_dir).recipe
    try:
        scan, columns = (scan_data(recipe), None) if extends else _scan_or_find_labels(recipe)
    except OtherKind:
        if extends or recipe.objective.kind != "sft" or "objective" in typed:
            raise
        log.info("Set up for DPO, as the rows are pairs of a chosen and a rejected answer.")
        return write_recipe(name, [*arguments, "objective=dpo"], config_dir)
    rows_read = (row for _, row, _ in scan.rows())
    is_classifier = not extends and scan.kind == "answers" and answers_are_labels(rows_read)
    if scan.unused_fields and not targets_of(recipe.rewards):
        log.warning(scan.unused_notice + " See data.columns." * ("text" not in scan.formats))
    settings: keys.Settings
    if parent := typed.pop("recipe", None):
        options, settings = typed, {}
    else:
        options, settings = _suggestions(scan, typed, is_classifier)
    if is_classifier:
        _set_up_classifier(settings, scan, columns)
    base = _base_run(recipe) if "model.source" in values else None
    if base and base.recipe.data.choices and scan.kind == "pairs" and not extends:
        _keep_choices(settings, scan, base)
    if "train.max_steps" in values:
        keys.remove(settings, "train.epochs")
    if "data.eval" in values:
        keys.remove(settings, "data.holdout")
    if "model.source" in values and "model" not in typed:
        options.pop("model", None)
    if "data.train" in values:
        settings["data"] = {"train": None, **settings.get("data", {})}
    for key, value in values.items():
        keys.put(settings, key, value)
    defaults = [
        *filter(None, [parent]),
        *(f"override /{group}: {each}" for group, each in options.items()),
    ]
    rows = count(sum(scan.formats.values()), "row")
    lines = [
        f"# yaml-language-server: $schema={_SCHEMA_FILE}",
        f"# Reads {rows} of {' and '.join(scan.formats)} data.",
        "defaults:  # `python -m runner recipes` lists the options",
        *(f"  - {entry}" for entry in defaults),
    ]
    body = {key: value for key, value in settings.items() if value != {}}
    storage.write_text(path, "\n".join(lines) + "\n" + (_commented(to_yaml(body)) if body else ""))
    storage.write_text(path.with_name(_SCHEMA_FILE), json.dumps(json_schema(), indent=1))
    return path
