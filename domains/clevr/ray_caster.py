"""Draws an arrangement of solids: three lamps, shadows, and one reflection in metal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, normalize, pad

from cbns.domains.clevr.solids import FOCAL_PIXELS, HEIGHT, WIDTH, Arrangement, Camera, Solid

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
