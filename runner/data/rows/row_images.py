"""Puts the images of a raw row into its messages, where their parts or marks say."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.data_folders import is_image_name
from runner.data.files.images import Image, Placed
from runner.data.files.records import RowError, find_column, normalize_name
from runner.data.images.finder import SOURCE_KEYS, ImageFinder, require_few
from runner.data.rows.derived_columns import is_derived
from runner.data.rows.formats import FIELD_ALIASES, FORMATS, PREDICTION, Keys
from runner.data.rows.row import IMAGES, Message, Prompt
from runner.data.rows.row_flags import IMAGE_FIELDS, is_blank
from runner.errors import prefix_errors
from runner.system.console import count

MARK = "<image>"
"""The text that says where an image of the row's column goes, as in LLaMA-Factory's data."""
CAPTION_FIELDS = ("completion", *FIELD_ALIASES["completion"], "label", "labels", "category",
                  "class", "caption", PREDICTION)  # fmt: skip
"""The fields that may hold the answer to an image alone, in order of preference."""
FILE_NAME = "file_name"
"""The field with which a `metadata` file names its images, as `datasets` expects it."""
_PROMPT_FIELDS = {fields.required[0] for fields in FORMATS.values()}
_PROMPT_NAMES = {*_PROMPT_FIELDS, *FIELD_ALIASES["prompt"], *FIELD_ALIASES["messages"]}
_PART_TYPES = ("image", "image_url", "input_image")


def is_image_part(part: Any) -> bool:
    """Returns whether a part of a turn is an image, as transformers or OpenAI spell it."""
    if not isinstance(part, dict):
        return False
    return part["type"] in _PART_TYPES if part.get("type") else not is_blank(part.get("image"))


def image_keys(keys: Keys, columns: Mapping[str, str]) -> Keys:
    """Returns the keys that may hold a row's images: `data.columns.images`, or the usual names."""
    if named := columns.get("images"):
        return (named,) if is_derived(named, keys) else tuple(find_column(named, keys))
    assigned = set(map(normalize_name, columns.values()))
    names = (name for name in IMAGE_FIELDS if name not in assigned)
    return tuple(key for name in names for key in find_column(name, keys))


def metadata_columns(path: str, fields: Any) -> dict[str, str]:
    """Returns the `data.columns` for the images of a row of a `metadata` file, or else none."""
    names_image = isinstance(fields, dict) and is_image_name(str(fields.get(FILE_NAME)))
    return {"images": FILE_NAME} if names_image and Path(path).name.startswith("metadata.") else {}


def caption_columns(keys: Keys, columns: Mapping[str, str], needs_answer: bool) -> dict[str, str]:
    """Returns the further `data.columns` for rows whose prompt is only an image, or else none.

    A field `text` is plain text unless `data.columns` says that the images are wanted. It is then
    the prompt if there is an answer, and otherwise the answer.
    """
    images = image_keys(keys, columns)
    if not images or columns.keys() & _PROMPT_FIELDS:
        return {}
    assigned = set(map(normalize_name, columns.values()))
    key_by_name = {normalize_name(key): key for key in keys if normalize_name(key) not in assigned}
    may_be_text = "images" in columns and "completion" not in columns
    names = (*CAPTION_FIELDS, "text") if may_be_text else CAPTION_FIELDS
    answer = next((key_by_name[name] for name in names if name in key_by_name), None)
    prompts = key_by_name.keys() & _PROMPT_NAMES - {answer and normalize_name(answer)}
    if prompts and not (prompts == {"text"} and "images" in columns):
        return {}
    prompt = {"prompt": key_by_name["text"] if prompts else f"{{{images[0]}}}"}
    if answer and "completion" not in columns:
        return prompt | {"completion": answer}
    return prompt if "completion" in columns or not needs_answer else {}


def with_images(
    messages: list[Message], column: list[Image] | None, finder: ImageFinder
) -> list[Message]:
    """Returns the messages with an `Image` for each of their image parts or marks.

    `column` has the images of the row's own field for them, and is None if there is no such field.
    They fill the parts that name no image, or else the marks, or else precede the first question.
    """
    if not any(IMAGES in message for message in messages):
        if column is None:
            return messages
        messages = list(map(_with_marks_as_parts, messages))
    parts = [part for message in messages for _, part in message.get(IMAGES, ())]
    require_few(len(parts))
    if column and not parts:
        first = next((n for n, turn in enumerate(messages) if turn["role"] == "user"), None)
        if first is not None:
            messages[first] = messages[first] | {IMAGES: [(0, {})] * len(column)}
        parts = [{}] * len(column)
    open_places = sum(not _names_its_image(part) for part in parts)
    repeats_parts = not open_places and len(column or []) == len(parts)
    if open_places != len(column or []) and not repeats_parts:
        images, places = count(len(column or []), "image"), count(open_places, "place")
        raise RowError(f"it has {images}, and {places} for one, such as {MARK}")
    unplaced = iter(column or [])
    return [_with_found_images(message, unplaced, finder) for message in messages]


def with_given_images(prompt: Prompt, images: Sequence[Image]) -> Prompt:
    """Returns the prompt with the images of `--image` at its marks, or else before its text."""
    if not images:
        return prompt
    with prefix_errors("--image", RowError):
        if any(IMAGES in message for message in prompt.messages):
            raise RowError("the prompt has images of its own")
        return replace(prompt, messages=with_images(prompt.messages, list(images), ImageFinder()))


def _names_its_image(part: dict[str, Any]) -> bool:
    return any(not is_blank(part.get(key)) for key in SOURCE_KEYS)


def _with_marks_as_parts(message: Message) -> Message:
    if message["role"] != "user" or MARK not in message["content"]:
        return message
    content, *rest = message["content"].split(MARK)
    parts: list[tuple[int, dict[str, Any]]] = []
    for following in rest:
        parts.append((len(content), {}))
        content += following
    return message | {"content": content, IMAGES: parts}


def _with_found_images(message: Message, unplaced: Iterator[Image], finder: ImageFinder) -> Message:
    if IMAGES not in message:
        return message
    placed = tuple(
        Placed(at, finder.find(part) if _names_its_image(part) else next(unplaced))
        for at, part in message[IMAGES]
    )
    return message | {IMAGES: placed}
