"""Arranges CLEVR's solids and draws them: three lamps, shadows, and one reflection in metal.

Lengths are in CLEVR's units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, normalize, pad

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


Vectors = Float[Tensor, "rays 3"]

NOTHING = -1
_COLORS = {
    "gray": (87, 87, 87),
    "red": (173, 35, 35),
    "blue": (42, 75, 215),
    "green": (29, 105, 20),
    "brown": (129, 74, 25),
    "purple": (129, 38, 192),
    "cyan": (41, 208, 208),
    "yellow": (255, 238, 51),
}
_LAMPS = {(6.4, -2.9, 4.3): 0.13, (-4.7, -4.0, 3.0): 0.05, (-1.2, 2.6, 5.8): 0.09}  # places and strengths
_AMBIENT, _GROUND, _SKY = 0.07, 0.85, 0.01
_COARSE = 4  # pixels: the ground's light is smooth, and blurring it softens the shadows
_NEAR = 1e-3


class Hits(NamedTuple):
    solid: Int[Tensor, "rays"]
    points: Vectors
    normals: Vectors


def render(arrangement: Arrangement) -> UInt8[Tensor, "3 height width"]:
    solids, eye = arrangement.solids, torch.tensor(arrangement.camera.eye)
    coarse = _rays(arrangement.camera, _COARSE)
    ground = _ground_light(solids, eye.expand_as(coarse), coarse).view(1, 1, HEIGHT // _COARSE, -1)
    ground = avg_pool2d(pad(ground, (1, 1, 1, 1), mode="replicate"), 3, 1)
    light = interpolate(ground, (HEIGHT, WIDTH), mode="bilinear").view(-1, 1).repeat(1, 3)

    rays = _rays(arrangement.camera, 1)
    hits = cast(solids, eye.expand_as(rays), rays)
    seen = (hits.solid != NOTHING).nonzero()[:, 0]
    light[seen] = _shade(solids, Hits(*(field[seen] for field in hits)), rays[seen], reflect=True)

    image = light.clamp(0, 1).T.reshape(1, 3, HEIGHT, WIDTH) ** (1 / 2.2)
    smooth = avg_pool2d(image, 3, 1, 1, count_include_pad=False)  # against jagged edges
    return ((image + smooth)[0] * 127.5).round().to(torch.uint8)


def visible_shares(arrangement: Arrangement) -> Float[Tensor, "solids"]:
    """Of each solid's pixels, those that no other hides."""
    rays = _rays(arrangement.camera, _COARSE)
    eye = torch.tensor(arrangement.camera.eye).expand_as(rays)
    distances = torch.stack([_distances(solid, eye, rays) for solid in arrangement.solids])
    met = distances.isfinite()
    return (met & (distances == distances.amin(0))).sum(1) / met.sum(1).clamp(min=1)


def cast(solids: Sequence[Solid], origins: Vectors, rays: Vectors) -> Hits:
    """The first solid that each ray meets. `rays` have length 1."""
    distance, nearest = torch.stack([_distances(solid, origins, rays) for solid in solids]).min(0)
    nearest = nearest.masked_fill(distance.isinf(), NOTHING)
    points, normals = origins + distance.nan_to_num(posinf=0)[:, None] * rays, torch.zeros_like(rays)
    for number, solid in enumerate(solids):
        on_solid = (nearest == number).nonzero()[:, 0]
        normals[on_solid] = _normals(solid, points[on_solid])
    return Hits(nearest, points, normals)


def _rays(camera: Camera, step: int) -> Vectors:
    """Through the middle of each square of `step` pixels, in reading order."""
    columns, rows = (
        torch.arange((step - side) / 2, side / 2, step) / FOCAL_PIXELS for side in (WIDTH, HEIGHT)
    )
    right, down, forward = torch.from_numpy(camera.axes).float()
    return normalize((columns[:, None] * right + rows[:, None, None] * down + forward).view(-1, 3), dim=-1)


def _distances(solid: Solid, origins: Vectors, rays: Vectors) -> Float[Tensor, "rays"]:
    """Infinite for a miss. Only the rays through the ball around the solid are looked at."""
    offsets = origins - torch.tensor(solid.centre)
    along = _dot(offsets, rays)
    near = (_dot(offsets, offsets) - along**2 < 3 * solid.radius**2).nonzero()[:, 0]
    turn = _turn(solid)
    starts, steps = offsets[near] @ turn / solid.radius, rays[near] @ turn / solid.radius
    # Each shape is a unit ball in its first axes, cut by slabs in the others.
    round_axes = {"sphere": 3, "cylinder": 2, "cube": 0}[solid.shape]
    spans = [_slab(starts[:, axis], steps[:, axis]) for axis in range(round_axes, 3)]
    if round_axes:
        spans.append(_ball(starts[:, :round_axes], steps[:, :round_axes]))
    enters, leaves = (torch.stack(ends) for ends in zip(*spans, strict=True))
    enter = enters.amax(0)
    found = enter.where((enter < leaves.amin(0)) & (enter > _NEAR), torch.inf)
    return torch.full((len(rays),), torch.inf).index_put_((near,), found)


def _slab(start: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    first, second = (-1 - start) / step, (1 - start) / step
    return first.minimum(second), first.maximum(second)


def _ball(starts: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """NaN for a miss, which fails every comparison."""
    speed, along = _dot(steps, steps).clamp(min=1e-12), _dot(starts, steps)
    half = ((along / speed) ** 2 - (_dot(starts, starts) - 1) / speed).sqrt()
    return -along / speed - half, -along / speed + half


def _normals(solid: Solid, points: Vectors) -> Vectors:
    """Those of a superellipsoid, which bevels the edges."""
    turn = _turn(solid)
    local = (points - torch.tensor(solid.centre)) @ turn / solid.radius
    if solid.shape == "cube":
        local = local**25
    elif solid.shape == "cylinder":
        local = torch.cat(
            [local[:, :2] * local[:, :2].norm(dim=-1, keepdim=True) ** 24, local[:, 2:] ** 25], -1
        )
    return normalize(local @ turn.T, dim=-1)


def _turn(solid: Solid) -> Float[Tensor, "3 3"]:
    cos, sin = math.cos(math.radians(solid.rotation)), math.sin(math.radians(solid.rotation))
    return torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second) @ first.new_ones(first.shape[-1])


def _lamps(solids: Sequence[Solid], points: Vectors) -> list[tuple[Vectors, Float[Tensor, "rays"]]]:
    """For each lamp, the way to it and the light that arrives."""
    ways = [normalize(torch.tensor(place) - points, dim=-1) for place in _LAMPS]
    return [
        (way, strength * _is_open(solids, points, way))
        for way, strength in zip(ways, _LAMPS.values(), strict=True)
    ]


def _is_open(solids: Sequence[Solid], origins: Vectors, rays: Vectors) -> Bool[Tensor, "rays"]:
    return torch.stack([_distances(solid, origins, rays) for solid in solids]).isinf().all(0)


def _ground_light(solids: Sequence[Solid], origins: Vectors, rays: Vectors) -> Float[Tensor, "rays"]:
    points = origins - rays * origins[:, 2:] / rays[:, 2:].clamp(max=-1e-3)
    light = _GROUND * (
        _AMBIENT + sum(way[:, 2].clamp(min=0) * strength for way, strength in _lamps(solids, points))
    )
    return torch.where(rays[:, 2] < 0, light, _SKY)


def _shade(solids: Sequence[Solid], hits: Hits, rays: Vectors, reflect: bool) -> Float[Tensor, "rays 3"]:
    color = torch.tensor([_COLORS[solid.color] for solid in solids])[hits.solid] / 255
    metal = torch.tensor([solid.material == "metal" for solid in solids])[hits.solid].nonzero()[:, 0]
    lamps = _lamps(solids, hits.points)
    matte = torch.stack([_dot(hits.normals, way).clamp(min=0) * strength for way, strength in lamps]).sum(0)
    light = color * (_AMBIENT + matte[:, None]) * 1.5
    if reflect and len(metal):
        points, normals = hits.points[metal], hits.normals[metal]
        mirrored = rays[metal] - 2 * _dot(rays[metal], normals)[:, None] * normals
        around = _ground_light(solids, points, mirrored)[:, None].repeat(1, 3)
        others = cast(solids, points, mirrored)
        met = (others.solid != NOTHING).nonzero()[:, 0]
        around[met] = _shade(solids, Hits(*(field[met] for field in others)), mirrored[met], reflect=False)
        glint = sum(_glint(_dot(mirrored, way[metal])) * strength[metal] for way, strength in lamps)
        light[metal] = 0.05 * light[metal] + color[metal] * (around + torch.as_tensor(glint)[:, None])
    return light


def _glint(cosine: Tensor) -> Tensor:
    """A sharp highlight within a soft one."""
    return 25 * cosine.clamp(min=0) ** 150 + 2 * cosine.clamp(min=0) ** 10
