"""Computes a run's id, which is the hash of all that decides its results and of nothing else."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.config import keys, migrations
from runner.config.data_folders import data_suffix
from runner.config.input_files import (
    absolute,
    listed_tokens,
    schema_setting,
    series_tokens,
    template_setting,
)
from runner.config.judge_entries import by_content
from runner.config.private import hide
from runner.config.schema import TRAINING_REVISION, Data, Recipe
from runner.config.scores import ScoreName, name_of, targets_of
from runner.config.sources import Source
from runner.config.user_code import user_files
from runner.errors import prefix_errors
from runner.runs.cache import Cache, cache_of, digest_value
from runner.runs.folder import ID_LENGTH, IDENTITY, Run, list_runs, read_json, run_for

ID_VERSION = 1
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".model", ".txt", ".jinja", ".py")
_LIBRARIES = ("recipe-runner", "torch", "transformers", "peft", "trl", "accelerate", "tokenizers",
              "bitsandbytes", "prodigyopt", "unsloth")  # fmt: skip

# These keys decide only how a run is scored. They count in the id only if `train.best_by` names
# a score that depends on them.
SCORING = ("metrics", "data.choices", "data.max_new_tokens", "data.also_eval")
# These keys and sections say only what is recorded and where, so they do not count in the id.
BOOKKEEPING = ("name", "output_dir", "merge", "tracker", "alerts", "backup", "samples", "sweep",
               "private", "license", "train.log_every", "train.eval_every", "train.save_every",
               "train.keep_checkpoints", *SCORING)  # fmt: skip
_SPEED_ONLY = ("hardware.device", "hardware.devices", "hardware.nodes", "hardware.threads",
               "hardware.tokens_per_pass", "hardware.padded", "hardware.compile",
               "hardware.gradient_checkpointing", "hardware.sharding")  # fmt: skip
# These keys say where and how to find files. The id hashes what the files hold instead.
_COUNTED_BY_CONTENT = ("data", "model.source", "model.revision", "model.allow_pickle",
                       "model.tokenizer.source", "vocab.tokens", "train.init_from")  # fmt: skip


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with exact paths, hardware, base model and Hub commits, as `resolve` returns it."""

    recipe: Recipe
    settings: dict[str, Any]
    """The flat settings that are hashed into the run's id."""

    @functools.cached_property
    def id(self) -> str:
        return "r" + digest_value([ID_VERSION, self.settings])[: ID_LENGTH - 1]

    @property
    def public_settings(self) -> dict[str, Any]:
        """The settings hashed into the id as `identity.json` shows them, with secrets masked."""
        return hide(self.recipe.private, self.settings)

    @property
    def is_of_earlier_revision(self) -> bool:
        """Whether this recipe belongs to a run that an older version of the runner stored."""
        return self.recipe.training_revision < TRAINING_REVISION

    @property
    def run(self) -> Run:
        return run_for(self.recipe, self.id)

    def under_current_revision(self) -> "ResolvedRecipe":
        """Returns the same recipe with the run id that the current version of the runner gives it.

        A new run needs this, because the current code never starts a run under the id of an older
        `training_revision`, the runner's version number of how it trains.
        """
        if not self.is_of_earlier_revision:
            return self
        return identify(self.recipe.replace(training_revision=TRAINING_REVISION))

    def only(self, *prefixes: str) -> dict[str, Any]:
        """Returns the settings hashed into the run's id whose keys have one of the prefixes."""
        return {key: value for key, value in self.settings.items() if key.startswith(prefixes)}


def describe_source(source: Source, cache: Cache) -> dict[str, Any]:
    """Returns a data source's settings for hashing, with file digests in place of local paths."""
    described = source.model_dump(exclude_defaults=True)
    if not source.on_hub:
        listing = source.listing()
        described["path"] = [[data_suffix(file), cache.file_digest(file)] for file in listing.files]
        if listing.images:
            described["images"] = digest_value(listing.images)
    if source.transform:
        described["transform"] |= code_digests("data.transform", [source.transform], cache)
    return described


def describe_data(data: Data, cache: Cache) -> dict[str, Any]:
    """Returns the `data` settings that count in a run's id, with files replaced by digests."""
    left_out = {"train", "eval", "template", "shots"}
    left_out |= {key.removeprefix("data.") for key in SCORING}
    unused = {"holdout", "max_held_out", "split_by"} if data.eval else set()
    if data.eval and not data.max_rows:
        unused.add("split_seed")
    described = data.model_dump(exclude_defaults=True, exclude=left_out | unused)
    described["train"] = [describe_source(source, cache) for source in data.train]
    if data.eval:
        described["eval"] = [describe_source(source, cache) for source in data.eval]
    if described.pop("transform", None):
        code = code_digests("data.transform", [data.transform], cache)
        described["transform"] = {**(data.transform or {}), **code}
    if data.template != "auto":
        described["template"] = template_setting(data)
    if data.schema:
        described["schema"] = schema_setting(data)
    return described


def model_files(folder: str, cache: Cache) -> dict[str, str]:
    """Returns the digest of each weight, config, tokenizer and code file in a model's folder."""
    files = (file for file in sorted(Path(folder).iterdir()) if file.suffix in _MODEL_SUFFIXES)
    return {file.name: cache.file_digest(file) for file in files}


def describe_model(source: str, commit: str | None, cache: Cache) -> str:
    """Returns what identifies a model: its Hub commit, or else a digest of its folder's files."""
    return commit or digest_value(model_files(source, cache))


def steering_intervals(settings: dict[str, Any]) -> list[str]:
    """Returns the `train.*_every` keys that can change the trained weights under these settings.

    A callback may act on any event, and `keep_best` and `patience` act on evaluations.
    """
    if settings.get("train.callbacks"):
        return ["train.log_every", "train.eval_every", "train.save_every"]
    if settings.get("train.keep_best") or settings.get("train.patience"):
        return ["train.eval_every"]
    return []


def code_digests(key: str, entries: list[Any], cache: Cache) -> dict[str, str]:
    """Returns the digests of the user's source files behind functions such as metrics or rewards.

    These are the files that each `_target_` in `entries` imports. `key` is the recipe key that
    lists them, for error messages.
    """
    digests: dict[str, str] = {}
    for target in targets_of(entries):
        with prefix_errors(f"{key}: {target}"):
            files = user_files(target)
        digests |= {f"code of {name}": cache.file_digest(file) for name, file in files.items()}
    return digests


def _best_by_settings(recipe: Recipe, cache: Cache) -> dict[str, Any]:
    """Returns the scoring settings that are hashed into the run's id for `train.best_by`.

    That key names the score that picks the best weights, so its data and metric affect the result.
    """
    data = recipe.data
    train = recipe.train
    best_by = ScoreName.parse(train.best_by)
    sources = data.also_eval.get(best_by.held_out_set, [])
    settings: dict[str, Any] = {
        "data.also_eval": [describe_source(source, cache) for source in sources]
    }
    metrics = [by_content(entry) for entry in recipe.metrics if name_of(entry) == best_by.metric]
    if metrics:
        settings |= {"metrics": metrics, **code_digests("metrics", metrics, cache)}
    scores_steer_training = train.keep_best or train.patience or train.callbacks
    if metrics or (recipe.rewards and scores_steer_training):
        settings |= {"data.choices": data.choices, "data.max_new_tokens": data.max_new_tokens}
    return {key: value for key, value in settings.items() if value}


def settings_for_id(recipe: Recipe) -> dict[str, Any]:
    """Returns the flat settings that are hashed into a run's id.

    Keys at their default are left out, so that adding a key to the schema changes no existing id.
    """
    cache = cache_of(recipe)
    model = recipe.model
    train = recipe.train
    described = recipe.model_dump(exclude_defaults=True)
    for key in (*BOOKKEEPING, *_SPEED_ONLY, *_COUNTED_BY_CONTENT):
        keys.remove(described, key)
    described["data"] = describe_data(recipe.data, cache)
    settings = {key: value for key, value in keys.flatten(described).items() if value != {}}
    if recipe.rewards:
        settings["objective.rewards"] = list(map(by_content, recipe.rewards))
    settings[migrations.REVISION] = recipe.training_revision
    if model.source:
        settings["model.source"] = describe_model(model.source[0], model.revision, cache)
    elif model.tokenizer and model.tokenizer.source:
        source = model.tokenizer.source
        settings["model.tokenizer.source"] = describe_model(source, model.revision, cache)
    if tokens := listed_tokens(recipe) + series_tokens(recipe):
        settings["vocab.tokens"] = digest_value(tokens)
    if train.init_from:
        settings["train.init_from"] = cache.file_digest(Path(train.init_from))
    for key in steering_intervals(keys.flatten(recipe.model_dump())):
        settings[key] = getattr(train, key.removeprefix("train."))
    settings |= code_digests("train.callbacks", train.callbacks, cache)
    settings |= code_digests("objective.rewards", recipe.rewards, cache)
    settings |= _best_by_settings(recipe, cache)
    if train.epochs == 1:
        del settings["train.epochs"]
    return settings


def runs_of_revision(output_dir: Path, revision: int) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Yields each run stored under one version of how the runner trains, with its `identity.json`.

    A run whose `identity.json` cannot be read may be of any version, so it is yielded with {}.
    """
    for run in list_runs(output_dir):
        identity = read_json(run.path / IDENTITY)
        if not isinstance(identity, dict):
            yield run, {}
        elif migrations.revision_of(identity) == revision:
            yield run, identity


def ids_only_in_backups(recipe: Recipe) -> set[str]:
    """Returns the ids of the runs that have backups in `backup.dir` but are no longer stored."""
    if not recipe.backup.dir:
        return set()
    archives = Path(absolute(recipe.backup.dir)).glob(f"{'?' * ID_LENGTH}/checkpoint-*")
    stored = {run.path.name[-ID_LENGTH:] for run in list_runs(Path(absolute(recipe.output_dir)))}
    return {archive.parent.name for archive in archives} - stored


def _match_earlier_run(recipe: Recipe, settings: dict[str, Any]) -> ResolvedRecipe | None:
    """Returns the recipe with the id of the run or backup that an older runner stored, if any.

    The recipe's `training_revision` says which version of the runner. `settings` are what the
    current version would hash into the recipe's id.
    """
    for run, stored in runs_of_revision(Path(recipe.output_dir), recipe.training_revision):
        identity = migrations.as_earlier_identity(recipe, settings, stored, run.path)
        candidate = ResolvedRecipe(recipe, identity)
        if run.path.name.endswith(candidate.id):
            return candidate
    if backed_up_ids := ids_only_in_backups(recipe):
        for identity in migrations.possible_earlier_identities(recipe, settings):
            candidate = ResolvedRecipe(recipe, identity)
            if candidate.id in backed_up_ids:
                return candidate
    return None


def identify(recipe: Recipe, images: dict[str, str] | None = None) -> ResolvedRecipe:
    """Gives a run id to a recipe whose paths, hardware and Hub revisions are already pinned.

    A recipe with an older `training_revision` (the runner's version number of how it trains) takes
    the id of the run that was stored for it. If there is no such run, the current code will train
    it, so it gets an id of the current version. `images` has further settings to hash, for the
    image files that the rows name.
    """
    settings = settings_for_id(recipe) | (images or {})
    if recipe.training_revision < TRAINING_REVISION:
        earlier = _match_earlier_run(recipe, settings)
        if earlier:
            return earlier
    current = {migrations.REVISION: TRAINING_REVISION}
    return ResolvedRecipe(recipe.replace(**current), settings | current)


def explain_new_run(resolved: ResolvedRecipe) -> str | None:
    """Returns a message naming a stored run that differs from this new one in only one or two keys.

    The closest run is named, and the newest among equals. If there is none, the result is None.
    """
    if resolved.run.path.exists():
        return None
    settings = resolved.public_settings
    candidates = []
    for run, stored in runs_of_revision(resolved.run.output_dir, TRAINING_REVISION):
        differing = sorted(key for key in settings | stored if settings.get(key) != stored.get(key))
        if 0 < len(differing) <= 2:
            reason = f"it differs from {run.path.name} only in {' and '.join(differing)}"
            candidates.append((len(differing), -run.path.stat().st_mtime, reason))
    if not candidates:
        return None
    _, _, reason = min(candidates)
    return f"This is a new run: {reason}."


@functools.cache
def library_versions() -> dict[str, str]:
    """Returns the installed version of each library that can affect a run's results."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
