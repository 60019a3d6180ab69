"""Stores the images of tokenized examples, so that a step can read any of them at once.

An image that is a file of its own is read from there. One that came as bytes, as in a Parquet file,
is appended to a file beside the tokens.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from runner.data.files.images import Image
from runner.data.images.tokens import ImageTokens

_SUFFIX = ".images"


class ImageWriter:
    """Describes images for the tokens' file at `path`, and keeps the bytes that have no file."""

    def __init__(self, path: Path) -> None:
        self._path = path.with_suffix(_SUFFIX)
        self._start_by_digest: dict[str, int] = {}

    def add(self, images: Sequence[ImageTokens]) -> str:
        """Returns the text from which `ImageReader.read` gives these images again."""
        described = []
        for tokens in images:
            image = tokens.image
            place = [image.digest, image.path, self._start_of(image), image.size]
            described.append([place, tokens.count, tokens.placeholder, tokens.grid])
        return json.dumps(described)

    def _start_of(self, image: Image) -> int:
        if image.data is None:
            return image.start
        if image.digest not in self._start_by_digest:
            with self._path.open("ab") as file:
                self._start_by_digest[image.digest] = file.tell()
                file.write(image.data)
        return self._start_by_digest[image.digest]


class ImageReader:
    """Gives back the images that an `ImageWriter` has described for the tokens' file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = str(path.with_suffix(_SUFFIX))

    def read(self, described: str) -> list[ImageTokens]:
        return [
            ImageTokens.of(Image(digest, path or self._path, start, size), *others)
            for (digest, path, start, size), *others in json.loads(described)
        ]
