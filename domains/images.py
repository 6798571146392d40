"""Images as uint8 RGB tensors of the size that a domain's perception sees."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image, ImageOps
from torch import Tensor

from cbns.executors.errors import InputError

MAX_PIXELS = 80_000_000

Size = tuple[int, int]  # width, height
ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


class Picture(NamedTuple):
    pixels: UInt8[Tensor, "3 height width"]
    source_size: Size


class Images(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, size: Size) -> Picture:
        """Raises `InputError` if the image is missing or broken."""
        ...


def read_image(source: ImageSource, size: Size) -> Picture:
    """From a file in any format that Pillow reads, a Pillow image, or an RGB array."""
    name = source if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, str | os.PathLike):
            with Image.open(source) as image:
                return _picture(image, size)
        return _picture(source if isinstance(source, Image.Image) else Image.fromarray(source), size)
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or f'broken image ({error})'}") from None


def _picture(image: Image.Image, size: Size) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    rgb = image.convert("RGBA").convert("RGB").resize(size, Image.Resampling.BICUBIC)
    return Picture(torch.from_numpy(np.array(rgb)).permute(2, 0, 1), image.size)


def image_key(name: str) -> str:
    """What identifies an image, so that one saved again in another format or case is still found."""
    return PureWindowsPath(name.strip()).stem.casefold()


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _paths(self) -> dict[str, Path]:
        """By file name, and by key."""
        formats = Image.registered_extensions()
        paths = sorted(path for path in self.folder.glob("*") if path.suffix.lower() in formats)
        return {image_key(path.name): path for path in paths} | {path.name: path for path in paths}

    def _path(self, name: str) -> Path | None:
        return self._paths.get(name) or self._paths.get(image_key(name))

    def __contains__(self, name: str) -> bool:
        return self._path(name) is not None

    def read(self, name: str, size: Size) -> Picture:
        path = self._path(name)
        if path is None:
            raise InputError(f"{self.folder / name}: the image is missing")
        return read_image(path, size)


class GivenImages:
    def __init__(self, sources: Mapping[str, ImageSource]) -> None:
        self.sources = sources

    def __contains__(self, name: str) -> bool:
        return name in self.sources

    def read(self, name: str, size: Size) -> Picture:
        return read_image(self.sources[name], size)


class ImageArray:
    """SHAPES' layout: BGR images along the first axis, named by their row."""

    def __init__(self, rows: UInt8[np.ndarray, "rows height width 3"] | None, path: str) -> None:
        self.rows, self.path = rows, path

    def __contains__(self, name: str) -> bool:
        return self.rows is not None

    def read(self, name: str, size: Size) -> Picture:
        if self.rows is None:
            raise InputError(f"{self.path}: the images are missing")
        rgb = np.array(self.rows[int(name), :, :, 2::-1])
        if rgb.shape[1::-1] == size:
            return Picture(torch.from_numpy(rgb).permute(2, 0, 1), size)
        return read_image(rgb, size)
