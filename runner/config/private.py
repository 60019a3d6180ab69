"""Masks a recipe's secrets, such as environment variables, in output that may be shared."""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import Any

from runner.config.keys import flatten
from runner.config.schema import Recipe
from runner.config.yaml_files import map_texts

# A shorter value, such as `8`, occurs inside many words by chance, so only whole words are masked.
SHORTEST_INSIDE_A_WORD = 4


def with_private_values(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Returns the recipe with each value that it reads from the environment marked as a secret.

    The values are added to the recipe's `private` list, whose strings are masked in output.
    `settings` are the recipe's settings before their interpolations were resolved.
    """
    texts = [str(value) for value in flatten(settings).values()]
    env_texts = [text for text in texts if "oc.env" in text]
    if not env_texts:
        return recipe
    # A variable's name may itself be interpolated, and can then come from any other key.
    has_indirect_name = any(re.search(r"oc\.env\s*:[^,}]*\$\{", text) for text in env_texts)
    searched = texts if has_indirect_name else env_texts
    words = {word for text in searched for word in re.findall(r"\w+", text)}
    values = (os.environ[name] for name in sorted(words & os.environ.keys()))
    return recipe.replace(private=list(dict.fromkeys([*recipe.private, *filter(None, values)])))


def hide(private: Iterable[str], value: Any) -> Any:
    """Returns the value with each secret in `private` replaced by a tag such as `[private 1a2]`.

    The tag is a short hash of the string, so that runs can still be told apart.
    """
    patterns = [
        re.escape(text) if len(text) >= SHORTEST_INSIDE_A_WORD else rf"\b{re.escape(text)}\b"
        for text in sorted(private, key=len, reverse=True)
    ]

    def tag(match: re.Match[str]) -> str:
        return f"[private {hashlib.sha256(match[0].encode(errors='replace')).hexdigest()[:3]}]"

    if not patterns:
        return value
    return map_texts(lambda text: re.sub("|".join(patterns), tag, text), value)


def public_name(recipe: Recipe) -> str:
    """Returns the recipe's name with secret strings masked, for folders, summaries and trackers."""
    return hide(recipe.private, recipe.name)
