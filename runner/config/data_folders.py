"""Decides which files are data and which split each belongs to, by the names `datasets` uses."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.errors import UserError

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".xlsx",
                 ".arrow")  # fmt: skip
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff",
                  ".avif", ".ppm", ".pgm", ".heic")  # fmt: skip
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst|bz2|xz)$")
_PROSE_SUFFIXES = (".txt", ".md", "")
_ABOUT_THE_DATA = re.compile(r"(licen[cs]e|copying)(-\w+)?|notice|citation|changelog")
_BOOKKEEPING = re.compile(r"(dataset_(dict|infos?)|state)\.json|cache-\w+\.arrow|~\$.*")
_LIST_OF_LABELS = re.compile(r"(?i)(class(es)?|labels?|categories|synsets)([-_]?(names|map))?\.txt")
_BESIDE_DATA = "an image beside data files"
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {word: split for split, words in _KEYWORDS.items() for word in words}
_SHARD = re.compile(r"(?:.*/)?data/(\w+)-\d{5}-of-\d{5}[^/]*")
_SLICE = re.compile(r"(\w+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def data_suffix(path: Path) -> str:
    """Returns the suffix that gives a file's type, ignoring a compression suffix such as `.gz`."""
    return Path(_COMPRESSION_SUFFIX.sub("", path.name.lower())).suffix


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@dataclass(frozen=True)
class Part:
    """One term of a split expression, such as `train[:100]` or `test` in `train[:100]+test`."""

    split: str
    start: str | None
    stop: str | None

    def rows(self, total: int) -> range:
        """Returns the indices of the rows that the slice selects from a split of `total` rows."""

        def bound(text: str | None) -> int | None:
            if not text:
                return None
            if not text.endswith("%"):
                return int(text)
            percent = int(text[:-1])
            if percent < 0:
                percent += 100
            return round(total * percent / 100)

        return range(total)[bound(self.start) : bound(self.stop)]


def parts_of(split: str) -> list[Part]:
    """Parses a split expression such as `train[:100]+test` into its parts."""
    parts = []
    for text in split.replace(" ", "").split("+"):
        match = _SLICE.fullmatch(text)
        if not match:
            raise UserError(
                f"split {split!r}: write it as train, train[:1000] or train[:10%]+test."
            )
        parts.append(Part(*match.groups()))
    return parts


@dataclass(frozen=True)
class Listing:
    """The files that a data source reads, and the files that it leaves out."""

    parts: list[tuple[Part, list[Path]]]
    """Each term of the source's split expression, with the files that it reads."""
    left_out: dict[Path, str]
    """The files that are not read, each with the reason."""
    images: list[tuple[str, str | None]] = field(default_factory=list)
    """If the source is a folder of images, each one's relative path and its subfolder's name."""

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(file for _, files in self.parts for file in files))


def _why_not_data(file: Path) -> str | None:
    """Returns why a file in a data folder is not data, or None if it is data."""
    name, suffix = file.name.lower(), data_suffix(file)
    stem = name.partition(".")[0]
    if stem == "readme" or (suffix in _PROSE_SUFFIXES and _ABOUT_THE_DATA.fullmatch(stem)):
        return "about the data"
    if _BOOKKEEPING.fullmatch(name) and (name != "state.json" or any(file.parent.glob("*.arrow"))):
        return "about the data"
    return None if suffix in DATA_SUFFIXES else "of no known type"


def _split_of(file: Path, root: Path) -> str | None:
    """Returns the split that the file's path under `root` names, or None if it names none."""
    name = file.relative_to(root).as_posix()
    if "/" in name and (root / "dataset_dict.json").exists():
        return name.partition("/")[0]
    if shard := _SHARD.fullmatch(file.as_posix()):
        return None if shard[1] in ("data", "part", "shard") else shard[1]
    words = re.split(r"[-._ 0-9/]+", name.lower())
    return next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), None)


def _files_of_split(splits: dict[Path, str | None], wanted: str, place: Path) -> list[Path]:
    """Returns the files of the wanted split. Files that name no split count as training files."""
    names: set[str | None] = {wanted, _SPLIT_OF.get(wanted, wanted)}
    if wanted == "train":
        names.add(None)
    present = set(splits.values())
    if chosen := [file for file, split in splits.items() if split in names]:
        return chosen
    if present == {None} or (wanted == "train" and len(present) == 1):
        return list(splits)
    known = ", ".join(sorted({split or "train" for split in present}))
    raise UserError(f"{place} has no split {wanted}. Set the source's `split` to one of {known}.")


def _visible_names(folder: Path, follows_links: bool = False) -> Iterator[str]:
    """Yields the relative path of each file in and below the folder that is not hidden."""
    for parent, subfolders, names in os.walk(folder, followlinks=follows_links):
        here = Path(parent)
        above = [each.resolve() for each in (here, *here.parents)] if subfolders else []
        subfolders[:] = [
            name for name in subfolders if name[0] != "." and (here / name).resolve() not in above
        ]
        prefix = "" if here == folder else f"{here.relative_to(folder).as_posix()}/"
        yield from (prefix + name for name in names if name[0] != ".")


def _list_images(folder: Path, names: list[str], split: str) -> Listing:
    """Lists the images of a split with their labels, from `LABEL/...` or `SPLIT/LABEL/...`."""
    split_by_top = {top: _SPLIT_OF.get(top.lower()) for top in {n.partition("/")[0] for n in names}}
    is_nested = any(split_by_top[name.partition("/")[0]] for name in names if name.count("/") > 1)
    has_splits = is_nested or all(split_by_top.values())
    splits = {
        folder / top: (split_by_top[top] or top) if has_splits else None for top in split_by_top
    }
    selected = _select(dict(sorted(splits.items())), split, folder)
    images: list[tuple[str, str | None]] = []
    for part, tops in selected.parts:
        wanted = {top.name for top in tops}
        chosen = sorted(name for name in names if name.partition("/")[0] in wanted)
        for index in part.rows(len(chosen)):
            subfolders = chosen[index].split("/")[int(has_splits) : -1]
            images.append((chosen[index], subfolders[0] if subfolders else None))
    return Listing([], selected.left_out, images)


def list_folder(folder: Path, split: str) -> Listing:
    """Lists the data files of a split in a folder and its subfolders, skipping hidden files.

    A folder that has images and no data file is a source of those images.
    """
    names = list(_visible_names(folder))
    images = list(filter(is_image_name, names))
    files, left_out = [], {}
    for file in sorted(folder / name for name in names if not is_image_name(name)):
        if not file.is_file():
            continue
        if reason := _why_not_data(file):
            left_out[file] = reason
        else:
            files.append(file)
    lists_of_labels = dict.fromkeys(files, "about the data")
    if all(_LIST_OF_LABELS.fullmatch(file.name) for file in files):
        labelled = list(filter(is_image_name, _visible_names(folder, follows_links=True)))
        if labelled:
            listing = _list_images(folder, labelled, split)
            return replace(listing, left_out=left_out | lists_of_labels | listing.left_out)
    if not files:
        raise UserError(f"{folder} holds no data file ({', '.join(DATA_SUFFIXES)}).")
    left_out |= dict.fromkeys((folder / name for name in sorted(images)), _BESIDE_DATA)
    splits = {file: _split_of(file, folder) for file in files}
    # The name of a prose file need not mean a split, as a story may be called "The test".
    if split == "train" and "train" not in splits.values():
        splits |= {file: None for file in files if data_suffix(file) in _PROSE_SUFFIXES}
    listing = _select(splits, split, folder)
    return Listing(listing.parts, left_out | listing.left_out)


def list_named(files: list[Path], split: str, place: Path) -> Listing:
    """Lists the files given by a path or glob. For the split `train`, all of them are read."""
    if all(part.split == "train" for part in parts_of(split)):
        return Listing([(part, files) for part in parts_of(split)], {})
    splits = {file: _split_of(file, file.parent) if len(files) > 1 else None for file in files}
    return _select(splits, split, place)


def _select(splits: dict[Path, str | None], split: str, place: Path) -> Listing:
    """Lists the files that a split expression reads, given the split that each file belongs to."""
    parts = [(part, _files_of_split(splits, part.split, place)) for part in parts_of(split)]
    taken = {file for _, files in parts for file in files}
    others = (file for file in splits if file not in taken)
    return Listing(parts, {file: f"of the split {splits[file] or 'train'}" for file in others})
