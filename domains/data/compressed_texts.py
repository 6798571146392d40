"""Many short texts that are seldom read, in a small part of their size."""

import zlib
from collections.abc import Sequence

import msgspec

_BLOCK = 32


class CompressedTexts:
    """No text may hold a NUL, which JSON never does."""

    def __init__(self, texts: Sequence[msgspec.Raw]) -> None:
        starts = range(0, len(texts), _BLOCK)
        self._blocks = [zlib.compress(b"\0".join(texts[start : start + _BLOCK]), 1) for start in starts]  # type: ignore[arg-type]
        self._open: tuple[int, list[bytes]] = -1, []

    def __getitem__(self, row: int) -> bytes:
        (block, place), opened = divmod(row, _BLOCK), self._open
        if opened[0] != block:
            self._open = opened = block, zlib.decompress(self._blocks[block]).split(b"\0")
        return opened[1][place]
