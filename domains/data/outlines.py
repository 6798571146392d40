"""The edges in an image, which perception reads and by which augmentation cuts objects out."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.nn.functional import pad

_HALF_OUTLINE = 14.0  # the change over two pixels that gives half the full strength


def outlines(images: Float[Tensor, "images 3 height width"]) -> Float[Tensor, "images 1 height width"]:
    """The strength of edges, saturating so that a shape looks the same in any colour."""
    red, green, blue = (_slope_squared(channel) for channel in images.split(1, 1))
    slope = pad((red + green + blue).sqrt_(), (1, 1, 1, 1))
    return 255 * slope / (slope + _HALF_OUTLINE)


def with_outlines(images: UInt8[Tensor, "images 3 height width"]) -> Float[Tensor, "images 4 height width"]:
    planes = torch.empty(len(images), 4, *images.shape[2:], device=images.device)
    planes[:, :3] = images
    planes[:, 3:] = outlines(planes[:, :3])
    return planes


def _slope_squared(plane: Tensor) -> Tensor:
    across, down = plane[..., 1:-1, 2:] - plane[..., 1:-1, :-2], plane[..., 2:, 1:-1] - plane[..., :-2, 1:-1]
    return across.square_().addcmul_(down, down)
