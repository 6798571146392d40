"""What a frozen detector makes of each image. It is kept on disk, so that no image takes a second pass."""

import ctypes
import hashlib
import logging
import math
import os
import sys
from collections.abc import Callable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch
from jaxtyping import Float, Int, UInt8
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cbns.domains.data.images import Size
from cbns.domains.data.shelf import Shelf
from cbns.domains.data.writing import write_whole

CACHE = "CBNS_CACHE"  # the variable that names another folder
_VERSION = 1  # of what is kept
_RELEASE_EVERY = 8  # images, as to get the memory back slows the next one by a quarter
_THUMBNAIL, _MOST_OBLONG = 160, 4.0

_log = logging.getLogger("cbns")


class Proposals(NamedTuple):
    """Of one image."""

    features: Float[Tensor, "proposals features"]
    boxes: Float[Tensor, "proposals 4"]  # as shares of the image's sides
    log_odds: Float[Tensor, "proposals classes"]
    thumbnail: UInt8[Tensor, "3 side side"]
    lot: Int[Tensor, ""]  # a random number that the image alone decides

    def to(self, device: torch.device) -> "Proposals":
        return Proposals(*(field.to(device) for field in self))


class Proposer:
    """No torch module, so that a run stores none of the detector's weights."""

    def __init__(self, make: Callable[[], nn.Module], identity: object) -> None:
        """The detector is made when an image first needs it.

        Its `identity` keys what it finds. Without one, as for a user's code, that lasts only as long as this.
        """
        self._make, self._identity, self._on_disk = make, repr((_VERSION, identity)).encode(), bool(identity)
        self.folder = Path(os.environ.get(CACHE) or user_cache_path("cbns")).expanduser() / "proposals"
        self._unwritten, self._detections = Shelf(), count(1)

    @cached_property
    def detector(self) -> nn.Module:
        with torch.random.fork_rng([]):
            return self._make().eval().requires_grad_(False)

    def __deepcopy__(self, memo: dict) -> "Proposer":
        """Copies of a model share the frozen detector, and the file of what it found."""
        return self

    def __call__(self, pixels: UInt8[Tensor, "3 height width"], size: Size) -> Proposals:
        """`size` is that in which the image came."""
        return self.kept(key := self.key(pixels, size)) or self.detected(key, pixels, size)

    def key(self, pixels: UInt8[Tensor, "3 height width"], size: Size) -> str:
        digest = hashlib.sha256(self._identity + repr(tuple(map(int, size))).encode())
        digest.update(pixels.permute(1, 2, 0).contiguous().cpu().numpy().data)
        return digest.hexdigest()

    def kept(self, key: str) -> Proposals | None:
        try:
            return Proposals(**load((self.folder / key).read_bytes()))
        except (OSError, SafetensorError):
            return Proposals(**self._unwritten[key]) if key in self._unwritten else None

    @torch.no_grad()
    def detected(self, key: str, pixels: UInt8[Tensor, "3 height width"], size: Size) -> Proposals:
        image = pixels[None] / 255
        stretch = math.sqrt(min(max(size[0] / size[1], 1 / _MOST_OBLONG), _MOST_OBLONG))
        side = math.sqrt(math.prod(pixels.shape[1:]))
        own = interpolate(
            image, (round(side / stretch), round(side * stretch)), mode="bicubic", antialias=True
        )
        features, boxes, log_odds = self.detector.to(pixels.device)(own.clamp(0, 1))
        thumbnail = (255 * interpolate(image, (_THUMBNAIL, _THUMBNAIL), mode="area")).round().byte()
        shares = boxes / boxes.new_tensor(own.shape[:1:-1] * 2)
        fields = (features[0].half(), shares[0], log_odds[0], thumbnail[0], torch.tensor(int(key[:8], 16)))
        self._keep(key, found := Proposals(*(field.cpu().contiguous() for field in fields)))
        if next(self._detections) % _RELEASE_EVERY == 0:
            _release_free_memory()
        return found

    def _keep(self, key: str, found: Proposals) -> None:
        if self._on_disk:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                # Other processes share the folder.
                return write_whole(self.folder / key, save(found._asdict()), by_way_of=f".{uuid4().hex}")
            except OSError as error:
                if not self._unwritten:
                    _log.warning(f"{self.folder}: {error.strerror}, so features are not kept. Set {CACHE}.")
        self._unwritten[key] = found._asdict()


def _release_free_memory() -> None:
    """oneDNN caches a little for each new shape of image, and glibc would keep the megabytes in between."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
