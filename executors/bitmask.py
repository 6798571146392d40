"""Runs each program on all the draws of a definite scene at once. It gives what the symbolic table gives.

A set is a bit mask, an object a slot, and anything else a position among the domain's answers. The common
operations have shortcuts on those. Any other is looked up in the table.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.nn.functional import one_hot, pad

from cbns.executors.domain import Domain
from cbns.executors.interpreter import Execution, distinct_draws, interpret
from cbns.executors.operations import CHOOSING, FIELD_AXES, FIRST_COUNT, Call, Partial, Rule
from cbns.executors.programs import SET
from cbns.executors.scenes import Scene, values_by_attribute
from cbns.executors.wide import WideOperations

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
        fields = {name: part for name in FIELD_AXES if (part := getattr(scene, name)) is not None}
        shapes = (part.shape[: -FIELD_AXES[name]] for name, part in fields.items())
        lead = broadcast_shape((1, 1), *shapes)
        scene = Scene(**{n: part.expand(*lead, *part.shape[-FIELD_AXES[n] :]) for n, part in fields.items()})
        numbers = scene.attributes.new_tensor(values_by_attribute(domain))
        numbers *= torch.arange(len(domain.values), device=numbers.device)
        tables = (
            *(pack(part.bool()) for part in (scene.exists, scene.attributes.mT, scene.relations)),
            (scene.attributes @ numbers.T).int().mT,
        )
        return cls(scene, *(table.movedim(0, -1).contiguous() for table in tables))

    @property
    def draws(self) -> int:
        return self.exists.shape[-1]


def pack(members: Bool[Tensor, "... slots"]) -> Int[Tensor, "... words"]:
    *lead, slots = members.shape
    whole = members.new_zeros(*lead, slots + -slots % BITS)  # `contiguous` leaves an empty tensor's strides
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


_NEVER = 1 << 10  # a step after every program's last


class Runs(NamedTuple):
    result: Int[Tensor, "programs draws"]  # after a failure, only a guess
    invalid_at: Int[Tensor, "programs draws"]
    ambiguous: Bool[Tensor, "programs draws"]  # whether `unique` chose among several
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
    outcome = interpret(
        domain, programs, table.by_name(), blank, steps.append if keep_steps else lambda top: None
    )
    ill_typed = outcome.invalid_at.masked_fill(outcome.invalid_at == 0, _NEVER).int()
    invalid_at = table.failed_at.minimum(ill_typed[:, None]) & _NEVER - 1
    return Runs(outcome.result[:, 0], invalid_at, table.ambiguous, steps)


class _Shortcuts:
    def __init__(self, domain: Domain, scenes: PackedScenes, image_of: Int[Tensor, "programs"]) -> None:
        self.domain, self.scenes, self.image_of = domain, scenes, image_of
        self.slots, self.words = scenes.value.shape[2], scenes.exists.shape[1]
        self.failed_at = scenes.exists.new_full((len(image_of), scenes.draws), _NEVER)
        self.ambiguous = torch.zeros_like(self.failed_at, dtype=torch.bool)

    def by_name(self) -> dict[str, Rule]:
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
            "count": lambda call, members: self._number(size(members) + FIRST_COUNT),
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
        found, slot = size(members)[:, 0], first_member(members)
        choosing = [field for name in CHOOSING if (field := getattr(self.scenes.scene, name)) is not None]
        salience = sum(choosing[1:], choosing[0]) if choosing else None
        self._fail(call, found != 1 if salience is None else found == 0)
        if salience is not None:
            row, draw = (found > 1).nonzero(as_tuple=True)
            fitting = unpack(members[row, :, draw])[:, : self.slots]
            chosen = (
                salience[draw, self.image_of[call.rows[row]]].masked_fill(~fitting, -torch.inf).argmax(-1)
            )
            slot[row, 0, draw], self.ambiguous[call.rows[row], draw] = chosen.int(), True
        return self._number(slot * (slot < self.slots))

    def relate(self, call: Call, anchor: Masks) -> Masks:
        return self._at(self.scenes.related, self._entry(self.scenes.related, call), anchor) & self.scene(
            call
        )

    def shift(self, call: Call, members: Masks) -> Masks:
        related = self.scenes.related[self.image_of[call.rows], call.argument]
        reached = torch.zeros_like(members)
        for slot in range(self.slots):
            reached |= related[:, slot] * (members[:, slot // BITS, None] >> slot % BITS & 1)
        return reached

    def same(self, call: Call, anchor: Masks) -> Masks:
        alike = self._at(self.scenes.having[None], self.image_of[call.rows], self._value(call, anchor))
        return alike & self.scene(call) & ~(1 << (anchor - word_starts(anchor)).clamp(max=BITS))

    def exist(self, call: Call, members: Masks) -> Masks:
        return self._number(members.amax(1, keepdim=True).clamp(max=1))

    def query(self, call: Call, anchor: Masks) -> Masks:
        return self._number(self._value(call, anchor) + len(self.domain.answers) - len(self.domain.values))

    def looked_up(self, name: str, call: Call, *inputs: Masks) -> Masks:
        draws, width, signature = self.scenes.draws, self._table.width, self.domain.signatures[name]
        rows = call.rows[:, None] + len(self.image_of) * torch.arange(draws, device=call.rows.device)
        each = call._replace(rows=rows.flatten(), argument=call.argument.repeat_interleave(draws))
        given = (
            unpack(value_in.mT) if kind == SET else one_hot(value_in[:, 0].long(), width)
            for kind, value_in in zip(signature.inputs, inputs, strict=True)
        )
        value = self._table.with_declared()[name](
            each,
            *(pad(value_in.flatten(0, 1).float(), (0, width - value_in.shape[-1])) for value_in in given),
        )
        if isinstance(value, Partial):
            self._fail(call, value.defined.view(-1, draws) < 0.5)
            value = value.value
        if signature.output == SET:
            return pack(value[:, : self.slots] > 0.5).unflatten(0, (-1, draws)).mT
        return self._number(value.argmax(-1).view(-1, 1, draws).int())

    @cached_property
    def _table(self) -> WideOperations:
        shape = torch.Size([self.scenes.draws, len(self.image_of)])
        return WideOperations(self.domain, self.scenes.scene, shape, self.image_of)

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
        table: Int[Tensor, "a b choices parts draws"], entry: Int[Tensor, "rows"], choice: Masks
    ) -> Int[Tensor, "rows parts draws"]:
        """`entry` runs over the first two axes together, and each draw makes its own `choice`."""
        choices, parts, draws = table.shape[2:]
        within = torch.arange(parts * draws, device=entry.device).view(parts, draws)
        return table.take((entry[:, None, None] * choices + choice[:, :1]) * (parts * draws) + within)


_MOST_SPARE_RUNS = 16  # for each that is needed; past this, a program meets only its own draw's scene


@dataclass(frozen=True)
class DrawnRuns:
    programs: Int[Tensor, "distinct steps"]
    program_of: Int[Tensor, "draws questions"]
    image_of: Int[Tensor, "questions"]
    scenes: PackedScenes
    result: Int[Tensor, "draws questions"]
    invalid_at: Int[Tensor, "draws questions"]
    ambiguous: Bool[Tensor, "draws questions"]

    @classmethod
    def of(
        cls,
        domain: Domain,
        drawn: Int[Tensor, "draws questions steps"],
        scene: Scene | PackedScenes,
        image_of: Tensor,
    ) -> "DrawnRuns":
        """`scene` has as many draws as the programs, or one that they share."""
        draws, questions = drawn.shape[:2]
        scenes = scene if isinstance(scene, PackedScenes) else PackedScenes.of(domain, scene)
        images, programs, program_of = distinct_draws(drawn, image_of)
        draw = torch.arange(draws, device=drawn.device)[:, None]
        if scenes.draws == 1 or len(programs) <= _MOST_SPARE_RUNS * questions:
            runs = execute_exactly(domain, programs, scenes, images)
            columns = [column[program_of, draw % scenes.draws] for column in runs[:3]]
        else:
            fields = (
                None if column is None else column.flatten(0, 1) for column in vars(scenes.scene).values()
            )
            apart = PackedScenes.of(domain, Scene(*fields))  # type: ignore[arg-type]
            own = (draw * len(scenes.exists) + image_of).flatten()
            runs = execute_exactly(domain, drawn.flatten(0, 1), apart, own)
            columns = [column.view(draws, -1) for column in runs[:3]]
        return cls(programs, program_of, image_of, scenes, *columns)

    def execution(self, domain: Domain) -> Execution:
        """As the table gives it. After a failure, the result is only a guess."""
        result = self.result[..., None] == torch.arange(len(domain.answers), device=self.result.device)
        return Execution(result.float(), (self.invalid_at == 0).float(), self.invalid_at.long())
