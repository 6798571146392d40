"""Finds which of a split's images and scenes can be learned from."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import UInt8
from torch import Tensor
from tqdm.auto import tqdm

from cbns.domains.dataset import SceneLabels, Split
from cbns.domains.images import Size
from cbns.executors.domain import Grid
from cbns.executors.errors import InputError

_CACHE_BYTES = 2**30


class UsableImages:
    """Reads each image once. With `keep` the first gigabyte stays in memory, and the rest is read again."""

    def __init__(self, split: Split, keep: bool = True) -> None:
        self.split = split
        self.sizes: dict[str, Size] = {}
        self.faults: dict[str, str] = {}
        self._kept: dict[str, Tensor] = {}
        for name in tqdm(dict.fromkeys(q.image for q in split), "reading images", unit="image", delay=2):
            try:
                pixels, self.sizes[name] = split.picture(name)
            except InputError as error:
                self.faults[name] = str(error)
                continue
            if keep and len(self._kept) * pixels.numel() < _CACHE_BYTES:
                self._kept[name] = pixels

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    def pixels(self, name: str) -> UInt8[Tensor, "3 height width"]:
        return self._kept[name] if name in self._kept else self.split.picture(name).pixels

    def labels(self) -> dict[str, SceneLabels]:
        """The scenes that say where their objects are and what they are like, in perception's pixels."""
        if isinstance(self.split.domain.layout, Grid) or not self.sizes:
            return {}
        scenes = {
            name: scene
            for name in self.sizes
            if (scene := self.split.scenes.get(name)) and scene.centres is not None and scene.has_attributes
        }
        seen = self.split.domain.layout.image_size
        sizes = [self.sizes[name] for name in scenes]
        frames = coordinate_frames(scenes.values(), sizes, seen)
        return {
            name: replace(scene, centres=scene.centres * torch.tensor(seen) / torch.tensor(frame))
            for (name, scene), frame in zip(scenes.items(), frames, strict=True)
            if scene.centres is not None
        }


def coordinate_frames(scenes: Iterable[SceneLabels], own: list[Size], usual: Size) -> list[Size]:
    """The image size that each scene's pixel coordinates refer to.

    Images are often resized while their scene file is not, so this is the images' own size or the domain's
    usual one: whichever puts the objects nearer the middle on average.
    """
    centres = [torch.zeros(0, 2) if scene.centres is None else scene.centres for scene in scenes]

    def off_centre(frames: list[Size]) -> float:
        shares = [points / torch.tensor(frame) for points, frame in zip(centres, frames, strict=True)]
        return float((torch.cat(shares).mean(0) - 0.5).norm()) if shares else 0.0

    return min(own, [usual] * len(own), key=off_centre)
