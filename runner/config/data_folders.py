"""Which of a folder's files are data, and of which split, by the names that `datasets` knows."""

import re
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UserError

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".xlsx",
                 ".arrow")  # fmt: skip
_PACKED = re.compile(r"\.(gz|zst|bz2|xz)$")
_PROSE = (".txt", ".md", "")
_ABOUT_THE_DATA = re.compile(r"(licen[cs]e|copying)(-\w+)?|notice|citation|changelog")
_BOOKKEEPING = re.compile(r"(dataset_(dict|infos?)|state)\.json|cache-\w+\.arrow|~\$.*")
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {word: split for split, words in _KEYWORDS.items() for word in words}
_SHARD = re.compile(r"(?:.*/)?data/(\w+)-\d{5}-of-\d{5}[^/]*")
_SLICE = re.compile(r"(\w+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def data_suffix(path: Path) -> str:
    """The suffix that tells a file's type, looking past one such as `.gz`."""
    return Path(_PACKED.sub("", path.name.lower())).suffix


@dataclass(frozen=True)
class Part:
    """Of `train[:100]+test`, either one."""

    split: str
    start: str | None
    stop: str | None

    def rows(self, total: int) -> range:
        def bound(text: str | None) -> int | None:
            if text and text.endswith("%"):
                percent = int(text[:-1])
                return round(total * (percent + 100 * (percent < 0)) / 100)
            return int(text) if text else None

        return range(total)[bound(self.start) : bound(self.stop)]


def parts_of(split: str) -> list[Part]:
    found = [_SLICE.fullmatch(part) for part in split.replace(" ", "").split("+")]
    if not all(found):
        raise UserError(f"split {split!r}: write it as train, train[:1000] or train[:10%]+test.")
    return [Part(*each.groups()) for each in found if each]


@dataclass(frozen=True)
class Listing:
    parts: list[tuple[Part, list[Path]]]
    left_out: dict[Path, str]
    """Each with the reason."""

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(file for _, files in self.parts for file in files))


def _why_no_data(file: Path) -> str | None:
    name, suffix = file.name.lower(), data_suffix(file)
    stem = name.partition(".")[0]
    if stem == "readme" or (suffix in _PROSE and _ABOUT_THE_DATA.fullmatch(stem)):
        return "about the data"
    if _BOOKKEEPING.fullmatch(name) and (name != "state.json" or any(file.parent.glob("*.arrow"))):
        return "about the data"
    return None if suffix in DATA_SUFFIXES else "of no known type"


def _split_of(file: Path, root: Path) -> str | None:
    name = file.relative_to(root).as_posix()
    if "/" in name and (root / "dataset_dict.json").exists():
        return name.partition("/")[0]
    if shard := _SHARD.fullmatch(file.as_posix()):
        return None if shard[1] in ("data", "part", "shard") else shard[1]
    words = re.split(r"[-._ 0-9/]+", name.lower())
    return next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), None)


def _of_split(splits: dict[Path, str | None], wanted: str, place: Path) -> list[Path]:
    """Files that name no split are training files."""
    names = {wanted, _SPLIT_OF.get(wanted, wanted), *[None] * (wanted == "train")}
    found = set(splits.values())
    if chosen := [file for file, split in splits.items() if split in names]:
        return chosen
    if found == {None} or (wanted == "train" and len(found) == 1):
        return list(splits)
    there = ", ".join(sorted({split or "train" for split in found}))
    raise UserError(f"{place} has no split {wanted}. Set the source's `split` to one of {there}.")


def list_folder(folder: Path, split: str) -> Listing:
    found = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    ]
    left_out = {file: reason for file in found if (reason := _why_no_data(file))}
    if not (files := [file for file in found if file not in left_out]):
        raise UserError(f"{folder} holds no data file ({', '.join(DATA_SUFFIXES)}).")
    splits = {file: _split_of(file, folder) for file in files}
    if split == "train" and "train" not in splits.values():  # A story may be called "The test".
        splits |= {file: None for file in files if data_suffix(file) in _PROSE}
    listing = _select(splits, split, folder)
    return Listing(listing.parts, left_out | listing.left_out)


def list_named(files: list[Path], split: str, place: Path) -> Listing:
    """Files that the user has picked are all taken, unless another split than `train` is asked."""
    if all(part.split == "train" for part in parts_of(split)):
        return Listing([(part, files) for part in parts_of(split)], {})
    splits = {file: _split_of(file, file.parent) if files[1:] else None for file in files}
    return _select(splits, split, place)


def _select(splits: dict[Path, str | None], split: str, place: Path) -> Listing:
    parts = [(part, _of_split(splits, part.split, place)) for part in parts_of(split)]
    taken = {file for _, files in parts for file in files}
    others = (file for file in splits if file not in taken)
    return Listing(parts, {file: f"of the split {splits[file] or 'train'}" for file in others})
