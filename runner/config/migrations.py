"""Converts what older releases stored into the form that the code expects.

All migrations live here. They go by `training_revision`, the runner's version number of how it
trains. Revision 1 is everything up to commit fcf1800, and its recipes and ids name no revision.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product
from operator import attrgetter
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.keys import Settings
from runner.config.schema import TRAINING_REVISION, Recipe
from runner.config.trainer_args import has_effect

REVISION = "training_revision"
EARLIER_REVISIONS = range(TRAINING_REVISION - 1, 0, -1)
"""The older values of `TRAINING_REVISION` (the version of how the runner trains), newest first."""
# The values under which today's code does what each earlier revision did by default.
_SECOND_DEFAULTS = {
    "data.split_by": "row",
    "data.max_held_out": None,
    "data.labels": "stored",
    "data.images": "refuse",
    "train.eval_every": 100,
}
_FIRST_DEFAULTS = {"data.too_long": "cut", "data.reasoning": "auto", "vocab.untrained": "freeze"}
_DEFAULTS: dict[int, Settings] = {1: _FIRST_DEFAULTS | _SECOND_DEFAULTS, 2: _SECOND_DEFAULTS}
# Without `data.max_length`, revision 1 allowed a row the model's context, up to this many tokens.
_FIRST_MAX_LENGTH = 2048
# Revision 1 hashed these keys into its ids, but a current recipe for the same run may not set them.
# The first is a list of bug fixes, the second was set by a bundled recipe, and the third is still
# undecided while a job waits for a cluster's node.
_TAKEN_FROM_STORED_IDENTITY = ("corrections", "model.trust_remote_code", "hardware.precision")
# The bug fixes that an id of revision 1 could list. Hardly any recipe met more than one or two.
_CORRECTIONS = """adapter_targets attention_cap folder_files fp16_schedule known_tokens
    long_paragraphs long_rope marked_answers multimodal nf4_cpu_gradients row_fields series_order
    served_prompts template_date tool_spellings unsloth_embeddings unsloth_nf4 unsloth_rope
    unsloth_sft_steps""".split()  # noqa: SIM905
_MOST_CORRECTIONS = 3


def _reached_first_max_length(run_folder: Path) -> bool:
    """Returns whether the run's summary records a `max_length` of 2,048 tokens.

    That was the default under `training_revision` 1, the first version of how the runner trains.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((run_folder / "summary.json").read_bytes())
        return summary["data"]["max_length"] == _FIRST_MAX_LENGTH
    return False


def migrate_saved_recipe(settings: Settings, file: Path) -> Settings:
    """Returns a saved `recipe.yaml` or `best.yaml` as settings that name a `training_revision`.

    That key is the version of the runner's training behaviour under which the file was saved.
    `with_earlier_defaults` fills in the keys that the file lacks, once it is validated.
    """
    if REVISION in settings:
        return settings
    settings = {REVISION: 1, **settings}
    if keys.get(settings, "data.max_length") is None and _reached_first_max_length(file.parent):
        keys.put(settings, "data.max_length", _FIRST_MAX_LENGTH)
    # Revision 1 accepted fields of `TrainingArguments` that did nothing.
    if isinstance(arguments := keys.get(settings, "train.args"), dict):
        checkpointing = keys.get(settings, "hardware.gradient_checkpointing") is True
        backend = keys.get(settings, "hardware.backend")
        callbacks = bool(keys.get(settings, "train.callbacks"))
        for name in list(arguments):
            if not has_effect(name, checkpointing, callbacks, backend):
                del arguments[name]
    return settings


def with_earlier_defaults(recipe: Recipe) -> Recipe:
    """Returns the recipe with each unset key at the default of the runner version that it follows.

    The recipe names that version in `training_revision`.
    """
    for key, value in _DEFAULTS.get(recipe.training_revision, {}).items():
        section, name = key.split(".")
        if name not in getattr(recipe, section).model_fields_set:
            recipe = recipe.replace(section, **{name: value})
    return recipe


def with_earlier_max_length(recipe: Recipe, model_config: dict[str, Any]) -> Recipe:
    """Fills in the default `data.max_length` of the runner's first version, for a recipe of it.

    Such a recipe has `training_revision` 1, and any other is returned unchanged. The default
    depends on the context length in `model_config`, the base model's `config.json`.
    """
    if recipe.training_revision > 1 or recipe.data.max_length:
        return recipe
    config = model_config.get("text_config") or model_config
    context = config.get("max_position_embeddings") or config.get("n_positions")
    # A base that states no context has no limit, but a new model takes its family's default.
    is_long = context >= _FIRST_MAX_LENGTH if context else bool(recipe.model.source)
    return recipe.replace("data", max_length=_FIRST_MAX_LENGTH) if is_long else recipe


def revision_of(identity: Settings) -> int:
    """Returns the version of the runner's training behaviour that a run's `identity.json` names."""
    return identity.get(REVISION, 1)


def _with_earlier_defaults_left_out(recipe: Recipe, identity: Settings) -> Settings:
    """Returns the settings hashed into a run's id as the recipe's `training_revision` wrote them.

    That version of the runner left out the keys that were at its own defaults.
    """
    earlier = dict(identity)
    if recipe.training_revision == 1:
        del earlier[REVISION]
    for key, default in _DEFAULTS[recipe.training_revision].items():
        if key == "train.eval_every":  # It is hashed only if it steers training, at any value.
            continue
        earlier[key] = attrgetter(key)(recipe)
        if earlier[key] == default:
            del earlier[key]
    return earlier


def as_earlier_identity(
    recipe: Recipe, identity: Settings, stored: Settings, run_folder: Path
) -> Settings:
    """Returns the settings that an older version of the runner would hash into this recipe's id.

    The recipe's `training_revision` says which version. `identity` holds the settings that the
    current code hashes. `stored` holds the hashed settings of a run that may be this recipe's, and
    `run_folder` is that run's folder.
    """
    if recipe.training_revision > 1:
        return _with_earlier_defaults_left_out(recipe, identity)
    earlier = {
        key: value
        for key, value in stored.items()
        if key in _TAKEN_FROM_STORED_IDENTITY or _is_argument_without_effect(key, recipe)
    }
    earlier |= _with_earlier_defaults_left_out(recipe, identity)
    was_filled_in = "data.max_length" not in stored and recipe.data.max_length == _FIRST_MAX_LENGTH
    if was_filled_in and _reached_first_max_length(run_folder):
        del earlier["data.max_length"]
    return earlier


def possible_earlier_identities(recipe: Recipe, identity: Settings) -> Iterator[Settings]:
    """Yields each set of settings that an older runner might have hashed into this id.

    They serve to find the recipe's run when only its backups are left, as a backup has the run's id
    but not the settings that it was hashed from.
    """
    known = [_with_earlier_defaults_left_out(recipe, identity)]
    if recipe.training_revision > 1:
        yield from known
        return
    if recipe.data.max_length == _FIRST_MAX_LENGTH:
        known.append({key: value for key, value in known[0].items() if key != "data.max_length"})
    known += [earlier | {"model.trust_remote_code": True} for earlier in known]
    yield from known
    for count in range(1, _MOST_CORRECTIONS + 1):
        for earlier, names in product(known, combinations(_CORRECTIONS, count)):
            yield earlier | {"corrections": list(names)}


def _is_argument_without_effect(key: str, recipe: Recipe) -> bool:
    return key.startswith("train.args.") and not recipe.can_use_argument(key.split(".")[2])


def lacks_vision_tower(identity: Settings) -> bool:
    """Returns whether the run loaded a multimodal base without its vision tower.

    Commit 30ad813 loaded such a base as a plain language model.
    """
    return revision_of(identity) == 1 and "multimodal" not in identity.get("corrections", [])


def migrate_checkpoint_state(state: Settings) -> Settings:
    """Returns a checkpoint's state with `interval_sums`, the sums since the last logged step.

    Commit 30ad813 summed only the loss, and stored it as `interval_loss_sum`.
    """
    return {"interval_sums": {"loss": state.get("interval_loss_sum", 0)}} | state
