"""Asks a model's own processor which text stands for an image, and for the image's pixels."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import PIL.Image

from runner.data.chat import Span
from runner.data.files.images import Image
from runner.data.images.tokens import ImageTokens
from runner.data.renderer import Unrenderable
from runner.errors import UserError, first_line, prefix_errors
from runner.runs.cache import digest_value

GRID = "image_grid_thw"
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "text_replacement_offsets", *_TOKEN_TYPES)


class _Spelling(NamedTuple):
    """What the processor makes of an image of some size."""

    text: str
    tokens: int
    grid: list[int] | None


class Expanded(NamedTuple):
    """A rendered conversation in which each image's mark has given way to the image's tokens."""

    text: str
    images: list[ImageTokens]
    spans: list[Span]
    """The range of characters of each image."""
    marks: list[Span]
    """The range of characters of each mark in the text as it was before."""

    def moved(self, position: int) -> int:
        """Returns where a position between two characters of the original text is now."""
        growth = [
            span[1] - mark[1]
            for span, mark in zip(self.spans, self.marks, strict=True)
            if mark[1] <= position
        ]
        return position + (growth[-1] if growth else 0)


class ImageProcessor:
    """Wraps a transformers processor. `placeholder` is the model's `image_token_id`."""

    def __init__(self, processor: Any, placeholder: int) -> None:
        self._processor = processor
        self._placeholder = placeholder
        self._mark: str = processor.image_token
        """The text that a chat template writes for an image."""
        self._placeholder_text: str = processor.tokenizer.convert_ids_to_tokens(placeholder)
        self._lock = threading.Lock()  # A tokenizer's settings cannot be shared between threads.
        self._spelling = lru_cache(maxsize=4096)(self._spelling_of_size)

    @cached_property
    def key(self) -> str:
        """A cache key for all that decides the processor's outputs."""
        backend = type(self._processor.image_processor).__name__
        return digest_value([backend, self._placeholder, self._processor.to_json_string()])

    def _call(self, texts: list[str], pictures: list[list[Any]], **options: Any) -> Any:
        with self._lock:
            return self._processor(text=texts, images=pictures, add_special_tokens=False, **options)

    def _sample(self, size: tuple[int, int], text: str) -> Any:
        picture = PIL.Image.new("RGB", size, "grey")
        return self._call([text], [[picture]], return_text_replacement_offsets=True)

    def _spelling_of_size(self, size: tuple[int, int]) -> _Spelling:
        try:
            output = self._sample(size, self._mark)
        except Exception as error:  # A processor refuses a shape with whatever error comes first.
            shape = f"{size[0]} by {size[1]} pixels"
            cause = first_line(error)
            raise Unrenderable(f"the processor fails on an image of {shape}: {cause}") from None
        text = output["text_replacement_offsets"][0][0]["replacement"]
        grid = list(map(int, output[GRID][0])) if GRID in output else None
        return _Spelling(text, text.count(self._placeholder_text), grid)

    @cached_property
    def _probe(self) -> Any:
        with prefix_errors("model.processor_args: the processor fails", ValueError, TypeError):
            return self._sample((64, 64), f"a{self._mark}b")

    @property
    def token_types(self) -> list[str]:
        """The names of the model's inputs that are 1 at an image's tokens, and 0 elsewhere."""
        return [name for name in _TOKEN_TYPES if name in self._probe]

    def require_support(self) -> None:
        """Raises `UserError` if the processor does more than to replace each image's mark."""
        output = self._probe
        ids = list(map(int, output["input_ids"][0]))
        is_image = [int(token == self._placeholder) for token in ids]
        replaced = (output.get("text_replacement_offsets") or [[]])[0]
        text = "a" + "".join(each["replacement"] for each in replaced) + "b"
        if (
            not any(is_image)
            or ids != self._processor.tokenizer(text, add_special_tokens=False).input_ids
            or any(list(map(int, output[name][0])) != is_image for name in self.token_types)
            or "cross_attention_mask" in output
        ):
            raise UserError(
                "model.source: this model is not supported for images, as its processor does more "
                "than to put an image's tokens in the place of its mark."
            )

    def expand(self, text: str, images: Sequence[Image], needs_all: bool = True) -> Expanded:
        """Puts the images' tokens in the places that a chat template has marked in `text`.

        Without `needs_all`, the text may end before the later images.
        """
        first, *rest = text.split(self._mark)
        if len(rest) < len(images) and needs_all:
            raise Unrenderable("the chat template does not show images; use the model's own")
        if len(rest) > len(images) or any(
            self._placeholder_text in each for each in [first, *rest]
        ):
            raise Unrenderable("its text spells out a token that stands for an image")
        pieces, tokens, spans, marks = [first], [], [], []
        old_end = new_end = len(first)
        for image, following in zip(images, rest, strict=False):
            spelling = self._spelling(image.dimensions())
            tokens.append(ImageTokens.of(image, spelling.tokens, self._placeholder, spelling.grid))
            marks.append((old_end, old_end + len(self._mark)))
            spans.append((new_end, new_end + len(spelling.text)))
            pieces += [spelling.text, following]
            old_end, new_end = marks[-1][1] + len(following), spans[-1][1] + len(following)
        return Expanded("".join(pieces), tokens, spans, marks)

    def pixels(self, rows: Sequence[Sequence[Image]]) -> dict[str, Any]:
        """Returns `pixel_values` and the tower's other inputs, for the images of these rows."""
        pictures = [[image.decoded() for image in row] for row in rows if row]
        texts = [self._mark * len(row) for row in pictures]
        output = self._call(texts, pictures, return_tensors="pt", padding=len(texts) > 1)
        return {name: value for name, value in output.items() if name not in _TEXT_OUTPUTS}
