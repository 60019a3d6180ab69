"""Keeps a frozen vision tower's output for each image on disk, for all epochs and trials."""

import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from runner.data.files.images import Image
from runner.runs.cache import Cache
from runner.system.console import warn_once

_SPARE_BYTES = 2 << 30
_CHECKSUM_BYTES = 4


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


@dataclass(frozen=True)
class FeatureCache:
    """The features in an output folder's cache. A missing or damaged entry is computed again."""

    cache: Cache
    keeps_trained: bool = True
    """Whether the images of training steps will come again, so that theirs are worth writing."""
    reserved_bytes: int = 0
    """The disk space that the run itself needs."""

    def read(self, tower: str, image: Image) -> Tensor | None:
        with suppress(OSError):
            stored = self.cache.path_of("features", [tower, image.digest]).read_bytes()
            data = stored[_CHECKSUM_BYTES:]
            if data and stored[:_CHECKSUM_BYTES] == _checksum(data):
                return safetensors.torch.load(data)["features"]
        return None

    def write(self, tower: str, image: Image, features: Tensor) -> None:
        """Stores the features if the disk has room.

        The write need not be atomic: a reader notices half a file, and all writers write the same.
        """
        data = safetensors.torch.save({"features": features.cpu().contiguous()})
        path = self.cache.path_of("features", [tower, image.digest])
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free - len(data) > self.reserved_bytes + _SPARE_BYTES:
                path.unlink(missing_ok=True)  # A link in its place must not be followed.
                path.write_bytes(_checksum(data) + data)
                return
        warn_once("The disk has no room to cache more of the vision tower's output.")
