"""Reads and writes a safetensors file one tensor at a time, so that it need not fit in memory."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}


class TensorFile(Mapping[str, Tensor]):
    """The tensors of a safetensors file. Each is mapped into memory only while it is in use."""

    def __init__(self, file: Path | str) -> None:
        self._file = file
        with safe_open(file, "pt") as tensors:
            self._names = dict.fromkeys(tensors.keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        with safe_open(self._file, "pt") as tensors:
            return tensors.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_tensors(
    file: Path, like: Mapping[str, Tensor], value_of: Callable[[str], Tensor]
) -> None:
    """Writes a safetensors file with the names, shapes and types of `like`.

    `value_of` is asked for each tensor only when that is written. The library's own `save_file`
    needs all tensors at once.
    """
    header = {}
    end = 0
    for name, tensor in like.items():
        start, end = end, end + tensor.numel() * tensor.dtype.itemsize
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # Readers map the values into memory, which needs alignment.
    with file.open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        for name in like:
            stream.write(value_of(name).detach().cpu().reshape(-1).view(torch.uint8).numpy())
