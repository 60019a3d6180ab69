"""Computes digests of files and values, and caches work on disk under the digest of a key."""

import functools
import hashlib
import json
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.errors import RunFailed, UserError
from runner.runs import checksums, locks, storage
from runner.runs.checksums import digest_file
from runner.system.console import log

KINDS = ("digests", "scan", "tokens", "tokenizer", "choices", "reference",
         "baseline", "stand-in", "answers", "verdicts", "features", "scratch")  # fmt: skip
"""The kinds of entries that `clean` deletes. An endpoint's answers stay, as they were paid for."""
_ENTRY_NAME = re.compile(r"(\.unfinished-)?[0-9a-f]{24}(-[0-9a-f]{8})?")
_SMALLEST_CACHED_FILE = 4 << 20
# A file's digest is cached only once the file is this old, because another edit within one tick
# of the file system's clock would leave its timestamps unchanged.
_SETTLED_NS = 2_000_000_000


def digest_value(value: Any) -> str:
    """Returns the SHA-256 of a value's JSON form, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def _is_intact(folder: Path, *stamps: object) -> bool:
    """Returns whether a cache entry's files match their checksums.

    The result is memoized until `stamps`, the files' inodes, sizes and timestamps, change, because
    a sweep repeats the check for each trial.
    """
    return not checksums.find_damage(folder, checksums.files_in(folder))


def _stamp(path: Path) -> tuple[int, ...]:
    """Returns the file's inode, size and timestamps, which change whenever the file does."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(frozen=True)
class Cache:
    """The cache in `OUTPUT_DIR/.cache`. An entry is found by its kind and a JSON-like key."""

    output_dir: Path

    def file_digest(self, path: Path) -> str:
        """Returns a file's SHA-256. A large file is hashed again only after it has changed."""
        try:
            stat = path.stat()
            if stat.st_size < _SMALLEST_CACHED_FILE:
                return digest_file(path)
            entry = self.path_of("digests", _stamp(path))
            with suppress(OSError, ValueError):
                digest, checksum = entry.read_text().split()
                if checksum == digest_value(digest):
                    return digest
            is_settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
            digest = digest_file(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None
        if is_settled:
            with suppress(RunFailed):
                storage.write_text(entry, f"{digest} {digest_value(digest)}")
        return digest

    def folder_of(self, kind: str) -> Path:
        """Returns the folder that holds all cache entries of one kind."""
        return storage.inside(self.output_dir, ".cache", kind)

    @contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """Yields a temporary folder, which `clean` removes if a killed process has left it."""
        entry = self.path_of("scratch", uuid.uuid4().hex)
        with storage.explaining(entry.parent):
            entry.mkdir(parents=True)
        try:
            yield str(entry)
        finally:
            shutil.rmtree(entry, ignore_errors=True)

    def path_of(self, kind: str, key: Any) -> Path:
        """Returns the path of an entry, whether or not it exists."""
        return self.folder_of(kind) / digest_value(key)[:24]

    def entries(self) -> list[Path]:
        """Returns the paths of all cache entries.

        Only names of the form that this class writes count, because `output_dir` may be a home
        folder whose `.cache` holds other programs' files.
        """
        paths = (path for kind in KINDS for path in self.output_dir.glob(f".cache/{kind}/*"))
        return [path for path in paths if _ENTRY_NAME.fullmatch(path.name)]

    def has(self, kind: str, key: Any) -> bool:
        """Returns whether the cache has an undamaged entry for this key."""
        path = self.path_of(kind, key)
        try:
            return _is_intact(path, *map(_stamp, sorted(path.iterdir())))
        except OSError:
            return False

    def folder(self, kind: str, key: Any, fill: Callable[[Path], None]) -> Path:
        """Returns the cached folder for `key`, and first calls `fill` if it is missing or damaged.

        Only one process fills a folder, while any others wait for it.
        """
        path = self.path_of(kind, key)
        if not self.has(kind, key):
            with locks.hold(self.output_dir, path.name, f"the {kind} cache", wait=True):
                if not self.has(kind, key):
                    if (path / checksums.CHECKSUMS).exists():
                        log.warning(f"The {kind} cache in {path} is damaged, and is made again.")
                    storage.clear_leftovers(path.parent, path.name)
                    with storage.atomic_folder(path) as scratch:
                        fill(scratch)
                        checksums.seal(scratch)
        return path

    def read(self, kind: str, key: Any) -> Any:
        """Returns the JSON value that `write` stored, or None if it is missing or damaged."""
        with suppress(OSError, ValueError, TypeError):
            value, checksum = json.loads(self.path_of(kind, key).read_bytes())
            if checksum == digest_value([key, value]):
                return value
        return None

    def write(self, kind: str, key: Any, value: Any) -> None:
        """Stores a small JSON value in a file of its own. It takes no lock, unlike `value`."""
        storage.write_text(self.path_of(kind, key), json.dumps([value, digest_value([key, value])]))

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Returns the cached JSON value for `key`, and first calls `compute` if there is none."""

        def fill(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.folder(kind, key, fill) / "value.json").read_text())


def cache_of(recipe: Recipe) -> Cache:
    return Cache(Path(recipe.output_dir))
