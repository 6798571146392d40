"""A user's own networks for images: what they must give, and how they meet our labels and random layer."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from cbns.domains.data.batch import Batch, Objects
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError, first_call, require_shape
from cbns.models.perception.feature_maps import FeatureMaps, Pixels
from cbns.models.perception.slots import EMPTY, Slots

_TRIED_IMAGES = 2
_FAR = 1e9  # pixels


class Perception(Protocol):
    """What `perception=` takes for CBNS and its symbolic baselines: a torch module from images to slots.

    Give the module, its class, or a function of the domain that returns one. Each slot may hold an object.
    `cbns` adds the random layer that says whether it does and what it is like, and the scene's sites.

    On a grid it returns features, with one slot for each cell in reading order. In a free layout it returns
    `(features, centres, log_odds)` for at most `domain.layout.slots` proposals: their centres in pixels,
    `(images, slots, 2)`, and its own log odds that each is an object, `(images, slots)`. Training shows it
    crops, so there it must take images of any size. Each labelled object is matched to a proposal.

    Among `Boxes` it is a detector, which stays frozen. It gets one image at a time, in its own proportions,
    and returns any number of proposals. Their boxes take the centres' place, as `(images, proposals, 4)`:
    left, top, right and bottom. The log odds may have a last axis, for each class against no object.

    Example:
        ```python
        class Cells(torch.nn.Module):
            def __init__(self, domain):
                super().__init__()
                side = domain.layout.cell_pixels
                self.filters = torch.nn.Conv2d(3, 32, side, stride=side)

            def forward(self, images):
                return self.filters(images).relu().flatten(2).mT

        model = cbns.CBNS(cbns.SHAPES, perception=Cells)
        ```
    """

    def __call__(
        self, images: Float[Tensor, "images 3 height width"]
    ) -> Float[Tensor, "images slots features"] | tuple[Tensor, Tensor, Tensor]:
        """`images` are RGB, from 0 to 1."""


class FeatureMap(Protocol):
    """What `perception=` takes for Prob-NMN and the NMN: a torch module from images to a map of features.

    Give the module, its class, or a function of the domain that returns one. The neural modules attend to
    the map's cells. On a grid, it must have the grid's rows and columns.

    Example:
        ```python
        cells = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 10, stride=10), torch.nn.ReLU())
        model = cbns.ProbNMN(cbns.SHAPES, perception=cells)
        ```
    """

    def __call__(
        self, images: Float[Tensor, "images 3 height width"]
    ) -> Float[Tensor, "images channels rows columns"]:
        """`images` are RGB, from 0 to 1."""


PerceptionChoice = nn.Module | Callable[[Domain], Perception | FeatureMap]


class UserSlots(nn.Module):
    def __init__(self, choice: PerceptionChoice, domain: Domain) -> None:
        super().__init__()
        self.on_grid, slots = isinstance(domain.layout, Grid), domain.layout.slots
        self.network, found = _tried(choice, domain)
        if self.on_grid:
            require_shape("perception's features", found, (_TRIED_IMAGES, slots, "features"))
            self.features = found.shape[-1]
            return
        if not isinstance(found, tuple) or len(found) != 3:
            raise InputError(
                "in a free layout perception must give (features, centres, log_odds), "
                f"not {type(found).__name__}"
            )
        require_shape("perception's features", found[0], (_TRIED_IMAGES, "slots", "features"))
        _, proposed, self.features = found[0].shape
        require_shape("perception's centres", found[1], (_TRIED_IMAGES, proposed, 2))
        require_shape("perception's log odds", found[2], (_TRIED_IMAGES, proposed))
        if proposed > slots:
            raise InputError(f"perception must give at most the layout's {slots} slots, not {proposed}")

    def forward(self, batch: Batch, views: bool = True) -> Slots:
        assert batch.images is not None
        found = self.network(batch.images / 255)
        if self.on_grid:
            return Slots(found, found.new_zeros(found.shape[:-1]))
        features, centres, log_odds = found
        slots = Slots(features, log_odds, centres)
        return slots if batch.objects is None else in_order_of(batch.objects, slots)


class UserProposals(nn.Module):
    def __init__(self, choice: Any, domain: Domain) -> None:
        super().__init__()
        (self.network, found), self.classes = _tried(choice, domain), len(domain.classes)
        if not isinstance(found, tuple) or len(found) != 3:
            raise InputError(
                f"among boxes perception must give (features, boxes, log_odds), not {type(found).__name__}"
            )
        require_shape("perception's features", found[0], (_TRIED_IMAGES, "proposals", "features"))
        _, proposed, self.features = found[0].shape
        require_shape("perception's boxes", found[1], (_TRIED_IMAGES, proposed, 4))
        by_class = [self.classes] * (getattr(found[2], "ndim", 0) > 2)
        require_shape("perception's log odds", found[2], (_TRIED_IMAGES, proposed, *by_class))

    def forward(self, images: Float[Tensor, "images 3 height width"]) -> tuple[Tensor, Tensor, Tensor]:
        features, boxes, log_odds = self.network(images)
        return features, boxes, log_odds.view(*boxes.shape[:2], -1).expand(-1, -1, self.classes)


def in_order_of(labels: Objects, slots: Slots) -> Slots:
    """Each labelled object's slot is the proposal that is matched to it, at the least total distance."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    assert slots.anchors is not None
    lacking = labels.exists.shape[1] - slots.log_odds.shape[1]
    labels, spare = labels.with_empty_slots(max(-lacking, 0)), max(lacking, 0)
    distance = pad(torch.cdist(labels.centres.nan_to_num(), slots.anchors.detach()), (0, spare), value=_FAR)
    matched = [linear_sum_assignment(cost)[1] for cost in (distance * labels.exists[..., None]).cpu().numpy()]
    order = torch.from_numpy(np.stack(matched)).to(distance.device)
    features, anchors = (
        pad(part, (0, 0, 0, spare)).take_along_dim(order[..., None], 1)
        for part in (slots.features, slots.anchors)
    )
    return Slots(features, pad(slots.log_odds, (0, spare), value=EMPTY).gather(1, order), anchors, labels)


class UserFeatures(nn.Module):
    def __init__(self, choice: PerceptionChoice, domain: Domain) -> None:
        super().__init__()
        self.network, found = _tried(choice, domain)
        layout = domain.layout
        size = (layout.rows, layout.columns) if isinstance(layout, Grid) else ("rows", "columns")
        require_shape("perception's feature map", found, (_TRIED_IMAGES, "channels", *size))
        self.channels, self.size = found.shape[1], tuple(found.shape[2:])

    def forward(self, images: Pixels) -> FeatureMaps:
        return self.network(images / 255)


def _tried(choice: object, domain: Domain) -> tuple[nn.Module, Any]:
    """A network that shares nothing with the one given, and what it makes of two blank images."""
    with first_call("perception", "It is a torch module, or is made from (domain)"):
        network = (
            copy.deepcopy(choice) if isinstance(choice, nn.Module) or not callable(choice) else choice(domain)
        )
    if not isinstance(network, nn.Module):
        raise InputError(f"perception must be a torch module, or make one, not {type(network).__name__}")
    width, height = domain.layout.image_size
    with torch.no_grad(), first_call("perception", f"It is called with images of (n, 3, {height}, {width})"):
        found = network.cpu().eval()(images := torch.zeros(_TRIED_IMAGES, 3, height, width))
    for part in found if isinstance(found, tuple) else [found]:
        if isinstance(part, Tensor) and part.dtype != images.dtype:
            raise InputError(f"perception must give tensors of {images.dtype}, not of {part.dtype}")
    return network, found
