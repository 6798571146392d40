"""The rest of the symbolic table: the operations that people ask for and CLEVR lacks.

Distances are between centres in the picture, which is how a person judges them.
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from cbns.executors.operations import (
    FIRST_COUNT,
    TINY,
    Call,
    Operations,
    Partial,
    Rule,
    Value,
    how_many,
    no_other,
)
from cbns.executors.programs import SIZE

DETOUR = 1.2  # an object is between two others if the way through it is at most so many times the direct one
VAGUENESS = 0.02  # of the image's width: how far a speaker's eye for a distance is off

BySlot = Float[Tensor, "calls slots"]


class EverydayOperations(Operations):
    def by_name(self) -> dict[str, Rule]:
        return super().by_name() | {
            "outermost": self.outermost,
            "largest": partial(self.extreme_size, 1),
            "smallest": partial(self.extreme_size, -1),
            "larger": self.larger,
            "smaller": lambda call, first, second: self.larger(call, second, first),
            "nearest": partial(self.extreme_distance, -1),
            "farthest": partial(self.extreme_distance, 1),
            "central": self.central,
            "between": self.between,
            "others": lambda call, members: (self.scene(call) - members).clamp(min=0),
            "alike": lambda call, members: members - self.odd(call, members),
            "odd": self.odd,
            "all": self.all,
            "all_same": self.all_same,
            "commonest": self.commonest,
            "kinds": self.kinds,
            "unexpressed": lambda call, members: Partial(members, members.new_zeros(len(members))),
        }

    def outermost(self, call: Call, members: Value) -> Value:
        return self._unbeaten(members, self._read("relations", call, call.argument))

    def extreme_size(self, sign: int, call: Call, members: Value) -> Value:
        return self._unbeaten(members, self._outsized(call) if sign > 0 else self._outsized(call).mT)

    def larger(self, call: Call, first: Value, second: Value) -> Value:
        pairs = second[:, : self.slots, None] * first[:, None, : self.slots]
        return self._boolean((pairs * self._outsized(call)).sum((-2, -1)))

    def extreme_distance(self, sign: int, call: Call, anchors: Value, members: Value) -> Partial:
        """From the middle of the anchors, which are not themselves candidates."""
        distance = self._distance(call, self._middle(call, anchors))
        return self._placed(
            call, self._highest(call, members * (1 - anchors), sign * distance), self._some(anchors)
        )

    def central(self, call: Call, members: Value) -> Partial:
        distance = self._distance(call, self._middle(call, self.scene(call)))
        return self._placed(call, self._highest(call, members, -distance), 1)

    def between(self, call: Call, ends: Value) -> Partial:
        """With more than two ends, the way runs from the outermost through their middle."""
        middle, members = self._middle(call, ends), ends[:, : self.slots]
        outermost = (self._distance(call, middle) * members).argmax(-1)
        start = self._centres(call).take_along_dim(outermost[:, None, None], 1)
        way = self._distance(call, start) + self._distance(call, 2 * middle - start)
        inside = self._padded((way <= DETOUR * 2 * (start - middle).norm(dim=-1)).to(members.dtype))
        several = self._some(ends) - (members * no_other(members)).sum(-1)
        return self._placed(call, inside * (self.scene(call) - ends).clamp(min=0), several.clamp(min=0))

    def odd(self, call: Call, members: Value) -> Value:
        having = self._having(call, members)
        return self._padded((having * no_other(having)).sum(1))

    def all(self, call: Call, members: Value, among: Value) -> Partial:
        return self._given_some(members, self._some(members) - self._some(members * (1 - among)))

    def all_same(self, call: Call, members: Value) -> Partial:
        return self._given_some(members, self._all_having(call, members).sum(-1))

    def commonest(self, call: Call, members: Value) -> Partial:
        """A tie has no commonest value. The counts of the values are taken as independent."""
        having = self._having(call, members)
        counts = how_many(having.flatten(0, 1)).unflatten(0, having.shape[:2]).mT
        as_many = 1 - pad(counts[:, :-1].cumsum(1), (0, 0, 1, 0))
        wins = (counts * no_other(as_many))[:, 1:].sum(1)
        return self._value(call, wins, having.sum(-1))

    def _value(self, call: Call, wins: Float[Tensor, "calls values"], guess: Tensor) -> Partial:
        """`wins` is the chance that each value is the one that is asked for."""
        defined, guess = wins.sum(-1), guess + TINY * self.values_of[call.argument]
        chosen = torch.where(defined[:, None] > TINY, wins, guess)
        start = len(self.domain.answers) - len(self.domain.values)
        return Partial(self._padded(chosen / chosen.sum(-1, keepdim=True), start), defined.clamp(max=1))

    def kinds(self, call: Call, members: Value) -> Value:
        present = 1 - (1 - self._having(call, members)).prod(-1)
        return self._padded(how_many(present)[:, : self.slots + 1], FIRST_COUNT)

    def _all_having(self, call: Call, members: Value) -> Float[Tensor, "calls values"]:
        """The chance that there are members, and that all have this value."""
        stray = members[:, None, : self.slots] - self._having(call, members)
        return (1 - stray).prod(-1) - (1 - self._some(members))[:, None]

    def _some(self, members: Value) -> Float[Tensor, "calls"]:
        return 1 - (1 - members[:, : self.slots]).prod(-1)

    def _given_some(self, members: Value, yes: Float[Tensor, "calls"]) -> Partial:
        """A question about all of a set presupposes that it has a member."""
        some = self._some(members)
        return Partial(self._boolean(yes / some.clamp(min=TINY)), some)

    def _having(self, call: Call, members: Value) -> Float[Tensor, "calls values slots"]:
        return members[:, None, : self.slots] * self._attribute(call).mT

    def _vaguely(self, call: Call, pixels: BySlot) -> BySlot:
        if "salience" not in self.fields:
            return pixels
        return pixels + VAGUENESS * self.domain.layout.image_size[0] * self._read("salience", call)

    def _highest(self, call: Call, members: Value, pixels: BySlot) -> Value:
        score = self._vaguely(call, pixels)
        return self._unbeaten(members, score[:, None] > score[..., None])

    def _outsized(self, call: Call) -> Float[Tensor, "calls slots slots"]:
        """[i, j]: j is larger than i."""
        sizes = self._read("attributes", call) * self.values_of[list(self.domain.attributes).index(SIZE)]
        others = 1 - torch.eye(self.slots, device=sizes.device)
        return (sizes.cumsum(-1) - sizes) @ sizes.mT * others

    def _centres(self, call: Call) -> Float[Tensor, "calls slots 2"]:
        return self._read("centres", call).nan_to_num()

    def _middle(self, call: Call, members: Value) -> Float[Tensor, "calls 1 2"]:
        weights = members[:, None, : self.slots]
        return weights @ self._centres(call) / weights.sum(-1, keepdim=True).clamp(min=TINY)

    def _distance(self, call: Call, point: Float[Tensor, "calls 1 2"]) -> BySlot:
        return (self._centres(call) - point).norm(dim=-1)

    def _placed(self, call: Call, value: Value, defined: Float[Tensor, "calls"] | int) -> Partial:
        """It fails on a gold scene that has no centres."""
        unplaced = self._read("centres", call).isnan().all(-1).all(-1)
        return Partial(value, (~unplaced).to(value.dtype) * defined)
