"""The interpreter of a batch of programs, whose steps are sites. It is given the table of operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyro
import torch
from jaxtyping import Int, Num
from pyro.distributions import Delta
from torch import Tensor
from torch.nn.functional import pad

from cbns.executors.domain import END, Domain
from cbns.executors.operations import Call, Partial, Rule
from cbns.executors.scenes import Scene
from cbns.executors.tables import once_for_a_domain
from cbns.executors.wide import WideOperations

_NO_TYPE = 0


@dataclass(frozen=True)
class Execution:
    result: Num[Tensor, "..."]  # (*batch, *blank): the last step's; zeros for an ill-typed program
    p_valid: Num[Tensor, "*batch"]
    invalid_at: Int[Tensor, "*batch"]  # the first step that surely fails, counted from 1; else 0


def interpret(
    domain: Domain,
    programs: Int[Tensor, "*batch steps"],
    operations: Mapping[str, Rule],
    blank: Num[Tensor, "..."],
    watch: Callable[[Tensor], None] | None = None,
) -> Execution:
    """Run all programs together, one step at a time. Step t's results are the site `step.t`.

    Every result has the shape of `blank`, which is what a program holds once it has ended. With `watch`,
    there are no sites, and it is called with each step's results.
    """
    batch = programs.shape[:-1]
    plan = _Schedule(domain, programs.reshape(-1, programs.shape[-1]))
    rows = len(plan.invalid_at)
    ended = blank.expand(rows, *blank.shape)
    top, result = ended, ended.clone()
    waiting = blank.new_zeros(rows * (plan.depth - 1), *blank.shape)  # the stack below its top
    p_valid, invalid_at = (plan.invalid_at == 0).to(blank.dtype), plan.invalid_at

    for step, calls in enumerate(plan.calls[: plan.longest if watch else None]):
        after = ended.clone() if calls else ended
        for name, call in calls.items():
            match len(domain.signatures[name].inputs):
                case 0:
                    inputs = []
                    if step and plan.depth > 1:
                        waiting.index_copy_(0, plan.place(call) - 1, top.index_select(0, call.rows))
                case 1:
                    inputs = [top.index_select(0, call.rows)]
                case _:
                    inputs = [waiting.index_select(0, plan.place(call)), top.index_select(0, call.rows)]
            value = operations[name](call, *inputs)
            if isinstance(value, Partial):
                defined = torch.ones_like(p_valid).index_copy(0, call.rows, value.defined)
                first_failure = (defined == 0) & ((invalid_at == 0) | (invalid_at > step))
                p_valid, invalid_at = p_valid * defined, invalid_at.masked_fill(first_failure, step + 1)
                value = value.value
            after.index_copy_(0, call.rows, value)
        if watch:
            watch(top := after)
        else:
            site = _site(f"step.{step + 1}", after.reshape(*batch, *blank.shape), blank.dim())
            top = site.to(blank.dtype).expand(*batch, *blank.shape).reshape(ended.shape)
        if calls:
            result.index_copy_(0, plan.finishing[step], top.index_select(0, plan.finishing[step]))
    return Execution(result.reshape(*batch, *blank.shape), p_valid.view(batch), invalid_at.view(batch))


def _site(name: str, value: Tensor, event_dim: int) -> Tensor:
    """`pyro.deterministic`, without the check of its argument, which would wait for the device."""
    known = Delta(value, event_dim=event_dim, validate_args=False).mask(False)
    return pyro.sample(name, known, obs=value, infer={"_deterministic": True})


class _Schedule:
    """Type-checks the programs and groups their steps, so that the interpreter never waits for the device."""

    def __init__(self, domain: Domain, programs: Int[Tensor, "rows steps"]) -> None:
        steps = programs.shape[-1]
        running = (programs != END).long().cumprod(-1).bool()
        length = running.sum(-1)
        self.longest = longest = max(int(length.max()), 1)
        programs, running = (programs * running)[:, :longest], running[:, :longest]
        table = torch.tensor(_token_table(domain), device=programs.device)
        operation, argument, arity, *types, is_answer = table[:, programs]

        self.height = ((1 - arity) * running).cumsum(-1)
        self.depth = max(int(self.height.max()), 1)
        wrong = _ill_typed(self.height, self.depth, arity, *types) & running
        last = (length - 1).clamp(min=0)[:, None]
        answers = (self.height.gather(1, last) == 1) & is_answer.gather(1, last).bool()
        wrong = wrong.scatter(1, last, wrong.gather(1, last) | ~answers)
        self.invalid_at = (wrong.long().argmax(-1) + 1) * wrong.any(-1)

        row, step = (running & (wrong.cumsum(-1) == 0)).nonzero(as_tuple=True)
        names = domain.operations
        group = step * len(names) + operation[row, step]
        self.calls: list[dict[str, Call]] = [{} for _ in range(steps)]
        order, sizes = group.argsort(stable=True), torch.bincount(group).tolist()
        present = {number: size for number, size in enumerate(sizes) if size}
        columns = (column[order].split([*present.values()]) for column in (row, argument[row, step]))
        for number, rows, arguments in zip(present, *columns, strict=False):
            at, name = divmod(number, len(names))
            self.calls[at][names[name]] = Call(rows, arguments, at + 1)
        self.finishing = _grouped(last[:, 0].masked_fill(self.invalid_at > 0, steps), steps + 1)

    def place(self, call: Call) -> Int[Tensor, "calls"]:
        """Where the call's result would wait, among the stacks of all rows."""
        return call.rows * (self.depth - 1) + self.height[call.rows, call.step - 1] - 1


def _grouped(group: Int[Tensor, "items"], groups: int) -> tuple[Tensor, ...]:
    return group.argsort(stable=True).split(torch.bincount(group, minlength=groups).tolist())


def _ill_typed(
    height: Int[Tensor, "rows steps"], depth: int, arity: Tensor, first: Tensor, last: Tensor, output: Tensor
) -> Tensor:
    """Where a step's inputs are missing or of the wrong type."""
    steps = torch.arange(height.shape[1], device=height.device)
    level = (height - 1).clamp(min=0)
    # For each level of the stack, the last step so far that wrote to it, counted from 1.
    on_level = level[:, None] == torch.arange(depth + 1, device=height.device)[:, None]
    writer = pad((on_level * (steps + 1)).cummax(-1).values[..., :-1], (1, 0)).gather(1, level[:, None])[:, 0]
    written = pad(output, (1, 0), value=_NO_TYPE)
    mismatch = (written.gather(1, writer) != first) | (written[:, :-1] != last) | (height < 1)
    return mismatch & (arity > 0)


@once_for_a_domain
def _token_table(domain: Domain) -> Int[np.ndarray, "7 tokens"]:
    """By token id: operation, argument, arity, first and last input type, output type, is an answer."""
    names = dict.fromkeys(name for token in domain.tokens for name in (*token.inputs, token.output))
    types = {name: number for number, name in enumerate(names, _NO_TYPE + 1)}
    arguments = {
        name: number
        for group in (domain.values, domain.attributes, domain.relations, domain.groups, domain.numbers)
        for number, name in enumerate(group)
    }
    table = [[0] * 7]
    for token in domain.tokens:
        inputs = [types[name] for name in token.inputs] or [_NO_TYPE]
        operation, argument = domain.operations.index(token.operation), arguments.get(token.argument or "", 0)
        table.append(
            [
                operation,
                argument,
                len(token.inputs),
                inputs[0],
                inputs[-1],
                types[token.output],
                token.is_answer,
            ]
        )
    return np.array(table, np.int64).T


def execute(
    domain: Domain,
    programs: Int[Tensor, "... steps"],
    scene: Scene,
    scene_of: Int[Tensor, "questions"] | None = None,
) -> Execution:
    """Run programs on scenes, broadcasting their leading axes. `result` is over `domain.answers`.

    `scene_of` picks each question's scene along the scenes' last batch axis. A program that fails is
    reported in `p_valid` and `invalid_at`. After a failed `unique` its `result` is only a guess.
    """
    table = WideOperations(domain, scene, programs.shape[:-1], scene_of)
    outcome = interpret(
        domain, programs.expand(*table.batch, -1), table.with_declared(), scene.exists.new_zeros(table.width)
    )
    return replace(outcome, result=outcome.result[..., : len(domain.answers)])


def distinct_rows(rows: Int[Tensor, "rows ids"]) -> tuple[Int[Tensor, "distinct"], Int[Tensor, "rows"]]:
    """The first row of each kind, and each row's kind. No id may be negative."""
    each = torch.arange(len(rows), device=rows.device)
    kind, kinds, bits = torch.zeros_like(each), each[:1], int(rows.max()).bit_length() or 1
    # Sorting rows is slow, so as many columns as fit are sorted as one number.
    for some in rows[:, rows.any(0)].split((62 - len(rows).bit_length()) // bits, -1):
        shifts = bits * torch.arange(some.shape[-1] - 1, -1, -1, device=rows.device)
        kinds, kind = ((kind << bits * len(shifts)) + (some << shifts).sum(-1)).unique(return_inverse=True)
    return each.new_zeros(len(kinds)).scatter_reduce(0, kind, each, "amin", include_self=False), kind


def distinct_draws(
    drawn: Int[Tensor, "draws questions ids"], key: Int[Tensor, "questions"]
) -> tuple[Int[Tensor, "distinct"], Int[Tensor, "distinct ids"], Int[Tensor, "draws questions"]]:
    """The distinct pairs of key and row, and each draw's. Only those unlike the first draw need sorting."""
    sorts = (drawn != drawn[0]).any(-1)
    sorts[0] = True
    draw, question = sorts.nonzero(as_tuple=True)
    keys, rows = key[question], drawn[draw, question]
    first, kind = distinct_rows(torch.cat([keys[:, None], rows], -1))
    return keys[first], rows[first], kind[: len(key)].repeat(len(drawn), 1).index_put_((draw, question), kind)
