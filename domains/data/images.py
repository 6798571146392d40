"""Images as uint8 RGB tensors of the size that a domain's perception sees."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import ExifTags, Image, ImageOps, ImageStat
from torch import Tensor

from cbns.domains.data.names import match_names, name_finder
from cbns.executors.errors import InputError

MAX_PIXELS = 80_000_000
_MOST_KEPT = 200_000_000  # bytes

Size = tuple[int, int]  # width, height
ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class Picture(NamedTuple):
    pixels: UInt8[Tensor, "3 height width"]
    source_size: Size


class Images(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, size: Size) -> Picture:
        """Raises `InputError` if the image is missing or broken."""
        ...

    def only(self, names: Iterable[str]) -> "Images":
        """These images, in a form that is light to send to another process."""
        ...


def read_image(source: ImageSource, size: Size | None = None) -> Picture:
    """From any file that Pillow reads, a Pillow image, an RGB array, or a channels-first tensor."""
    with _refusing(source):
        if isinstance(source, str | os.PathLike):
            return _from_file(source, size)
        return _picture(source if isinstance(source, Image.Image) else _from_array(_as_array(source)), size)


class LastPicture:
    """As `read_image`, but it decodes nothing if it is given the same content as the last time."""

    def __init__(self) -> None:
        self._last: tuple[tuple, Picture] | None = None

    def __call__(self, source: ImageSource, size: Size) -> Picture:
        with _refusing(source):
            if (content := _content(source)) is None:
                return read_image(source, size)
            if not self._last or self._last[0] != (size, content):
                # From the bytes that were compared, as the file may have changed since.
                picture = _from_file(BytesIO(content), size) if isinstance(content, bytes) else None
                self._last = (size, content), picture or read_image(source, size)
        return self._last[1]


def _content(source: ImageSource) -> bytes | tuple | None:
    """A copy of all that decides its picture, unless it is too large to keep or can be read only once."""
    if isinstance(source, str | os.PathLike):
        file = Path(source)
        return file.read_bytes() if file.is_file() and file.stat().st_size <= _MOST_KEPT else None
    if not isinstance(source, Image.Image):
        array = _as_array(source)
        stored = array.transpose(np.argsort(array.strides)[::-1])  # as it lies in memory, which is quicker
        layout = array.dtype, array.shape, array.strides
        return (layout, stored.tobytes()) if array.nbytes <= _MOST_KEPT else None
    if 4 * source.width * source.height > _MOST_KEPT:
        return None
    pixels, colours = source.tobytes(), (source.getpalette(None), source.info.get("transparency"))
    return source.mode, source.size, pixels, colours, _orientation(source)


@contextmanager
def _refusing(source: ImageSource) -> Iterator[None]:
    name = source if isinstance(source, str | os.PathLike) else "the image"
    try:
        yield
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or f'broken image ({error})'}") from None


def as_pillow(pixels: UInt8[Tensor, "3 height width"]) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def _from_file(file: str | os.PathLike[str] | BytesIO, size: Size | None) -> Picture:
    with Image.open(file) as image:
        return _picture(image, size)


def _as_array(source: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(source, Tensor):
        source = source.detach().cpu().movedim(0, -1).squeeze(-1).numpy()
    return np.asarray(source)


def _from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(as_bytes(pixels))


def as_bytes(pixels: np.ndarray) -> UInt8[np.ndarray, "..."]:
    """From numbers that run from 0 to 255, or from 0 to 1."""
    if pixels.dtype == np.uint8 or not pixels.size:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        raise ValueError(f"pixels must be from 0 to 255 or from 0 to 1, not from {low} to {high}")
    return np.rint(pixels * (255 if high <= 1 else 1)).astype(np.uint8)


def _picture(image: Image.Image, size: Size | None) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()  # a PNG's orientation may come after its pixels
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image if image.mode in ("RGB", "RGBA") else image.convert("RGBA")
    rgb = image.convert("RGB")
    if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255:
        # What is transparent is background, whose colour is the commonest.
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, tuple(ImageStat.Stat(rgb).median)), image)
    if size and size != image.size:
        rgb = rgb.resize(size, Image.Resampling.BICUBIC)
    return Picture(torch.from_numpy(np.array(rgb)).permute(2, 0, 1), image.size)


def _orientation(image: Image.Image) -> object:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def file_names(folder: Path) -> list[str]:
    """Of all the files below it."""
    places = ((Path(parent).relative_to(folder), files) for parent, _, files in os.walk(folder))
    return [(place / file).as_posix() for place, files in places for file in files]


class ImageFolder:
    def __init__(self, folder: Path, asked: Collection[str] = ()) -> None:
        """The names that questions have `asked` for are matched together, and reported once."""
        self.folder, self._place = folder, folder.absolute()  # a worker has another working directory
        self._asked = asked

    @cached_property
    def find(self) -> Callable[[str], str | None]:
        find = name_finder(file_names(self._place))
        matched = dict.fromkeys(self._asked) | match_names(self._asked, find, self.folder)
        return lambda name: matched[name] if name in matched else find(name)

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def read(self, name: str, size: Size) -> Picture:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.folder / name}: the image is missing")
        return read_image(self._place / found, size)

    def only(self, names: Iterable[str]) -> Images:
        some = ImageFolder(self.folder)
        some._place = self._place
        some.find = {name: self.find(name) for name in names}.get
        return some


class GivenImages:
    def __init__(
        self, sources: Mapping[str, ImageSource], reader: Callable[[ImageSource, Size], Picture] = read_image
    ) -> None:
        self.sources, self.reader = sources, reader

    def __contains__(self, name: str) -> bool:
        return name in self.sources

    def read(self, name: str, size: Size) -> Picture:
        if name not in self.sources:
            raise InputError(f"{name}: the image is missing")
        return self.reader(self.sources[name], size)

    def only(self, names: Iterable[str]) -> Images:
        return GivenImages({name: self.sources[name] for name in names if name in self})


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

    def only(self, names: Iterable[str]) -> Images:
        rows = self.rows
        return self if rows is None else GivenImages({n: np.array(rows[int(n), :, :, 2::-1]) for n in names})


_HALF_OUTLINE = 14.0  # the change over two pixels that gives half the full strength


def outlines(images: Float[Tensor, "images 3 height width"]) -> Float[Tensor, "images 1 height width"]:
    """The strength of edges, saturating so that a shape looks the same in any colour."""
    squares, spare = images.new_zeros(2, len(images), 1, *images.shape[2:])
    inner, slope = squares[..., 1:-1, 1:-1], spare[..., 1:-1, 1:-1]
    for plane in images.split(1, 1):  # in place, as fresh memory takes longer than the sums
        inner.addcmul_(torch.sub(plane[..., 1:-1, 2:], plane[..., 1:-1, :-2], out=slope), slope)
        inner.addcmul_(torch.sub(plane[..., 2:, 1:-1], plane[..., :-2, 1:-1], out=slope), slope)
    saturation = torch.add(squares.sqrt_(), _HALF_OUTLINE, out=spare)
    return squares.mul_(255).div_(saturation)


def with_outlines(images: UInt8[Tensor, "images 3 height width"]) -> Float[Tensor, "images 4 height width"]:
    planes = torch.empty(len(images), 4, *images.shape[2:], device=images.device)
    planes[:, :3] = images
    planes[:, 3:] = outlines(planes[:, :3])
    return planes
