"""Boxes as tensors of their left, top, right and bottom."""

from jaxtyping import Float
from torch import Tensor

_THINNEST, _LEAST_AREA = 0.01, 1e-8  # as shares of the image


def middles(boxes: Float[Tensor, "... 4"]) -> Float[Tensor, "... 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sides(boxes: Float[Tensor, "... 4"]) -> Float[Tensor, "... 2"]:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=_THINNEST)


def overlaps(first: Float[Tensor, "some 4"], second: Float[Tensor, "others 4"]) -> tuple[Tensor, Tensor]:
    """Of each pair: the area that they share, and that over the area of their union."""
    corners = first[:, None, 2:].minimum(second[:, 2:]) - first[:, None, :2].maximum(second[:, :2])
    shared = corners.clamp(min=0).prod(-1)
    areas = [(one[:, 2:] - one[:, :2]).prod(-1) for one in (first, second)]
    return shared, shared / (areas[0][:, None] + areas[1] - shared).clamp(min=_LEAST_AREA)


def upwards(pixels: Float[Tensor, "... 2"]) -> Float[Tensor, "... 2"]:
    """Rows count downwards, and a relation's direction upwards."""
    return pixels * pixels.new_tensor([1, -1])
