"""`init`: writing a first recipe that suits a user's data."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import Overrides, api_function, config_folder
from runner.config import keys
from runner.config.compose import compose
from runner.config.input_files import with_absolute_paths
from runner.config.key_overrides import make_room_for
from runner.config.library import GROUPS, Library
from runner.config.overrides import parse_overrides
from runner.config.python_values import as_override_arguments
from runner.config.schema import Recipe
from runner.config.schema_docs import json_schema
from runner.config.scores import targets_of
from runner.config.yaml_files import escape, to_yaml
from runner.data.class_labels import answers_are_json, answers_are_labels
from runner.data.column_guesses import guess_columns, guess_image_column
from runner.data.rows.derived_columns import names_in
from runner.data.rows.formats import WrongRowKind
from runner.data.rows.row import Row
from runner.data.scan import Scan, scan_data
from runner.errors import UserError
from runner.runs import storage
from runner.runs.folder import Run
from runner.runs.pinning import run_at
from runner.scoring.held_out_set import label_of
from runner.scoring.restrictions import stored_choices
from runner.system.console import count, log

_BATCH_SIZE = 8
# A small dataset gets as many epochs as give it this many steps, up to `_MOST_EPOCHS`.
_ENOUGH_STEPS = 100
_MOST_EPOCHS = 10
# These options of `model` have no pretrained weights, so they cannot take an adapter.
_FROM_SCRATCH = ("snip", "snip_llama")
_SMOLVLM_TILE = 512
_LABEL_METRICS = ["exact_match", "macro_f1"]
_SCHEMA_FILE = "recipe.schema.json"
_COMMENTS = {
    "holdout": "the share of rows kept back to measure the model",
    "do_image_splitting": "these images fit one tile, so more would only cost time",
    "rank": "higher learns more, and takes more memory",
    "learning_rate": "the first thing to tune; sweep=auto finds it",
    "batch_size": "rows in one step, on any hardware",
    "epochs": "passes over the data",
    "choices": "answers keep to the training rows' labels",
    "schema": "answers keep to the JSON Schema of the training rows' answers",
    "metric": "what picks a sweep's winner",
}


@dataclass(frozen=True)
class NewRecipe:
    """A recipe file that `init` has written."""

    name: str
    """The name by which the recipe is trained, as in `recipe=NAME`."""
    path: Path

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "path": str(self.path)}


def _suggested_options(scan: Scan, chosen: dict[str, str]) -> dict[str, str]:
    """Returns the `model` and `adapter` presets that suit the data.

    The presets that the user named, in `chosen`, take precedence.
    """
    is_text = set(scan.formats) <= {"text", "series"}
    options = {"model": "smollm2" if is_text else "smollm2_instruct", "adapter": "all_linear"}
    if scan.images:
        options["model"] = "smolvlm"
    return options | chosen


def _suggested_rate(scan: Scan, adapter: str, has_fixed_form: bool) -> float:
    """Returns a learning rate to start from, for this kind of data and this `adapter` preset."""
    if scan.kind != "answers":  # DPO and GRPO refine a model that can already answer.
        return 5e-6 if adapter == "none" else 1e-4
    if adapter == "none":
        return 5e-5
    # A model that answers with a label or with JSON does not need to keep its base model's style.
    return 1e-3 if has_fixed_form else 5e-4


def _suggested_settings(scan: Scan, adapter: str, has_fixed_form: bool) -> keys.Settings:
    """Returns the settings that `init` writes into a new recipe, with values that suit the data."""
    settings: keys.Settings = {"data": {"holdout": 0.1}, "adapter": {}}
    if adapter in ("lora", "all_linear", "dora", "vocab_extension"):
        settings["adapter"]["rank"] = 16
    epochs = min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS * _BATCH_SIZE / sum(scan.formats.values())))
    if scan.kind != "answers":
        epochs = min(epochs, 3)
    settings["train"] = {
        "learning_rate": _suggested_rate(scan, adapter, has_fixed_form),
        "batch_size": _BATCH_SIZE,
        "epochs": epochs,
    }
    return settings


def _scan_or_find_labels(recipe: Recipe) -> tuple[Scan, dict[str, str] | None]:
    """Reads a recipe's data, as prompts and answers if it is texts with labels or with objects.

    Returns what was read, and the `data.columns` that name the texts and the answer, or None
    if the data can be read without that key.
    """
    sources = map(recipe.data.complete, recipe.data.train)
    has_layout = any(source.columns or source.format != "auto" for source in sources)
    if recipe.objective.kind != "sft" or has_layout:
        return scan_data(recipe), None
    if images := guess_image_column(with_absolute_paths(recipe).data):
        log.info(f"`{images}` holds the images.")
        return scan_data(recipe.replace("data", columns={"images": images})), {"images": images}
    try:
        scan = scan_data(recipe)
    except WrongRowKind:
        raise
    except UserError:
        columns = guess_columns(with_absolute_paths(recipe).data, is_text=False)
        if not columns:
            raise
    else:
        may_have_labels = scan.unused_fields and not scan.has_conversations
        columns = guess_columns(scan.data, is_text=True) if may_have_labels else None
        if not columns:
            return scan, None
    return scan_data(recipe.replace("data", columns=columns)), columns


def _rows_of(scan: Scan) -> Iterator[Row]:
    return (row for _, row, _ in scan.rows())


def _images_fit_one_tile(scan: Scan) -> bool:
    images = (image for row in _rows_of(scan) for image in row.images)
    return all(max(image.dimensions()) <= _SMOLVLM_TILE for image in images)


def _reason(answers: str, columns: dict[str, str] | None) -> str:
    """Returns why a recipe is set up for this kind of answers, naming any guessed `columns`."""
    if not columns or "prompt" not in columns:
        return f"the answers are {answers}."
    texts = " and ".join(f"`{name}`" for name in names_in(columns["prompt"]))
    reason = f"`{columns['completion']}` holds the {answers} of {texts}."
    if columns["prompt"].lower() == "text":
        reason += " To train on the text alone, type data.format=text."
    return reason


def _set_up_classifier(settings: keys.Settings, scan: Scan, columns: dict[str, str] | None) -> None:
    """Adds recipe keys that restrict answers to class labels, and score and rank by accuracy."""
    log.info(f"Set up as a classifier, as {_reason('labels', columns)}")
    settings["data"]["choices"] = "auto"
    if scan.held_out_hash:
        settings |= {"metrics": _LABEL_METRICS, "sweep": {"metric": "exact_match"}}


def _set_up_extractor(settings: keys.Settings, scan: Scan, columns: dict[str, str] | None) -> None:
    """Adds recipe keys that restrict answers to a JSON Schema, and score and rank by `json_f1`."""
    log.info(f"Set up for structured answers, as {_reason('objects or lists', columns)}")
    settings["data"]["schema"] = "auto"
    if scan.held_out_hash:
        settings |= {"metrics": ["json_f1", "exact_match"], "sweep": {"metric": "json_f1"}}


def _base_run(recipe: Recipe) -> Run | None:
    """Returns the run that `model.source` names, or None if it names no run.

    A source that is not found gets only a warning, and the Hub is not asked, because a recipe may
    be written before its base model exists.
    """
    source = (recipe.model.source or [""])[0]
    with suppress(UserError):
        if run := run_at(source, recipe.output_dir):
            return run
    if re.fullmatch(r"\w+", source) and not Path(source).exists():
        log.warning(f"model.source: {source} is no run or folder here, so it has to be on the Hub.")
    return None


def _inherit_choices(settings: keys.Settings, scan: Scan, base: Run) -> None:
    """Copies the `data.choices` of the classifier run `base` to a new preference-tuning recipe.

    They are copied only if the chosen answer of every preference pair is one of those labels.
    """
    choices = stored_choices(base)
    if all(row.messages and label_of(row.messages[-1]) in choices for _, row, _ in scan.rows()):
        log.info(f"The answers keep to the labels of the base, run {base.id}.")
        settings["data"]["choices"] = escape(choices)
        if scan.held_out_hash:
            settings["metrics"] = _LABEL_METRICS
    else:
        log.info(
            f"The data.choices of run {base.id} are not kept, as these rows have other answers."
        )


def _split_overrides(
    lines: Sequence[str], library: Library
) -> tuple[dict[str, str], dict[str, Any]]:
    """Splits overrides into Hydra config group choices (`model=smollm2`) and values of keys."""
    overrides = parse_overrides(lines)
    chosen = {
        override.key_or_group: "null" if override.is_delete() else str(override.value())
        for override in overrides
        if library.is_choice(override)
    }
    values = {
        override.key_or_group: override.value()
        for override in overrides
        if override.key_or_group not in chosen
    }
    return chosen, values


def _apply_values(settings: keys.Settings, values: dict[str, Any]) -> None:
    """Writes the user's overrides into a new recipe, and drops the suggested keys they replace."""
    if "train.max_steps" in values:
        keys.remove(settings, "train.epochs")
    if "data.eval" in values:
        keys.remove(settings, "data.holdout")
    if "data.train" in values:  # The placeholder makes this the first key of its section.
        settings["data"] = {"train": None, **settings.get("data", {})}
    for key, value in values.items():
        make_room_for(key, settings)
        keys.put(settings, key, value)


def _with_comments(yaml_text: str) -> str:
    """Adds a short explanation to the line of each key that a newcomer is likely to change."""
    pattern = rf"(?m)^ +({'|'.join(_COMMENTS)}): [\w.-]+$"
    return re.sub(pattern, lambda match: f"{match[0]}  # {_COMMENTS[match[1]]}", yaml_text)


def _file_text(
    scan: Scan, parent: str | None, options: dict[str, str], settings: keys.Settings
) -> str:
    """Returns a new recipe's YAML, with its `parent` recipe, config group choices and settings."""
    rows = count(sum(scan.formats.values()), "row")
    lines = [
        f"# yaml-language-server: $schema={_SCHEMA_FILE}",
        f"# Reads {rows} of {' and '.join(scan.formats)} data.",
        "defaults:  # `python -m runner recipes` lists the options",
    ]
    if parent:
        lines.append(f"  - {parent}")
    # Only a section's config group has a default to override, and overrides must come last.
    lines += [f"  - /{group}: {name}" for group, name in options.items() if group not in GROUPS]
    lines += [
        f"  - override /{group}: {name}" for group, name in options.items() if group in GROUPS
    ]
    body = {key: value for key, value in settings.items() if value != {}}
    body_text = _with_comments(to_yaml(body)) if body else ""
    return "\n".join(lines) + "\n" + body_text


def _recipe_text(name: str, lines: Sequence[str], config_dir: Path | None) -> str:
    """Reads the data that the overrides name, and returns the YAML of a recipe that suits it."""
    library = Library(config_dir)
    chosen, values = _split_overrides(lines, library)
    parent = chosen.pop("recipe", None)
    if parent is not None and (parent == name or not library.find(f"recipe/{parent}")):
        raise UserError(f"recipe={parent}: to extend a recipe, give its name and a new one.")
    if not parent and chosen.get("model") in _FROM_SCRATCH and "adapter" not in chosen:
        return _recipe_text(name, [*lines, "adapter=none"], config_dir)
    composed = compose(lines, config_dir)
    recipe = composed.recipe
    try:
        scan, columns = (scan_data(recipe), None) if parent else _scan_or_find_labels(recipe)
    except WrongRowKind:
        if parent or recipe.objective.kind != "sft" or "objective" in chosen:
            raise
        log.info("Set up for DPO, as the rows are pairs of a chosen and a rejected answer.")
        return _recipe_text(name, [*lines, "objective=dpo"], config_dir)

    may_suggest = not parent and scan.kind == "answers"
    is_extractor = may_suggest and "data.choices" not in values and answers_are_json(_rows_of(scan))
    is_classifier = may_suggest and not is_extractor and answers_are_labels(_rows_of(scan))
    if scan.unused_fields and not targets_of(recipe.rewards):
        hint = "" if "text" in scan.formats else " See data.columns."
        log.warning(scan.unused_notice + hint)
    options = chosen
    settings: keys.Settings = {}
    if not parent:
        options = _suggested_options(scan, chosen)
        settings = _suggested_settings(scan, options["adapter"], is_classifier or is_extractor)
    is_smolvlm = options.get("model") == "smolvlm" and "model.source" not in values
    if is_smolvlm and scan.images and _images_fit_one_tile(scan):
        settings["model"] = {"processor_args": {"do_image_splitting": False}}
    if columns:
        settings["data"]["columns"] = escape(columns)
    if is_classifier:
        _set_up_classifier(settings, scan, columns)
    if is_extractor:
        _set_up_extractor(settings, scan, columns)
    if "model.source" in values:
        base = _base_run(recipe)
        if base and base.recipe.data.choices and scan.kind == "pairs" and not parent:
            _inherit_choices(settings, scan, base)
        if "model" not in chosen:
            options.pop("model", None)
    targets = keys.get(composed.uninterpolated, "adapter.targets")
    if parent and "adapter" in chosen and targets:
        # In a file, another adapter would not keep the targets that it keeps on the command line.
        keys.put(settings, "adapter.targets", targets)
    _apply_values(settings, values)
    return _file_text(scan, parent, options, settings)


@api_function
def init(
    name: str, overrides: Overrides = (), *, config_dir: str | Path | None = None
) -> NewRecipe:
    """Writes `recipes/NAME.yaml`, with settings that suit the data that `overrides` name.

    If `overrides` include `recipe=OTHER`, the new file extends that recipe instead of suggesting
    settings. An existing recipe is never overwritten.
    """
    folder = config_folder(config_dir)
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UserError(f"init {name}: a name is letters, digits, _ and -, as in: init tickets.")
    path = Path("recipes", f"{name}.yaml")
    if path.exists():
        raise UserError(f"{path} exists; pick another name, or edit it.")
    storage.write_text(path, _recipe_text(name, as_override_arguments(overrides), folder))
    storage.write_text(path.with_name(_SCHEMA_FILE), json.dumps(json_schema(), indent=1))
    return NewRecipe(name, path.absolute())
