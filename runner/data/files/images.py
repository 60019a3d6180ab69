"""Defines `Image`, the encoded bytes of a picture, and decodes them as a viewer shows them."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from runner.errors import UserError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGE_BYTES = 100_000_000
MAX_PIXELS = 70_000_000
# Pillow reads further formats, some of them by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_SENDABLE_FORMATS = ("JPEG", "PNG", "WEBP")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class BadImage(Exception):
    """Says why an image cannot be used, in words that follow the image's name."""


@dataclass(frozen=True, slots=True)
class Image:
    """An image file's bytes, which are either held in `data` or lie in the file at `path`.

    Two images are equal if their bytes are.
    """

    digest: str
    path: str = field(default="", compare=False, repr=False)
    start: int = field(default=0, compare=False, repr=False)
    size: int = field(default=0, compare=False, repr=False)
    data: bytes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes, path: str = "") -> "Image":
        """Returns the image with these bytes. They are not kept if they are the file at `path`."""
        digest = hashlib.sha256(data).hexdigest()[:32]
        return cls(digest, path, 0, len(data), None if path else data)

    def read(self) -> bytes:
        """Returns the image's bytes, and raises `UserError` if its file no longer has them."""
        if self.data is not None:
            return self.data
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self.start)
            data = file.read(self.size)
            if Image.of(data) == self:
                return data
        raise UserError(f"The image {self.path} has changed or is gone since the data was read.")

    def check(self) -> None:
        """Raises `BadImage` unless the whole image can be decoded."""
        with _opened(self.read()) as picture:
            picture.draft(None, (1, 1))  # A JPEG is still read to its end, but takes less memory.
            _as_shown(picture)

    def dimensions(self) -> tuple[int, int]:
        """Returns the width and the height of what `decoded` gives."""
        with _opened(self.read()) as picture:
            width, height = picture.size
            # Pillow gives the size of a TIFF as it is after turning.
            orientation = picture.format != "TIFF" and picture.getexif().get(_ORIENTATION)
            return (height, width) if orientation in _QUARTER_TURNS else (width, height)

    def decoded(self) -> "Picture":
        """Returns the picture upright and in RGB, with anything transparent on white."""
        with _opened(self.read()) as picture:
            return _as_shown(picture)

    def as_data_url(self, longest_side: int | None = None) -> str:
        """Returns the picture as a `data:` URL, which with `longest_side` is a small JPEG."""
        data = self.read()
        with _opened(data) as picture:
            is_plain = picture.mode == "RGB" and picture.getexif().get(_ORIENTATION, 1) == 1
            if is_plain and picture.format in _SENDABLE_FORMATS and not longest_side:
                return data_url(data, picture.format)
            shown = _as_shown(picture)
        if longest_side:
            shown.thumbnail((longest_side, longest_side))
        return picture_as_data_url(shown, "JPEG" if longest_side else "PNG")


class Placed(NamedTuple):
    """An image in a message, with the index of the character of the content that it precedes."""

    at: int
    image: Image


def data_url(data: bytes, format: str) -> str:
    return f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"


def picture_as_data_url(picture: "Picture", format: str = "PNG") -> str:
    """Encodes a Pillow image as a viewer shows it, and returns it as a `data:` URL."""
    encoded = io.BytesIO()
    _as_shown(picture).save(encoded, format)
    return data_url(encoded.getvalue(), format)


@contextmanager
def _opened(data: bytes) -> Iterator["Picture"]:
    """Opens an image without decoding it. Any failure in the block becomes a `BadImage`."""
    import PIL.Image

    too_large = BadImage(f"has more than {MAX_PIXELS:,} pixels, which is the limit")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        yield picture
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is damaged, or of none of the types {', '.join(_FORMATS)}") from None
    except BadImage:
        raise
    except Exception as error:  # Each of Pillow's decoders raises errors of its own.
        raise BadImage(f"is damaged: {first_line(error)}") from None


def _as_shown(picture: "Picture") -> "Picture":
    import PIL.Image
    from PIL import ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Converting would clip 16-bit grey instead of scaling it.
        picture = picture.convert("I").point(lambda value: value / 257)
    elif picture.mode == "F":
        picture = picture.point(lambda value: value * 255)
    elif picture.mode == "CMYK" and picture.info.get("icc_profile"):
        picture = _through_profile(picture)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        white.alpha_composite(picture.convert("RGBA"))
        picture = white
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _through_profile(picture: "Picture") -> "Picture":
    """Converts CMYK by the file's colour profile. Like a viewer, it ignores a damaged profile."""
    from PIL import ImageCms

    profile = io.BytesIO(picture.info["icc_profile"])
    with suppress(ImageCms.PyCMSError, OSError):
        inks, screen = ImageCms.getOpenProfile(profile), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture
    return picture
