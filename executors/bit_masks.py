"""Definite scenes and sets as bit masks, with the draws on the last axis."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from cbns.executors.domain import Domain
from cbns.executors.operations import FIELD_AXES
from cbns.executors.scenes import Scene, values_by_attribute

BITS = 24  # in a word, which a float32 then holds exactly
_GATHER_BYTES = 0x0102040810204080  # times eight bytes of 0 or 1, this has their bits in its top byte

Masks = Int[Tensor, "rows words draws"]


@dataclass(frozen=True)
class PackedScenes:
    scene: Scene  # every field with the leading axes (draws, images)
    exists: Int[Tensor, "images words draws"]
    having: Int[Tensor, "images values words draws"]
    related: Int[Tensor, "images relations slots words draws"]
    value: Int[Tensor, "images attributes slots draws"]  # into `Domain.values`

    @classmethod
    def of(cls, domain: Domain, scene: Scene) -> "PackedScenes":
        """The scene's leading axes must broadcast to (draws, images)."""
        fields = {name: own for name in FIELD_AXES if (own := getattr(scene, name)) is not None}
        shapes = (own.shape[: -FIELD_AXES[name]] for name, own in fields.items())
        lead = broadcast_shape((1, 1), *shapes)
        scene = Scene(**{n: own.expand(*lead, *own.shape[-FIELD_AXES[n] :]) for n, own in fields.items()})
        numbers = scene.attributes.new_tensor(values_by_attribute(domain))
        numbers *= torch.arange(len(domain.values), device=numbers.device)
        tables = (
            *(pack(own.bool()) for own in (scene.exists, scene.attributes.mT, scene.relations)),
            (scene.attributes @ numbers.T).int().mT,
        )
        return cls(scene, *(own.movedim(0, -1).contiguous() for own in tables))

    @property
    def draws(self) -> int:
        return self.exists.shape[-1]


def pack(members: Bool[Tensor, "... slots"]) -> Int[Tensor, "... words"]:
    slots = members.shape[-1]
    whole = members.new_zeros(*members.shape[:-1], slots + -slots % BITS)
    whole[..., :slots] = members
    eights = (whole.view(torch.int64) * _GATHER_BYTES).bitwise_right_shift_(56).int().bitwise_and_(0xFF)
    return eights[..., 0::3] | eights[..., 1::3] << 8 | eights[..., 2::3] << 16


def unpack(masks: Int[Tensor, "... words"]) -> Bool[Tensor, "... slots"]:
    return (masks[..., None] >> torch.arange(BITS, device=masks.device) & 1).flatten(-2).bool()


def size(masks: Masks) -> Int[Tensor, "rows 1 draws"]:
    pairs = masks - (masks >> 1 & 0x555555)
    fours = (pairs & 0x333333) + (pairs >> 2 & 0x333333)
    eights = fours + (fours >> 4) & 0x0F0F0F
    return (eights + (eights >> 8) + (eights >> 16) & 0xFF).sum(1, keepdim=True, dtype=torch.int32)


def first_member(masks: Masks) -> Int[Tensor, "rows 1 draws"]:
    """Past the last slot if there is none. A power of two has its logarithm in a float's exponent."""
    bit = ((masks & -masks).float().view(torch.int32) >> 23) - 127 & 0xFF
    return (bit + word_starts(masks)).amin(1, keepdim=True)


def word_starts(masks: Masks) -> Int[Tensor, "words 1"]:
    return torch.arange(0, BITS * masks.shape[1], BITS, dtype=torch.int32, device=masks.device)[:, None]
