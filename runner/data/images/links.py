"""Records the image files that a reading of the data has used, to notice when one changes."""

import hashlib
import json
import os
from pathlib import Path

from runner.config.schema import Data

_FILE = "linked_images.jsonl"


def _line(path: str) -> str:
    """Returns a file's path with its size and times, which change whenever the file does."""
    try:
        stat = os.stat(path)
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    except (OSError, ValueError):
        stamp = []
    return json.dumps([path, stamp]) + "\n"


def _places(data: Data) -> str:
    """Returns where the data lies, which decides the files that its relative paths name."""
    places = [[source.path, *map(str, source.files())] for source in data.local_sources]
    return json.dumps(places) + "\n"


class LinkedImages:
    """The list of image files in the cache folder of one reading of the data."""

    def __init__(self, folder: Path, data: Data) -> None:
        self._file = folder / _FILE
        self._data = data

    def __bool__(self) -> bool:
        return self._file.exists()

    def add(self, path: str) -> None:
        with self._file.open("a") as file:
            if not file.tell():
                file.write(_places(self._data))
            file.write(_line(path))

    def change(self) -> str | None:
        """Returns a digest of the files' present state, or None if it is the recorded one."""
        if not self:
            return None
        with self._file.open() as file:
            recorded = hashlib.sha256(next(file).encode())
            present = hashlib.sha256(_places(self._data).encode())
            for line in file:
                recorded.update(line.encode())
                present.update(_line(json.loads(line)[0]).encode())
        return None if present.digest() == recorded.digest() else present.hexdigest()
