"""Gives the tokens of each image ids of their own, so that a list of ids says all about a prompt.

A model gets the same placeholder id for every token of every image. Whatever compares ids, such as
prefix sharing or a cache of answers, would then take two images for the same. So an image's tokens
get consecutive negative ids that follow from its bytes, and `model/vision.py` turns them back.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Self

from runner.data.files.images import Image

_DIGITS_OF_DIGEST = 11
_IDS_PER_IMAGE = 1 << 18


class ImageTokens(int):
    """The id of an image's first token, which also carries the image. Further ids count down."""

    image: Image
    count: int
    """The number of tokens whose embeddings the vision tower gives."""
    placeholder: int
    """The id that the model takes for each of them."""
    grid: list[int] | None
    """The image's size in patches, if the model computes its tokens' positions from that."""

    @classmethod
    def of(cls, image: Image, count: int, placeholder: int, grid: list[int] | None) -> Self:
        tokens = cls(-1 - int(image.digest[:_DIGITS_OF_DIGEST], 16) * _IDS_PER_IMAGE)
        tokens.image, tokens.count = image, count
        tokens.placeholder, tokens.grid = placeholder, grid
        return tokens


def images_in(ids: Iterable[int]) -> list[ImageTokens]:
    return [token for token in ids if isinstance(token, ImageTokens)]


def images_within(ids: list[int], images: Sequence[ImageTokens]) -> list[ImageTokens]:
    """Returns the first of a conversation's images, as many as `ids` has placeholders for."""
    places = ids.count(images[0].placeholder) if images else 0
    ends = accumulate(image.count for image in images)
    return [image for image, end in zip(images, ends, strict=True) if end <= places]


def with_own_ids(ids: list[int], images: Sequence[ImageTokens]) -> list[int]:
    """Replaces the first placeholders in `ids` by the images' own ids."""
    if not images:
        return ids
    placeholder = images[0].placeholder
    own = (
        token for image in images for token in (image, *range(image - 1, image - image.count, -1))
    )
    return [next(own, token) if token == placeholder else token for token in ids]


def with_placeholders(ids: list[int]) -> list[int]:
    """Undoes `with_own_ids`."""
    if min(ids, default=0) >= 0:
        return ids
    placeholder = images_in(ids)[0].placeholder
    return [placeholder if token < 0 else token for token in ids]
