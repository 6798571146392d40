"""The one table of symbolic operations: exact on definite scenes, differentiable on probabilities.

A set is each slot's probability of being a member, an object a distribution over slots, and anything else
a distribution over the domain's answers. All are padded to one width. Memberships are taken as independent,
so on probabilities the result is exact where no two steps read the same random variable.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.nn.functional import pad

from cbns.executors.declarations import Operation
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, first_call, require_shape
from cbns.executors.programs import BOOLEAN, INTEGER, VALUE
from cbns.executors.scenes import Scene, values_by_attribute


class Call(NamedTuple):
    """The programs that run one operation at one step."""

    rows: Int[Tensor, "calls"]  # into the flattened batch
    argument: Int[Tensor, "calls"]  # into the domain's values, attributes or relations, or else a number
    step: int  # counted from 1


class Partial(NamedTuple):
    """The result of an operation that can fail, and the probability that it did not."""

    value: Float[Tensor, "calls ..."]
    defined: Float[Tensor, "calls"]


Rule = Callable[..., Tensor | Partial]  # (call, *inputs)

Value = Float[Tensor, "calls width"]
FIRST_COUNT = 2  # answers start with no and yes


class AnswerOperations:
    width: int  # of every value

    def by_name(self) -> dict[str, Rule]:
        return {
            "equal": self.equal,
            "equal_integer": self.equal,
            "less_than": self.less_than,
            "greater_than": lambda call, first, second: self.less_than(call, second, first),
        }

    def equal(self, call: Call, first: Value, second: Value) -> Value:
        return self._boolean((first * second).sum(-1))

    def less_than(self, call: Call, first: Value, second: Value) -> Value:
        return self._boolean(((first.cumsum(-1) - first) * second).sum(-1))

    def _boolean(self, yes: Float[Tensor, "calls"]) -> Value:
        return self._padded(torch.stack([1 - yes, yes], -1).clamp(0, 1))

    def _padded(self, value: Float[Tensor, "calls used"], start: int = 0) -> Value:
        return pad(value, (start, self.width - start - value.shape[-1]))


TINY = 1e-12
_ROUNDING = 1e-4
FIELD_AXES = {"exists": 1, "attributes": 2, "relations": 3, "centres": 2, "salience": 1, "prominence": 1}
CHOOSING = ("salience", "prominence")  # the fields whose sum decides which object "the" means


class Operations(AnswerOperations):
    def __init__(self, domain: Domain, scene: Scene, programs: torch.Size, scene_of: Tensor | None) -> None:
        self.domain = domain
        self.slots = scene.exists.shape[-1]
        self.width = max(self.slots, len(domain.answers))
        device = scene.exists.device
        # Scenes are looked up by number, so one that many draws or questions share is never copied.
        self.fields, numbers = {}, {}
        for name, axes in FIELD_AXES.items():
            if (field := getattr(scene, name)) is None:
                continue
            shape = field.shape[:-axes]
            self.fields[name] = field.reshape(math.prod(shape), *field.shape[-axes:])
            number = torch.arange(math.prod(shape), device=device).view(shape)
            shared = not shape or shape[-1] == 1
            numbers[name] = number if scene_of is None or shared else number[..., scene_of]
        questions = () if scene_of is None else scene_of.shape
        self.batch = broadcast_shape(programs, questions, *(n.shape for n in numbers.values()))
        self.numbers = {name: number.expand(self.batch).reshape(-1) for name, number in numbers.items()}
        self.values_of = torch.tensor(values_by_attribute(domain), device=device, dtype=scene.exists.dtype)

    def by_name(self) -> dict[str, Rule]:
        return super().by_name() | {
            "scene": self.scene,
            "find": lambda call: self.filter(call, self.scene(call)),
            "filter": self.filter,
            "unique": self.unique,
            "relate": lambda call, anchor: self.shift(call, anchor) * self.scene(call),
            "shift": self.shift,
            "same": self.same,
            "union": lambda call, first, second: first + second - first * second,
            "intersect": lambda call, first, second: first * second,
            "count": self.count,
            "exist": self.exist,
            "is": lambda call, first, second: self.exist(call, first * second),
            "query": self.query,
        }

    def with_declared(self) -> dict[str, Rule]:
        return self.by_name() | {one.name: partial(self.declared, one) for one in self.domain.declared}

    def scene(self, call: Call) -> Value:
        return self._padded(self._read("exists", call))

    def filter(self, call: Call, members: Value) -> Value:
        return members * self._padded(self._read("attributes", call, slice(None), call.argument))

    def unique(self, call: Call, members: Value) -> Partial:
        if choosing := [self._read(name, call) for name in CHOOSING if name in self.fields]:
            salience = torch.stack(choosing).sum(0)
            alone = self._unbeaten(members, salience[:, None] > salience[..., None])[:, : self.slots]
        else:
            alone = members[:, : self.slots] * no_other(members[:, : self.slots])
        members = members[:, : self.slots]
        defined = alone.sum(-1)
        # Go on with any member, or else any object, so that a failed program still has a best guess.
        guess = members + 1e-6 * self._read("exists", call) + TINY
        chosen = torch.where(defined[:, None] > TINY, alone, guess)
        return Partial(self._padded(chosen / chosen.sum(-1, keepdim=True)), defined)

    def shift(self, call: Call, members: Value) -> Value:
        """A sum is enough: an object is one slot, and on a grid each cell is reached from only one."""
        related = self._read("relations", call, call.argument).to(members.dtype)
        return self._padded((members[:, None, : self.slots] @ related)[:, 0])

    def same(self, call: Call, anchor: Value) -> Value:
        values = self._attribute(call)
        anchored = anchor[:, : self.slots, None] * values
        others = anchored.sum(-2, keepdim=True) - anchored
        return self._padded((others * values).sum(-1)) * self.scene(call)

    def count(self, call: Call, members: Value) -> Value:
        return self._padded(how_many(members[:, : self.slots]), FIRST_COUNT)

    def exist(self, call: Call, members: Value) -> Value:
        return self._boolean(1 - (1 - members[:, : self.slots]).prod(-1))

    def query(self, call: Call, anchor: Value) -> Value:
        values = (anchor[:, None, : self.slots] @ self._attribute(call))[:, 0]
        return self._padded(values, len(self.domain.answers) - len(self.domain.values))

    def declared(self, operation: Operation, call: Call, *inputs: Value) -> Partial:
        """A user's function meets each type in its own width."""
        scene = Scene(**{name: self._read(name, call).to(self.values_of.dtype) for name in self.fields})
        placed = torch.ones_like(scene.exists[:, 0])
        if operation.needs and scene.centres is not None:  # a gold scene may have none
            placed = placed * ~scene.centres.isnan().flatten(1).all(-1)
            scene = replace(scene, centres=scene.centres.nan_to_num())
        given = (value[:, self._span(kind)] for kind, value in zip(operation.inputs, inputs, strict=True))
        result = operation.function(scene, *given, **({"argument": call.argument} if operation.takes else {}))
        value, defined = result if isinstance(result, tuple) and len(result) == 2 else (result, placed)
        span = self._span(operation.output)
        shape = placed.shape if isinstance(span, int) else (len(placed), span.stop - span.start)
        require_shape(f"the {operation.output} of the operation {operation.name!r}", value, shape)
        require_shape(f"the chance that the operation {operation.name!r} is defined", defined, placed.shape)
        value = value.to(placed.dtype)
        padded = self._boolean(value) if isinstance(span, int) else self._padded(value, span.start)
        return Partial(padded, placed * defined)

    def _span(self, kind: str) -> slice | int:
        """Where a value of this type stands in its padded row."""
        answers = len(self.domain.answers)
        spans: dict[str, slice | int] = {
            BOOLEAN: self.domain.answers.index("yes"),
            INTEGER: slice(FIRST_COUNT, FIRST_COUNT + self.slots + 1),
            VALUE: slice(answers - len(self.domain.values), answers),
        }
        return spans.get(kind, slice(0, self.slots))

    def _unbeaten(self, members: Value, beaten_by: Shaped[Tensor, "calls slots slots"]) -> Value:
        return members * self._padded((1 - members[:, None, : self.slots] * beaten_by).prod(-1))

    def _read(self, field: str, call: Call, *index: Tensor | slice) -> Tensor:
        return self.fields[field][self.numbers[field][call.rows], *index]

    def _attribute(self, call: Call) -> Float[Tensor, "calls slots values"]:
        return self._read("attributes", call) * self.values_of[call.argument, None]


def require_runnable(domain: Domain) -> None:
    """Each declared operation must have its function, and give its type on a small scene."""
    calls, slots = 3, domain.layout.slots
    shapes = [(slots,), (slots, len(domain.values)), (len(domain.relations), slots, slots), (slots, 2)]
    for declared in domain.declared:
        if declared.function is None:
            raise InputError(
                f"the operation {declared.name!r} has no function; give it with domain.with_operations"
            )
        scene = Scene(*(torch.ones(calls, *shape) for shape in shapes[: 4 if domain.measures else 3]))
        table = Operations(domain, scene, torch.Size([calls]), None)
        call = Call(torch.arange(calls), torch.zeros(calls, dtype=torch.long), 1)
        inputs = [torch.eye(table.width)[[0] * calls] for _ in declared.inputs]
        names = ", ".join(["scene", *declared.inputs, *(["argument="] if declared.takes else [])])
        with first_call(f"operation {declared.name!r}", f"It is called with ({names})"):
            value = torch.cat([one.flatten() for one in table.declared(declared, call, *inputs)])
        if not ((value >= -_ROUNDING) & (value <= 1 + _ROUNDING)).all():
            raise InputError(
                f"the operation {declared.name!r} must give probabilities, "
                f"but gave numbers from {value.min():g} to {value.max():g}"
            )


def no_other(members: Float[Tensor, "... slots"]) -> Float[Tensor, "... slots"]:
    """For each slot, the chance that no other is a member."""
    before = pad(1 - members[..., :-1], (1, 0), value=1).cumprod(-1)
    return before * pad(1 - members[..., 1:], (0, 1), value=1).flip(-1).cumprod(-1).flip(-1)


def how_many(members: Float[Tensor, "rows slots"]) -> Float[Tensor, "rows counts"]:
    """The Poisson-binomial distribution, built one slot at a time."""
    counts = members.new_ones(1, len(members))
    for member in members.T.contiguous():
        one_more = counts * member
        counts = pad(counts - one_more, (0, 0, 0, 1)) + pad(one_more, (0, 0, 1, 0))
    return counts.T
