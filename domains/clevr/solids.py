"""Random arrangements of CLEVR's solids, and the camera that looks at them. Lengths are in CLEVR's units."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from cbns.domains.clevr.reader import CLEVR

WIDTH, HEIGHT = CLEVR.layout.image_size
FOCAL_PIXELS = WIDTH * 35 / 32  # a 35 mm lens on a 32 mm sensor

_EYE, _JITTER = np.array([7.48, -6.51, 5.34]), 0.5
_RADII = {"small": 0.35, "large": 0.7}
_FLOOR = 3.0  # centres lie at most so far from the origin, along each axis
_GAP = 0.15  # between two solids
_TRIES = 60
_CUBE_COLORS = {"gray", "blue", "brown", "yellow"}  # in CoGenT's condition A; cylinders have the others


class Solid(NamedTuple):
    size: str
    color: str
    material: str
    shape: str
    x: float
    y: float
    rotation: float  # in degrees

    @property
    def radius(self) -> float:
        """Half of its height and of its width."""
        return _RADII[self.size]

    @property
    def centre(self) -> tuple[float, float, float]:
        return self.x, self.y, self.radius

    @property
    def footprint(self) -> float:
        return self.radius * (math.sqrt(2) if self.shape == "cube" else 1)


@dataclass(frozen=True)
class Camera:
    """It looks at the origin."""

    eye: tuple[float, float, float]

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Camera":
        return cls(tuple((_EYE + rng.uniform(-_JITTER, _JITTER, 3)).tolist()))

    @cached_property
    def axes(self) -> Float[np.ndarray, "3 3"]:
        """The picture's right and down, and the line of sight, as rows."""
        forward = -np.array(self.eye) / np.linalg.norm(self.eye)
        right = np.cross(forward, [0, 0, 1]) / np.linalg.norm(forward[:2])
        return np.stack([right, np.cross(forward, right), forward])

    @cached_property
    def ground_axes(self) -> Float[np.ndarray, "2 3"]:
        """Right, and away from the viewer."""
        return np.stack([self.axes[0], np.cross([0, 0, 1], self.axes[0])])

    def pixel(self, point: tuple[float, float, float]) -> tuple[float, float, float]:
        """Its column, its row and its depth."""
        right, down, depth = (self.axes @ np.subtract(point, self.eye)).tolist()
        return WIDTH / 2 + FOCAL_PIXELS * right / depth, HEIGHT / 2 + FOCAL_PIXELS * down / depth, depth


class Arrangement(NamedTuple):
    camera: Camera
    solids: tuple[Solid, ...]

    def record(self) -> dict[str, Any]:
        """As a scene in CLEVR's files."""
        right, behind = self.camera.ground_axes
        directions = {name: x * right + y * behind for name, (x, y) in CLEVR.relations.items()}
        centres = np.array([solid.centre for solid in self.solids])
        along = {name: centres @ direction for name, direction in directions.items()}
        return {
            "objects": [
                {name: getattr(solid, name) for name in (*CLEVR.attributes, "rotation")}
                | {"3d_coords": solid.centre, "pixel_coords": self.camera.pixel(solid.centre)}
                for solid in self.solids
            ],
            "directions": {name: direction.tolist() for name, direction in directions.items()},
            "relationships": {
                name: [np.flatnonzero(places > place).tolist() for place in places]
                for name, places in along.items()
            },
        }


def colors_and_shapes(condition: str | None) -> list[tuple[str, str]]:
    """The pairs that CoGenT's condition "a" or "b" allows, or all."""

    def allowed(color: str, shape: str) -> bool:
        in_a = (color in _CUBE_COLORS) == (shape == "cube")
        return condition is None or shape == "sphere" or in_a == (condition == "a")

    return [pair for pair in product(CLEVR.attributes["color"], CLEVR.attributes["shape"]) if allowed(*pair)]


def random_solid(
    beside: Arrangement, pairs: list[tuple[str, str]], margin: float, rng: np.random.Generator
) -> Solid | None:
    """One that touches no other, and is at least `margin` to the side of and before or behind each."""
    shape = str(rng.choice(CLEVR.attributes["shape"]))
    color = str(rng.choice([color for color, its_shape in pairs if its_shape == shape]))
    size, material = (str(rng.choice(CLEVR.attributes[name])) for name in ("size", "material"))
    solid = Solid(size, color, material, shape, 0, 0, rng.uniform(0, 360))
    places = rng.uniform(-_FLOOR, _FLOOR, (_TRIES, 2))
    offsets = places[:, None] - np.array([(other.x, other.y) for other in beside.solids]).reshape(-1, 2)
    reach = np.array([other.footprint for other in beside.solids]) + solid.footprint + _GAP
    apart = (np.abs(offsets @ beside.camera.ground_axes[:, :2].T) >= margin).all(-1)
    for x, y in places[(apart & (np.linalg.norm(offsets, axis=-1) >= reach)).all(-1)].tolist():
        column, row, _ = beside.camera.pixel((x, y, solid.radius))
        if 0 < column < WIDTH and 0 < row < HEIGHT:
            return solid._replace(x=x, y=y)
    return None
