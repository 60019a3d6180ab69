"""Keeps what a recipe takes from the environment out of all that is made to be shared."""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import Any

from runner.config.keys import flatten
from runner.config.schema import Recipe
from runner.config.yaml_files import map_texts

# A shorter value, such as `8`, is a part of many a word by chance.
SHORTEST_INSIDE_A_WORD = 4


def with_private_values(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """`settings` are the recipe's, before they were interpolated."""
    texts = [str(value) for value in flatten(settings).values()]
    if not (asking := [text for text in texts if "oc.env" in text]):
        return recipe
    # A variable's name may itself be interpolated from another key.
    named = texts if any(re.search(r"oc\.env\s*:[^,}]*\$\{", text) for text in asking) else asking
    words = {word for text in named for word in re.findall(r"\w+", text)}
    values = (os.environ[name] for name in sorted(words & os.environ.keys()))
    return recipe.replace(private=list(dict.fromkeys([*recipe.private, *filter(None, values)])))


def hide(private: Iterable[str], value: Any) -> Any:
    """Each such text gets a short tag of its own, so that runs can still be told apart."""
    patterns = [
        re.escape(text) if len(text) >= SHORTEST_INSIDE_A_WORD else rf"\b{re.escape(text)}\b"
        for text in sorted(private, key=len, reverse=True)
    ]

    def tag(found: re.Match[str]) -> str:
        return f"[private {hashlib.sha256(found[0].encode(errors='replace')).hexdigest()[:3]}]"

    return (
        map_texts(lambda text: re.sub("|".join(patterns), tag, text), value) if patterns else value
    )


def public_name(recipe: Recipe) -> str:
    """The recipe's name as folders, summaries and trackers show it."""
    return hide(recipe.private, recipe.name)
