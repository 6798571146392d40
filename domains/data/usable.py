"""Finds which of a split's images and scenes can be learned from."""

import hashlib
import zlib
from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample
from tqdm.auto import tqdm

from cbns.domains.data.images import Size
from cbns.domains.data.splits import UNLABELLED, SceneLabels, Split
from cbns.executors.domain import Boxes, Grid
from cbns.executors.errors import InputError

_CACHE_BYTES = 300_000_000
_PROBED_IMAGES = 32
_CLEAR_CONTRAST = 40  # summed over the three channels


class UsableImages:
    """Reads each image once. With `keep` the first 300 MB stay in memory, and the rest is read again."""

    def __init__(self, split: Split, keep: bool = True) -> None:
        self.split = split
        self.sizes: dict[str, Size] = {}
        self.checksums: dict[str, int] = {}
        self.digests: dict[str, bytes] = {}  # long enough that no two images share one
        self.faults: dict[str, str] = {}
        self._kept: dict[str, Tensor] = {}
        for name in tqdm(dict.fromkeys(q.image for q in split), "reading images", unit="image", delay=2):
            try:
                pixels, self.sizes[name] = split.picture(name)
            except InputError as error:
                self.faults[name] = str(error)
                continue
            content = pixels.numpy().tobytes()
            self.checksums[name], self.digests[name] = zlib.crc32(content), hashlib.sha256(content).digest()
            if keep and len(self._kept) * pixels.numel() < _CACHE_BYTES:
                self._kept[name] = pixels

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    def pixels(self, name: str) -> UInt8[Tensor, "3 height width"]:
        return self._kept[name] if name in self._kept else self.split.picture(name).pixels

    def labels(self) -> dict[str, SceneLabels]:
        """The scenes that say where their objects are and what they are like, in perception's pixels."""
        if isinstance(self.split.domain.layout, Boxes):  # of which only the class is ever labelled
            scenes = ((name, self.split.scenes.get(name)) for name in self.sizes)
            return {name: scene for name, scene in scenes if scene and scene.boxes is not None}
        return self._located(lambda scene: scene.has_attributes)

    def positions(self) -> dict[str, SceneLabels]:
        """The scenes that say where their objects are, with nothing else left in them."""
        relations = len(self.split.domain.relations)
        return {
            name: SceneLabels(
                torch.full_like(scene.attributes, UNLABELLED),
                scene.centres,
                torch.zeros(relations, len(scene.attributes), len(scene.attributes), dtype=torch.bool),
            )
            for name, scene in self._located(lambda scene: True).items()
        }

    def _located(self, wanted: Callable[[SceneLabels], bool]) -> dict[str, SceneLabels]:
        if isinstance(self.split.domain.layout, Grid) or not self.sizes:
            return {}
        scenes = {
            name: scene
            for name in self.sizes
            if (scene := self.split.scenes.get(name)) and scene.centres is not None and wanted(scene)
        }
        given = {name: scene.centres for name, scene in scenes.items() if scene.centres is not None}
        centres = self._as_seen(
            {name: points for name, points in given.items() if not scenes[name].in_own_pixels}
        )
        for name in (name for name in given if name not in centres):
            self._require_inside(name, given[name])
            centres[name] = self._scaled(name, given[name])
        return {name: replace(s, centres=centres[name], in_own_pixels=False) for name, s in scenes.items()}

    def _require_inside(self, name: str, centres: Float[Tensor, "objects 2"]) -> None:
        width, height = self.sizes[name]
        for x, y in centres.tolist():
            if x > width or y > height:
                raise InputError(
                    f"{name}: the object at x={x:g}, y={y:g} is outside its {width} x {height} pixels"
                )

    def _scaled(self, name: str, centres: Float[Tensor, "objects 2"]) -> Float[Tensor, "objects 2"]:
        seen, source = self.split.domain.layout.image_size, self.sizes[name]
        return centres if seen == source else centres * torch.tensor(seen) / torch.tensor(source)

    def _as_seen(
        self, centres: dict[str, Float[Tensor, "objects 2"]]
    ) -> dict[str, Float[Tensor, "objects 2"]]:
        """Images are often resized while their scene file is not. So coordinates may be for the images' own
        size or for the domain's, and the reading is taken that puts them on objects."""
        seen = self.split.domain.layout.image_size
        resized = [name for name in centres if self.sizes[name] != seen]
        scaled = {name: self._scaled(name, centres[name]) for name in resized}
        lead = 0.0
        for name in resized[:_PROBED_IMAGES]:
            if_scaled, as_given = _contrast_at(self.pixels(name), torch.stack([scaled[name], centres[name]]))
            lead += if_scaled - as_given
        return centres | scaled if lead >= 0 else centres


def _contrast_at(
    image: UInt8[Tensor, "3 height width"], points: Float[Tensor, "sets points 2"]
) -> list[float]:
    """For each set, how much its points' surroundings stand out from the ground: each row's median."""
    pixels = image.float()
    contrast = (pixels - pixels.median(-1, keepdim=True).values).abs().sum(0).clamp(max=_CLEAR_CONTRAST)
    blurred = avg_pool2d(contrast[None, None], 24, 4, 10)
    places = points / torch.tensor(image.shape[:0:-1]) * 2 - 1
    return grid_sample(blurred, places[None], align_corners=False)[0, 0].sum(-1).tolist()
