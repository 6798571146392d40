"""Runs each program on all the draws of a definite scene at once. It gives what the symbolic table gives.

A set is a bit mask, an object a slot, and anything else a position among the domain's answers. The common
operations have shortcuts on those. Any other is looked up in the table.
"""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cbns.executors import bit_masks
from cbns.executors.answers import FIRST_COUNT
from cbns.executors.bit_masks import BITS, Masks, PackedScenes
from cbns.executors.domain import Domain
from cbns.executors.everyday_operations import EverydayOperations
from cbns.executors.programs import SET, SIGNATURES
from cbns.executors.walk import Call, Operation, Partial, walk

_NEVER = 1 << 10  # a step after every program's last


class Runs(NamedTuple):
    result: Int[Tensor, "programs draws"]  # after a failure, only a guess
    invalid_at: Int[Tensor, "programs draws"]
    steps: list[Masks]  # up to the longest program's last


def execute_exactly(
    domain: Domain,
    programs: Int[Tensor, "programs steps"],
    scenes: PackedScenes,
    image_of: Int[Tensor, "programs"],
    keep_steps: bool = False,
) -> Runs:
    table, steps = _Shortcuts(domain, scenes, image_of), list[Tensor]()
    blank = scenes.exists.new_zeros(scenes.exists.shape[1:])
    outcome = walk(domain, programs, table.by_name(), blank, steps.append if keep_steps else lambda top: None)
    ill_typed = outcome.invalid_at.masked_fill(outcome.invalid_at == 0, _NEVER).int()
    invalid_at = table.failed_at.minimum(ill_typed[:, None]) & _NEVER - 1
    return Runs(outcome.result[:, 0], invalid_at, steps)


class _Shortcuts:
    def __init__(self, domain: Domain, scenes: PackedScenes, image_of: Int[Tensor, "programs"]) -> None:
        self.domain, self.scenes, self.image_of = domain, scenes, image_of
        self.slots, self.words = scenes.value.shape[2], scenes.exists.shape[1]
        self.failed_at = scenes.exists.new_full((len(image_of), scenes.draws), _NEVER)

    def by_name(self) -> dict[str, Operation]:
        return {name: partial(self.looked_up, name) for name in self.domain.operations} | {
            "scene": self.scene,
            "find": lambda call: self.filter(call, self.scene(call)),
            "filter": self.filter,
            "unique": self.unique,
            "relate": self.relate,
            "shift": self.shift,
            "same": self.same,
            "union": lambda call, first, second: first | second,
            "intersect": lambda call, first, second: first & second,
            "count": lambda call, members: self._number(bit_masks.size(members) + FIRST_COUNT),
            "exist": self.exist,
            "is": lambda call, first, second: self.exist(call, first & second),
            "query": self.query,
            "equal": lambda call, first, second: (first == second).int(),
            "equal_integer": lambda call, first, second: (first == second).int(),
            "less_than": lambda call, first, second: (first < second).int(),
            "greater_than": lambda call, first, second: (first > second).int(),
        }

    def scene(self, call: Call) -> Masks:
        return self.scenes.exists.index_select(0, self.image_of[call.rows])

    def filter(self, call: Call, members: Masks) -> Masks:
        having = self.scenes.having
        return members & having.flatten(0, 1).index_select(0, self._entry(having, call))

    def unique(self, call: Call, members: Masks) -> Masks:
        """It goes on with the first member, or else the first slot, so that there is still a guess."""
        self._fail(call, bit_masks.size(members)[:, 0] != 1)
        slot = bit_masks.first_member(members)
        return self._number(slot * (slot < self.slots))

    def relate(self, call: Call, anchor: Masks) -> Masks:
        return self._at(self.scenes.related, self._entry(self.scenes.related, call), anchor) & self.scene(
            call
        )

    def shift(self, call: Call, members: Masks) -> Masks:
        related, reached = (
            self.scenes.related[self.image_of[call.rows], call.argument],
            torch.zeros_like(members),
        )
        for slot in range(self.slots):
            reached |= related[:, slot] * (members[:, slot // BITS, None] >> slot % BITS & 1)
        return reached

    def same(self, call: Call, anchor: Masks) -> Masks:
        alike = self._at(self.scenes.having[None], self.image_of[call.rows], self._value(call, anchor))
        return alike & self.scene(call) & ~(1 << (anchor - bit_masks.word_starts(anchor)).clamp(max=BITS))

    def exist(self, call: Call, members: Masks) -> Masks:
        return self._number(members.amax(1, keepdim=True).clamp(max=1))

    def query(self, call: Call, anchor: Masks) -> Masks:
        return self._number(self._value(call, anchor) + len(self.domain.answers) - len(self.domain.values))

    def looked_up(self, name: str, call: Call, *inputs: Masks) -> Masks:
        draws, width, signature = self.scenes.draws, self._table.width, SIGNATURES[name]
        rows = call.rows[:, None] + len(self.image_of) * torch.arange(draws, device=call.rows.device)
        each = call._replace(rows=rows.flatten(), argument=call.argument.repeat_interleave(draws))
        given = (
            bit_masks.unpack(own.mT) if kind == SET else one_hot(own[:, 0].long(), width)
            for kind, own in zip(signature.inputs, inputs, strict=True)
        )
        value = self._table.by_name()[name](
            each, *(pad(own.flatten(0, 1).float(), (0, width - own.shape[-1])) for own in given)
        )
        if isinstance(value, Partial):
            self._fail(call, value.defined.view(-1, draws) == 0)
            value = value.value
        if signature.output == SET:
            return bit_masks.pack(value[:, : self.slots] > 0.5).unflatten(0, (-1, draws)).mT
        return self._number(value.argmax(-1).view(-1, 1, draws).int())

    @cached_property
    def _table(self) -> EverydayOperations:
        shape = torch.Size([self.scenes.draws, len(self.image_of)])
        return EverydayOperations(self.domain, self.scenes.scene, shape, self.image_of)

    def _fail(self, call: Call, fails: Bool[Tensor, "calls draws"]) -> None:
        before = self.failed_at.index_select(0, call.rows)
        self.failed_at.index_copy_(0, call.rows, before.minimum(_NEVER - fails.int() * (_NEVER - call.step)))

    def _number(self, number: Int[Tensor, "calls 1 draws"]) -> Masks:
        return number.expand(-1, self.words, -1)

    def _entry(self, table: Int[Tensor, "images arguments ..."], call: Call) -> Int[Tensor, "calls"]:
        return self.image_of[call.rows] * table.shape[1] + call.argument

    def _value(self, call: Call, anchor: Masks) -> Int[Tensor, "calls 1 draws"]:
        return self._at(self.scenes.value[..., None, :], self._entry(self.scenes.value, call), anchor)

    @staticmethod
    def _at(
        table: Int[Tensor, "a b choices words draws"], entry: Int[Tensor, "calls"], choice: Masks
    ) -> Masks:
        """`entry` runs over the first two axes together, and each draw makes its own `choice`."""
        choices, words, draws = table.shape[2:]
        within = torch.arange(words * draws, device=entry.device).view(words, draws)
        return table.take((entry[:, None, None] * choices + choice[:, :1]) * (words * draws) + within)
