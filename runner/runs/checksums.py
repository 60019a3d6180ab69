"""A folder's `SHA256SUMS`, in the format of `sha256sum`, which shows damage to any of its files."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from runner.runs import storage

CHECKSUMS = "SHA256SUMS"
CARD = "README.md"
"""Never listed: it is written again with each new score, and users edit it."""


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[str]:
    found = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in found if name not in (CHECKSUMS, CARD))


def seal(folder: Path) -> None:
    lines = (f"{digest_file(folder / name)}  {name}\n" for name in files_in(folder))
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


@contextmanager
def sealing(folder: Path) -> Iterator[None]:
    """Seals a large folder and flushes it to disk, while the caller reads it back."""
    with ThreadPoolExecutor() as beside:
        tasks = [beside.submit(task, folder) for task in (seal, storage.flush_all)]
        yield
    for task in tasks:
        task.result()


def listed_in(folder: Path) -> dict[str, str]:
    """Each file's digest by its name; nothing if the list itself is damaged."""
    text = (folder / CHECKSUMS).read_text(encoding="utf-8", errors="replace")
    found = re.findall(r"(?m)^([0-9a-f]{64})  ([\w./-]+)\n", text)
    return {name: digest for digest, name in found if len(found) == len(text.splitlines())}


def fault_in(
    folder: Path, required: Iterable[str], digest: Callable[[Path], str] = digest_file
) -> str | None:
    """Files that are neither listed nor `required` are not looked at."""
    if not (folder / CHECKSUMS).is_file():
        return f"{CHECKSUMS} is missing"
    if not (listed := listed_in(folder)):
        return f"{CHECKSUMS} cannot be read"
    for name in dict.fromkeys([*required, *listed]):
        if not (folder / name).is_file():
            return f"{name} is missing"
        if listed.get(name) != digest(folder / name):
            return f"{name} does not match its checksum"
    return None
