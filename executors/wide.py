"""The last of the symbolic table: numbers, logic, exceptions, ordinals and parts of the picture."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from cbns.executors.everyday import EverydayOperations
from cbns.executors.operations import FIRST_COUNT, TINY, Call, Partial, Rule, Value, how_many, no_other

_APPARENT_SIZE = 0.25  # of a row's weight in a distance, as a row lower makes an object hardly larger


class WideOperations(EverydayOperations):
    def by_name(self) -> dict[str, Rule]:
        return super().by_name() | {
            "number": self.number,
            "plus": partial(self.arithmetic, 1),
            "minus": partial(self.arithmetic, -1),
            "difference": self.difference,
            "at_least": lambda call, first, second: self.negated(call, self.less_than(call, first, second)),
            "at_most": lambda call, first, second: self.negated(call, self.less_than(call, second, first)),
            "not": self.negated,
            "and": lambda call, first, second: self._boolean(first[:, 1] * second[:, 1]),
            "or": lambda call, first, second: self._boolean(1 - first[:, 0] * second[:, 0]),
            "most": self.most,
            "only": self.only,
            "exclude": lambda call, members: members - self.filter(call, members),
            "except": lambda call, members, left_out: members * (1 - left_out),
            "unlike": lambda call, anchor: (self.scene(call) - anchor - self.same(call, anchor)).clamp(min=0),
            "matching": self.matching,
            "past_all": self.past_all,
            "past_any": self.past_any,
            "larger_than": lambda call, anchor: self._led_to(call, anchor, self._outsized(call)),
            "smaller_than": lambda call, anchor: self._led_to(call, anchor, self._outsized(call).mT),
            "looks_largest": partial(self.apparent_extreme, 1),
            "looks_smallest": partial(self.apparent_extreme, -1),
            "skip": lambda call, members: members - self.outermost(call, members),
            "half": self.half,
            "shared": self.shared,
            "rarest": self.rarest,
            "missing": self.missing,
            "among": self.among,
        }

    def among(self, call: Call, members: Value) -> Value:
        inside = [[value in group for value in self.domain.values] for group in self.domain.groups.values()]
        wanted = self.values_of.new_tensor(inside)[call.argument, :, None]
        return members * self._padded((self._read("attributes", call) @ wanted)[..., 0])

    def number(self, call: Call) -> Value:
        return one_hot(FIRST_COUNT + call.argument, self.width).to(self.values_of.dtype)

    def arithmetic(self, sign: int, call: Call, first: Value, second: Value) -> Partial:
        """It fails below 0 and above the number of slots, and then guesses the nearest count."""
        most, chances = self.domain.layout.slots, self._pairs(first, second)
        counts = torch.arange(most + 1, device=first.device)
        results = counts[:, None] + sign * counts
        nearest = results.clamp(0, most)
        exact, guess = (self._tallied(some, nearest) for some in (chances * (results == nearest), chances))
        within = exact.sum(-1, keepdim=True)
        return Partial(torch.where(within > TINY, exact / within.clamp(min=TINY), guess), within[:, 0])

    def difference(self, call: Call, first: Value, second: Value) -> Value:
        counts = torch.arange(self.domain.layout.slots + 1, device=first.device)
        return self._tallied(self._pairs(first, second), (counts[:, None] - counts).abs())

    def negated(self, call: Call, truth: Value) -> Value:
        return self._boolean(truth[:, 0])

    def most(self, call: Call, members: Value, among: Value) -> Partial:
        """More than half. The counts inside and outside are taken as independent."""
        inside, outside = (self.count(call, members * side) for side in (among, 1 - among))
        return self._given_some(members, self.less_than(call, outside, inside)[:, 1])

    def only(self, call: Call, members: Value, among: Value) -> Value:
        """Something is `among`, and nothing but the members."""
        return self._boolean(self._some(among) - self._some(among * (1 - members)))

    def matching(self, call: Call, members: Value) -> Value:
        another = 1 - no_other(self._having(call, members))
        return self._padded((another * self._attribute(call).mT).sum(1)) * self.scene(call)

    def past_all(self, call: Call, anchors: Value) -> Partial:
        related = self._read("relations", call, call.argument).to(anchors.dtype)
        past = (1 - anchors[:, : self.slots, None] * (1 - related)).prod(1)
        return Partial(self._padded(past) * self.scene(call), self._some(anchors))

    def past_any(self, call: Call, anchors: Value) -> Value:
        related = self._read("relations", call, call.argument)
        return self._padded(1 - (1 - anchors[:, : self.slots, None] * related).prod(1)) * self.scene(call)

    def apparent_extreme(self, sign: int, call: Call, members: Value) -> Partial:
        """Of objects of one size, the lowest in the picture is the nearest, and so looks the largest."""
        lowness = _APPARENT_SIZE * self._centres(call)[..., 1]
        return self._placed(
            call, self._highest(call, self.extreme_size(sign, call, members), sign * lowness), 1
        )

    def half(self, call: Call, members: Value) -> Partial:
        centres = self._centres(call)
        ways = centres.new_tensor(list(self.domain.relations.values())) * centres.new_tensor([1, -1])
        from_middle = centres - centres.new_tensor(self.domain.layout.image_size) / 2
        vague = torch.stack([self._vaguely(call, axis) for axis in from_middle.unbind(-1)], -1)
        along = (vague * ways[call.argument, None]).sum(-1)
        return self._placed(call, members * self._padded((along > 0).to(members.dtype)), 1)

    def shared(self, call: Call, members: Value) -> Partial:
        return self._value(
            call, self._all_having(call, members).clamp(min=0), self._having(call, members).sum(-1)
        )

    def rarest(self, call: Call, members: Value) -> Partial:
        """Among two or more values that the members have. A tie has none."""
        having = self._having(call, members)
        counts = how_many(having.flatten(0, 1)).unflatten(0, having.shape[:2]).mT
        as_few = counts[:, 1:].cumsum(1)
        wins = (counts[:, 1:] * (no_other(as_few) - no_other(1 - counts[:, :1]))).sum(1)
        return self._value(call, wins.clamp(min=0), (1 - counts[:, 0]) / (1 + having.sum(-1)) ** 2)

    def missing(self, call: Call, members: Value) -> Partial:
        absent = (1 - self._having(call, members)).prod(-1) * self.values_of[call.argument]
        return self._value(call, absent * no_other(absent), absent)

    def _pairs(self, first: Value, second: Value) -> Float[Tensor, "calls counts counts"]:
        span = slice(FIRST_COUNT, FIRST_COUNT + self.domain.layout.slots + 1)
        return first[:, span, None] * second[:, None, span]

    def _tallied(self, chances: Float[Tensor, "calls counts counts"], results: Tensor) -> Value:
        tally = chances.new_zeros(len(chances), self.width)
        return tally.index_add(1, FIRST_COUNT + results.flatten(), chances.flatten(1))

    def _led_to(self, call: Call, anchor: Value, pairs: Float[Tensor, "calls slots slots"]) -> Value:
        return self._padded((anchor[:, None, : self.slots] @ pairs)[:, 0]) * self.scene(call)
