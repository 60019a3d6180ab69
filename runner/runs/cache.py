"""Digests of files and values, and work that is done once for each digest."""

import functools
import hashlib
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.errors import RunFailed, UserError
from runner.runs import checksums, locks, storage
from runner.runs.checksums import digest_file
from runner.system.console import log

KINDS = ("digests", "scan", "tokens", "tokenizer", "choices", "reference",
         "baseline", "stand-in", "answers")  # fmt: skip
_ENTRY = re.compile(r"(\.unfinished-)?[0-9a-f]{24}(-[0-9a-f]{8})?")
_WORTH_REMEMBERING = 4 << 20
# An edit within one tick of the file system's clock would not change the times.
_SETTLED_NS = 2_000_000_000


def digest_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def _is_intact(folder: Path, *stamps: object) -> bool:
    """Remembered until one of its files is touched, as a sweep asks for each of its trials."""
    return not checksums.fault_in(folder, checksums.files_in(folder))


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(frozen=True)
class Cache:
    output_dir: Path

    def file_digest(self, path: Path) -> str:
        try:
            stat = path.stat()
            if stat.st_size < _WORTH_REMEMBERING:
                return digest_file(path)
            memo = self._path("digests", _stamp(path))
            with suppress(OSError, ValueError):
                digest, check = memo.read_text().split()
                if check == digest_value(digest):
                    return digest
            settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
            digest = digest_file(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None
        if settled:
            with suppress(RunFailed):
                storage.write_text(memo, f"{digest} {digest_value(digest)}")
        return digest

    def folder_of(self, kind: str) -> Path:
        return storage.inside(self.output_dir, ".cache", kind)

    def _path(self, kind: str, key: Any) -> Path:
        return self.folder_of(kind) / digest_value(key)[:24]

    def entries(self) -> list[Path]:
        """Only what has our own kind of name, as `output_dir` may be a home folder."""
        found = (path for kind in KINDS for path in self.output_dir.glob(f".cache/{kind}/*"))
        return [path for path in found if _ENTRY.fullmatch(path.name)]

    def has(self, kind: str, key: Any) -> bool:
        path = self._path(kind, key)
        try:
            return _is_intact(path, *map(_stamp, sorted(path.iterdir())))
        except OSError:
            return False

    def folder(self, kind: str, key: Any, fill: Callable[[Path], None]) -> Path:
        """The folder for `key`, filled by the first process that asks, and again if damaged."""
        path = self._path(kind, key)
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

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        def fill(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.folder(kind, key, fill) / "value.json").read_text())


def cache_of(recipe: Recipe) -> Cache:
    return Cache(Path(recipe.output_dir))
