"""Turns a value that stands for an image, such as a path, bytes or a URL, into an `Image`."""

import base64
import binascii
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from runner.data.files.images import MAX_IMAGE_BYTES, BadImage, Image
from runner.data.files.records import RowError
from runner.data.rows.row_flags import is_blank
from runner.data.rows.values import describe_type, parse_if_string
from runner.errors import first_line
from runner.runs import storage

SOURCE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")
"""The keys under which an object holds an image, or says where it is, in order of preference."""
MOST_IMAGES = 256
"""The most images that one row or one request may have."""
_WEB_ADDRESS = re.compile(r"(?i)https?://")
# This is how JPEG, PNG, GIF and WebP files start in base64.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0K|R0lGOD|UklGR)[\w+/=\s]{40,}\Z")
_LIST_OR_OBJECT = re.compile(r"""\s*(\[\s*["'{]|\{\s*["'])""")
_SECONDS_FOR_A_REPLY = 60
_TOO_LARGE = f"has more than {MAX_IMAGE_BYTES // 10**6} MB, which is the limit"


@dataclass(frozen=True)
class ImageFinder:
    """Finds the images that one file's rows hold or name, and raises `RowError` for a bad one."""

    allows: Literal["refuse", "embedded", "local", "fetch"] = "local"
    """The value of `data.images`, or `embedded` if neither a file nor a URL may be read."""
    folder: Path = Path()
    """The folder that paths are relative to."""
    checks: bool = True
    """Whether each image is decoded, to find damage. A second reading does without."""
    on_file: Callable[[str], None] | None = None
    """A function that receives each path before it is read, even if there is no such file."""

    def in_column(self, value: Any, what: str) -> list[Image]:
        """Returns the images in a field, which holds none, one, or a list of them."""
        if is_blank(value):
            return []
        if type(value) is str and _LIST_OR_OBJECT.match(value):
            value = parse_if_string(value, what)
        items = value if isinstance(value, list) else [value]
        require_few(len(items))
        is_empty = isinstance(value, dict) and all(map(is_blank, value.values()))
        return [] if is_empty else [self.find(item) for item in items]

    def find(self, value: Any) -> Image:
        if self.allows == "refuse":
            raise RowError("it has an image, and data.images is `refuse`")
        while isinstance(value, dict):
            key = next((key for key in SOURCE_KEYS if not is_blank(value.get(key))), None)
            if key is None:
                raise RowError(f"an image has none of the keys {', '.join(SOURCE_KEYS)}")
            value = value[key]
            if key in ("bytes", "base64") and type(value) is str and value[:5] != "data:":
                value = f"data:;base64,{value}"
        if not isinstance(value, str | bytes):
            raise RowError(f"an image is {describe_type(value)}, and neither a path nor bytes")
        is_embedded = isinstance(value, bytes) or value[:5] == "data:" or _BARE_BASE64.match(value)
        try:
            image = _embedded(value) if is_embedded else self._linked(str(value).strip())
            if self.checks:
                image.check()
        except BadImage as error:
            name = "its image" if is_embedded else f"the image {value!r:.200}"
            raise RowError(f"{name} {error}") from None
        return image

    def _linked(self, place: str) -> Image:
        if self.allows == "embedded":
            raise BadImage("is no data: URL, and neither files nor other URLs are read")
        is_on_the_web = bool(_WEB_ADDRESS.match(place))
        if is_on_the_web and self.allows != "fetch":
            raise BadImage("is a URL, which is fetched only with data.images=fetch")
        path = _download_path(place) if is_on_the_web else self._path(place)
        try:
            if is_on_the_web and not os.path.isfile(path):
                _download(place, Path(path))
        finally:
            if self.on_file:
                self.on_file(path)
        if not os.path.isfile(path):
            raise BadImage(f"is missing; there is no file {path!r:.300}")
        try:
            if os.path.getsize(path) > MAX_IMAGE_BYTES:
                raise BadImage(_TOO_LARGE)
            return Image.of(Path(path).read_bytes(), path)
        except OSError as error:
            raise BadImage(f"cannot be read: {error.strerror}") from None

    def _path(self, place: str) -> str:
        if "\0" in place:
            raise BadImage("is no path")
        if place.startswith("file://"):
            place = unquote(place.removeprefix("file://"))
        folder = self.folder.absolute()
        path = os.path.join(folder, os.path.expanduser(place))
        if "\\" in place and not os.path.isfile(path):  # The data was written on Windows.
            return os.path.join(folder, place.replace("\\", "/"))
        return path


def require_few(images: int) -> None:
    if images > MOST_IMAGES:
        raise RowError(f"it has more than {MOST_IMAGES} images, which is the limit")


def _embedded(value: str | bytes) -> Image:
    try:
        data = value if isinstance(value, bytes) else base64.b64decode(value.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise BadImage("is not valid base64") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImage(_TOO_LARGE)
    return Image.of(data)


def _download_path(url: str) -> str:
    """Returns where a fetched image is kept, so that every reading of the data gets the same."""
    from huggingface_hub import cached_assets_path

    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()
    return str(cached_assets_path("recipe-runner", "images") / name)


def _download(url: str, path: Path) -> None:
    import httpx

    data = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_SECONDS_FOR_A_REPLY) as reply:
            reply.raise_for_status()
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    raise BadImage(_TOO_LARGE)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise BadImage(f"cannot be fetched: {first_line(error)}") from None
    Image.of(bytes(data)).check()  # An error page must not be kept in the image's place.
    with storage.atomic_path(path) as scratch:
        scratch.write_bytes(data)
