"""Digests of files and values, and work that is done once for each digest."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.errors import RunFailed, UserError
from runner.runs import locks, storage

_WORTH_REMEMBERING = 4 << 20
# An edit within one tick of the file system's clock would not change the times.
_SETTLED_NS = 2_000_000_000


def digest_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Cache:
    output_dir: Path

    def file_digest(self, path: Path) -> str:
        try:
            stat = path.stat()
            if stat.st_size < _WORTH_REMEMBERING:
                return digest_file(path)
            stamp = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            memo = self._path("digests", stamp)
            if memo.exists():
                return memo.read_text()
            settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
            digest = digest_file(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None
        if settled:
            with suppress(RunFailed):
                storage.write_text(memo, digest)
        return digest

    def _path(self, kind: str, key: Any) -> Path:
        return self.output_dir / ".cache" / kind / digest_value(key)[:24]

    def has(self, kind: str, key: Any) -> bool:
        return self._path(kind, key).exists()

    def folder(self, kind: str, key: Any, fill: Callable[[Path], None]) -> Path:
        """The folder for `key`, filled by the first process that asks for it."""
        path = self._path(kind, key)
        if not path.exists():
            with locks.hold(self.output_dir, path.name, f"the {kind} cache", wait=True):
                if not path.exists():
                    storage.clear_leftovers(path.parent, path.name)
                    with storage.atomic_folder(path) as scratch:
                        fill(scratch)
        return path

    def value(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        def fill(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.folder(kind, key, fill) / "value.json").read_text())


def cache_of(recipe: Recipe) -> Cache:
    return Cache(Path(recipe.output_dir))
