"""Finds the settings in which any number of runs differ, for the `runs` command.

Parsing a recipe is far slower than reading `identity.json`, so the latter decides what differs. A
recipe is read only for a value that the identity leaves out as a default or replaces by a digest,
and then for only one of the runs that share it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from runner.config.keys import Settings
from runner.config.migrations import REVISION, revision_of
from runner.errors import UserError
from runner.runs.cache import digest_value
from runner.runs.folder import IDENTITY, Run, read_json
from runner.sweeps.difference import COUNTED_BY_CONTENT, short_digest
from runner.sweeps.trial_results import canonical, settings_of


def _identity(run: Run) -> Settings | None:
    identity = read_json(run.path / IDENTITY)
    return identity | {REVISION: revision_of(identity)} if isinstance(identity, dict) else None


def _under(settings: Settings, key: str) -> Any:
    """Returns a key's value or, if it is a section such as a source with options, its keys."""
    section = {
        name.removeprefix(f"{key}."): value
        for name, value in settings.items()
        if name.startswith(f"{key}.")
    }
    return settings.get(key, section or None)


def _told_apart(values: list[Any], contents: list[Any]) -> list[Any]:
    """Adds a digest to the paths that stand for different contents in different runs."""
    held: dict[str, set[str]] = {}
    for value, content in zip(values, contents, strict=True):
        held.setdefault(canonical(value), set()).add(canonical(content))
    return [
        f"{value} ({digest_value(content)[:6]})" if len(held[canonical(value)]) > 1 else value
        for value, content in zip(values, contents, strict=True)
    ]


def differing_settings(runs: Sequence[Run]) -> list[Settings]:
    """Returns each run's values of the settings that are part of the id and differ among them.

    Files are compared by their contents. A run whose `identity.json` is unreadable has no values.
    """
    identities = {run: identity for run in runs if (identity := _identity(run))}

    @cache
    def recipe_settings(run: Run) -> Settings:
        try:
            return settings_of(run.stored_recipe)
        except UserError:
            return {}

    def values_of(key: str) -> list[Any]:
        section_kind = f"{key.partition('.')[0]}.kind"
        examples: dict[str, Run] = {}
        values = []
        for run, identity in identities.items():
            if key.startswith("code of "):
                values.append(short_digest(identity.get(key)))
            elif key in identity and key not in COUNTED_BY_CONTENT:
                values.append(identity[key])
            else:
                # A default depends on the revision and on the section's kind.
                case = canonical([identity.get(name) for name in (key, REVISION, section_kind)])
                values.append(_under(recipe_settings(examples.setdefault(case, run)), key))
        if key in COUNTED_BY_CONTENT:
            return _told_apart(values, [identity.get(key) for identity in identities.values()])
        return values

    result: dict[Run, Settings] = {run: {} for run in runs}
    for key in sorted({key for identity in identities.values() for key in identity}):
        if len({canonical(identity.get(key)) for identity in identities.values()}) == 1:
            continue
        values = values_of(key)
        if len(set(map(canonical, values))) > 1:
            for run, value in zip(identities, values, strict=True):
                result[run][key] = value
    return [result[run] for run in runs]
