"""A run's id: the hash of all that decides its results, and of nothing else."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.config import keys, migrations
from runner.config.data_folders import data_suffix
from runner.config.input_files import absolute, listed_tokens, series_tokens, template_setting
from runner.config.private import hide
from runner.config.schema import TRAINING_REVISION, Data, Recipe
from runner.config.scores import name_of, targets_of
from runner.config.sources import Source
from runner.config.user_code import own_files
from runner.errors import as_sentence
from runner.runs.cache import Cache, cache_of, digest_value
from runner.runs.folder import ID_LENGTH, IDENTITY, Run, list_runs, read_json, run_for

ID_VERSION = 1
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".model", ".txt", ".jinja", ".py")
_LIBRARIES = ("recipe-runner", "torch", "transformers", "peft", "trl", "accelerate", "tokenizers",
              "bitsandbytes", "prodigyopt", "unsloth")  # fmt: skip

# They decide only how a run is scored, unless `train.best_by` goes by that score.
SCORING = ("metrics", "data.choices", "data.max_new_tokens", "data.also_eval")
# Keys and sections that say only what is recorded, and where.
BOOKKEEPING = ("name", "output_dir", "merge", "tracker", "alerts", "backup", "samples", "sweep",
               "private", "train.log_every", "train.eval_every", "train.save_every",
               "train.keep_checkpoints", *SCORING)  # fmt: skip
_SPEED_ONLY = ("hardware.device", "hardware.devices", "hardware.nodes", "hardware.threads",
               "hardware.tokens_per_pass", "hardware.padded",
               "hardware.gradient_checkpointing")  # fmt: skip
_COUNTED_BY_CONTENT = ("data", "model.source", "model.revision", "model.allow_pickle",
                       "model.tokenizer.source", "vocab.tokens", "train.init_from")  # fmt: skip


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with its paths, hardware, stages and revisions settled. `resolve` makes it."""

    recipe: Recipe
    settings: dict[str, Any]
    """What the id is the hash of."""

    @functools.cached_property
    def id(self) -> str:
        return "r" + digest_value([ID_VERSION, self.settings])[: ID_LENGTH - 1]

    @property
    def public_settings(self) -> dict[str, Any]:
        """The settings as `identity.json` has them, without private texts."""
        return hide(self.recipe.private, self.settings)

    @property
    def is_of_earlier_revision(self) -> bool:
        """Whether it stands for a run that an earlier revision stored."""
        return self.recipe.training_revision < TRAINING_REVISION

    @property
    def run(self) -> Run:
        return run_for(self.recipe, self.id)

    def under_todays_revision(self) -> "ResolvedRecipe":
        """The same recipe as a new run. Today's code starts no run under an earlier id."""
        if not self.is_of_earlier_revision:
            return self
        return identify(self.recipe.replace(training_revision=TRAINING_REVISION))

    def only(self, *prefixes: str) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key.startswith(prefixes)}


def describe_source(source: Source, cache: Cache) -> dict[str, Any]:
    described = source.model_dump(exclude_defaults=True)
    if not source.on_hub:
        described["path"] = [
            [data_suffix(file), cache.file_digest(file)] for file in source.files()
        ]
    return described


def describe_data(data: Data, cache: Cache) -> dict[str, Any]:
    left_out = {"train", "eval", "template", *(key.removeprefix("data.") for key in SCORING)}
    unused = {"holdout", "split_seed"} if data.eval else set()
    described = data.model_dump(exclude_defaults=True, exclude=left_out | unused)
    described["train"] = [describe_source(source, cache) for source in data.train]
    if data.eval:
        described["eval"] = [describe_source(source, cache) for source in data.eval]
    if data.template != "auto":
        described["template"] = template_setting(data)
    return described


def model_files(folder: str, cache: Cache) -> dict[str, str]:
    files = (file for file in sorted(Path(folder).iterdir()) if file.suffix in _MODEL_SUFFIXES)
    return {file.name: cache.file_digest(file) for file in files}


def _describe_model(source: str, commit: str | None, cache: Cache) -> str:
    return commit or digest_value(model_files(source, cache))


def steering_intervals(settings: dict[str, Any]) -> list[str]:
    """The `*_every` keys that decide results under these settings, and not only the record."""
    if settings.get("train.callbacks"):
        return ["train.log_every", "train.eval_every", "train.save_every"]
    return ["train.eval_every"] * bool(
        settings.get("train.keep_best") or settings.get("train.patience")
    )


def code_digests(key: str, entries: list[Any], cache: Cache) -> dict[str, str]:
    """Of the user's own files behind the entries that have a `_target_`."""
    digests: dict[str, str] = {}
    for target in targets_of(entries):
        with as_sentence(f"{key}: {target}"):
            files = own_files(target)
        digests |= {f"code of {name}": cache.file_digest(file) for name, file in files.items()}
    return digests


def _behind_best_by(recipe: Recipe, cache: Cache) -> dict[str, Any]:
    data, (held_out, _, score) = recipe.data, recipe.train.best_by.rpartition("/")
    sources = data.also_eval.get(held_out, [])
    found: dict[str, Any] = {"data.also_eval": [describe_source(each, cache) for each in sources]}
    if entries := [entry for entry in recipe.metrics if name_of(entry) == score]:
        found |= {"metrics": entries, **code_digests("metrics", entries, cache)}
    train = recipe.train
    if entries or (recipe.rewards and (train.keep_best or train.patience or train.callbacks)):
        found |= {"data.choices": data.choices, "data.max_new_tokens": data.max_new_tokens}
    return {key: value for key, value in found.items() if value}


def settings_for_id(recipe: Recipe) -> dict[str, Any]:
    """Flat, and without keys at their default, so that a new key leaves old ids alone."""
    cache, model, train = cache_of(recipe), recipe.model, recipe.train
    described = recipe.model_dump(exclude_defaults=True)
    for key in (*BOOKKEEPING, *_SPEED_ONLY, *_COUNTED_BY_CONTENT):
        keys.remove(described, key)
    described["data"] = describe_data(recipe.data, cache)
    settings = {key: value for key, value in keys.flatten(described).items() if value != {}}
    settings[migrations.REVISION] = recipe.training_revision
    if model.source:
        settings["model.source"] = _describe_model(model.source[0], model.revision, cache)
    elif model.tokenizer and (source := model.tokenizer.source):
        settings["model.tokenizer.source"] = _describe_model(source, model.revision, cache)
    if tokens := listed_tokens(recipe) + series_tokens(recipe):
        settings["vocab.tokens"] = digest_value(tokens)
    if train.init_from:
        settings["train.init_from"] = cache.file_digest(Path(train.init_from))
    for key in steering_intervals(keys.flatten(recipe.model_dump())):
        settings[key] = getattr(train, key.removeprefix("train."))
    settings |= code_digests("train.callbacks", train.callbacks, cache)
    settings |= code_digests("objective.rewards", recipe.rewards, cache)
    settings |= _behind_best_by(recipe, cache)
    if train.epochs == 1:
        del settings["train.epochs"]
    return settings


def runs_of_revision(output_dir: Path, revision: int) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Each with its identity. One that has lost its identity may be of any revision."""
    for run in list_runs(output_dir):
        if not isinstance(identity := read_json(run.path / IDENTITY), dict):
            yield run, {}
        elif migrations.revision_of(identity) == revision:
            yield run, identity


def ids_only_in_backups(recipe: Recipe) -> set[str]:
    """Of the runs in its `backup.dir` whose folders are gone."""
    if not recipe.backup.dir:
        return set()
    archives = Path(absolute(recipe.backup.dir)).glob(f"{'?' * ID_LENGTH}/checkpoint-*")
    stored = {run.path.name[-ID_LENGTH:] for run in list_runs(Path(absolute(recipe.output_dir)))}
    return {archive.parent.name for archive in archives} - stored


def identify(recipe: Recipe) -> ResolvedRecipe:
    """Gives a pinned recipe its id.

    A recipe of an earlier revision takes the id of the run that this revision stored for it. If
    there is none, today's code will train it, so it gets an id of today's revision.
    """
    settings = settings_for_id(recipe)
    if recipe.training_revision < TRAINING_REVISION:
        for run, stored in runs_of_revision(Path(recipe.output_dir), recipe.training_revision):
            earlier = migrations.as_earlier_identity(recipe, settings, stored, run.path)
            if run.path.name.endswith((resolved := ResolvedRecipe(recipe, earlier)).id):
                return resolved
        if backed_up := ids_only_in_backups(recipe):
            for earlier in migrations.possible_earlier_identities(recipe, settings):
                if (resolved := ResolvedRecipe(recipe, earlier)).id in backed_up:
                    return resolved
    today = {migrations.REVISION: TRAINING_REVISION}
    return ResolvedRecipe(recipe.replace(**today), settings | today)


def why_new(resolved: ResolvedRecipe) -> str | None:
    """One line on a stored run that differs from this one only in a key or two."""
    if resolved.run.path.exists():
        return None
    ours, close = resolved.public_settings, []
    for run, theirs in runs_of_revision(resolved.run.output_dir, TRAINING_REVISION):
        differing = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        if 0 < len(differing) <= 2:
            line = f"it differs from {run.path.name} only in {' and '.join(differing)}"
            close.append((len(differing), -run.path.stat().st_mtime, f"This is a new run: {line}."))
    return min(close)[2] if close else None


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
