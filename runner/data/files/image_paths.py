"""Rewrites the relative paths of images in a record that is saved in another folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.data_folders import is_image_name

_IMAGE_KEY = re.compile("(?i)image|img|photo|picture|path|url|file")


def with_moved_images(
    value: Any, origins: Sequence[Path], folder: Path | None, key: str = ""
) -> Any:
    """Makes paths that are relative to one of `origins` relative to `folder`, or else absolute."""
    if isinstance(value, dict):
        return {
            name: with_moved_images(item, origins, folder, name) for name, item in value.items()
        }
    if type(value) is list:
        return [with_moved_images(item, origins, folder, key) for item in value]
    if type(value) is str and is_image_name(value) and _IMAGE_KEY.search(key) and value[0] != "/":
        for file in (origin / value for origin in origins):
            if os.path.isfile(file):
                return os.path.relpath(file, folder) if folder else os.path.abspath(file)
    return value
