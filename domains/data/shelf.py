"""Keeps each image's tensors for as long as they are needed, in memory that does not grow with the images."""

import os
import weakref
from collections.abc import Mapping
from tempfile import SpooledTemporaryFile, gettempdir

from safetensors.torch import load, save
from torch import Tensor

from cbns.executors.errors import naming_the_file

_IN_MEMORY = 16_000_000  # bytes


class Shelf:
    """Once they are many, they move to a temporary file, which not even a killed process leaves behind."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> dict[str, Tensor]:
        """On the CPU."""
        start, length = self._places[key]
        self._file.seek(start)
        return load(self._file.read(length))

    def __setitem__(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with naming_the_file(gettempdir()):
            self._places[key] = self._file.seek(0, os.SEEK_END), self._file.write(content)
