"""Writes and verifies a folder's `SHA256SUMS` file, which is in the format of `sha256sum`."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from runner.runs import storage

CHECKSUMS = "SHA256SUMS"
CARD = "README.md"
"""The model card's file name. The card has no checksum, because scoring and users both edit it."""


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[str]:
    """Returns the relative paths of the files in a folder that should have a checksum."""
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if name not in (CHECKSUMS, CARD))


def seal(folder: Path) -> None:
    """Writes a folder's `SHA256SUMS` file, so that later damage to its files can be detected."""
    lines = (f"{digest_file(folder / name)}  {name}\n" for name in files_in(folder))
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


@contextmanager
def sealing(folder: Path) -> Iterator[None]:
    """Writes a folder's checksums and flushes it to disk, in the background of a `with` block.

    The caller can read a large export back meanwhile, and must not change the folder.
    """
    with ThreadPoolExecutor() as executor:
        tasks = [executor.submit(task, folder) for task in (seal, storage.flush_all)]
        yield
    for task in tasks:
        task.result()


def read_checksums(folder: Path) -> dict[str, str]:
    """Returns the digests in a folder's `SHA256SUMS` by file name, or {} if a line is damaged."""
    text = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace")
    entries = re.findall(r"(?m)^([0-9a-f]{64})  ([\w./-]+)\n", text)
    if len(entries) != len(text.splitlines()):
        return {}
    return {name: digest for digest, name in entries}


def find_damage(
    folder: Path, required: Iterable[str], digest: Callable[[Path], str] = digest_file
) -> str | None:
    """Checks a folder against its checksums, and describes the first problem, or returns None.

    A file that is neither listed in `SHA256SUMS` nor `required` is ignored.
    """
    if not (folder / CHECKSUMS).is_file():
        return f"{CHECKSUMS} is missing"
    listed = read_checksums(folder)
    if not listed:
        return f"{CHECKSUMS} cannot be read"
    for name in dict.fromkeys([*required, *listed]):
        if not (folder / name).is_file():
            return f"{name} is missing"
        if listed.get(name) != digest(folder / name):
            return f"{name} does not match its checksum"
    return None
