"""An image is decoded as a viewer shows it, and a faulty one is refused with its cause."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Picture

from runner.data.files.images import Image
from runner.data.files.records import RowError
from runner.data.images.finder import ImageFinder
from runner.errors import UserError

from support import vision

UPRIGHT = vision.picture(0, (24, 16))
STORED_BY_ORIENTATION = {
    2: Picture.Transpose.FLIP_LEFT_RIGHT,
    3: Picture.Transpose.ROTATE_180,
    4: Picture.Transpose.FLIP_TOP_BOTTOM,
    5: Picture.Transpose.TRANSPOSE,
    6: Picture.Transpose.ROTATE_90,
    7: Picture.Transpose.TRANSVERSE,
    8: Picture.Transpose.ROTATE_270,
}


def shown(picture, format="PNG", **options):
    return ImageFinder().find(vision.encoded(picture, format, **options))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_BY_ORIENTATION)
def test_a_rotated_photo_is_upright(format, orientation):
    exif = Picture.Exif()
    exif[0x0112] = orientation
    stored = UPRIGHT.transpose(STORED_BY_ORIENTATION[orientation])
    quality = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    image = shown(stored, format, exif=exif, **quality.get(format, {}))
    assert image.dimensions() == (24, 16)
    np.testing.assert_allclose(np.array(image.decoded(), int), np.array(UPRIGHT, int), atol=5)


def with_palette():
    picture = Picture.new("P", (4, 4), 0)
    picture.putpalette([9, 9, 9])
    return picture


@pytest.mark.parametrize(
    ("picture", "options", "colour"),
    [
        (Picture.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Picture.new("RGBA", (4, 4), (255, 0, 0, 128)), {}, (255, 127, 127)),
        (Picture.new("LA", (4, 4), (0, 0)), {}, (255, 255, 255)),
        (with_palette(), {"transparency": 0}, (255, 255, 255)),
        (with_palette(), {"format": "GIF", "transparency": 0}, (255, 255, 255)),
        (with_palette(), {}, (9, 9, 9)),
        (Picture.new("RGB", (4, 4), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Picture.new("L", (4, 4), 70), {}, (70, 70, 70)),
        (Picture.new("1", (4, 4), 1), {}, (255, 255, 255)),
        (Picture.new("I;16", (4, 4), 257 * 70), {}, (70, 70, 70)),
        (Picture.new("I;16", (4, 4), 257 * 70), {"format": "TIFF"}, (70, 70, 70)),
        (Picture.new("F", (4, 4), 0.5), {"format": "TIFF"}, (127, 127, 127)),
        (Picture.new("CMYK", (4, 4), (255, 0, 0, 0)), {"format": "JPEG"}, (0, 255, 255)),
        (Picture.new("CMYK", (4, 4), (0, 0, 0, 255)), {"format": "TIFF"}, (0, 0, 0)),
        (Picture.new("CMYK", (4, 4), 0), {"format": "JPEG", "icc_profile": b"?"}, (255, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(picture, options, colour):
    decoded = shown(picture, **options).decoded()
    assert decoded.mode == "RGB"
    assert decoded.getpixel((1, 1)) == pytest.approx(colour, abs=1)


def claiming(width, height):
    """A small PNG file whose header claims this size."""
    data = vision.encoded(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (claiming(9000, 9000), "more than 70,000,000 pixels"),
        (claiming(100_000, 100_000), "more than 70,000,000 pixels"),
        (vision.encoded(vision.picture(0, (99, 99)))[:-200], "is damaged"),
        (vision.encoded(vision.picture(0, (400, 400)), "JPEG")[:-900], "is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "of none of the types"),
        (b"", "of none of the types"),
        ("data:image/png;base64,abc", "not valid base64"),
        ("no.png", "'no.png' is missing"),
        (".", "is missing"),
        ("x" * 5000, "is missing"),
        ("a\0b.png", "is no path"),
        ("https://example.invalid/a.png", "only with data.images=fetch"),
        (7, "neither a path nor bytes"),
        ({"name": "a.png"}, "none of the keys"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_image_is_refused_with_its_cause(value, cause):
    with pytest.raises(RowError, match=cause):
        ImageFinder().find(value)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(RowError, match="more than 100 MB"):
        ImageFinder(folder=tmp_path).find("huge.png")


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF"]), st.data())
def test_an_image_with_any_bytes_changed_is_refused_or_can_be_used(format, data):
    damaged = bytearray(vision.encoded(UPRIGHT, format))
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        image = ImageFinder().find(bytes(damaged))
    except RowError:
        return
    assert image.decoded().size == image.dimensions()


def test_every_spelling_gives_the_same_image(tmp_path):
    data = vision.encoded(UPRIGHT)
    (tmp_path / "a b").mkdir()
    (file := tmp_path / "a b/c.png").write_bytes(data)
    text = base64.b64encode(data).decode()
    spellings = [
        *("a b/c.png", " a b/c.png ", "a b\\c.png", str(file), file.as_uri(), data, text),
        f"data:image/png;base64,{text}",
        {"bytes": data, "path": "gone.png"},
        {"bytes": None, "path": "a b/c.png"},
        {"bytes": text},
        {"type": "image_url", "image_url": {"url": "a b/c.png", "detail": "low"}},
    ]
    assert set(map(ImageFinder(folder=tmp_path).find, spellings)) == {Image.of(data)}


def test_a_file_that_changes_after_it_was_read_is_not_used(tmp_path):
    UPRIGHT.save(tmp_path / "a.png")
    image = ImageFinder(folder=tmp_path).find("a.png")
    vision.picture(1).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="has changed or is gone"):
        image.decoded()
