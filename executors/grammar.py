"""The well-typed programs of a domain, as an automaton over stacks of types."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from cbns.executors.domain import END, Domain
from cbns.executors.errors import InputError
from cbns.executors.tables import once_for_a_domain

DEAD, DONE, START = 0, 1, 2
_MOST_STACKS = 5000  # the built-in operations stay far below


class Automaton(nn.Module):
    """Says which tokens may come next in a sequence of at most `max_steps`."""

    successor: Int[Tensor, "states tokens"]
    steps_to_finish: Int[Tensor, "states"]
    steps_after: Int[Tensor, "states tokens"]  # those of each successor

    def __init__(self, successor: list[list[int]], steps_to_finish: list[int], max_steps: int) -> None:
        super().__init__()
        self.max_steps = max_steps
        # NumPy reads a long list several times as fast.
        self.register_buffer("successor", torch.from_numpy(np.array(successor, np.int64)), persistent=False)
        self.register_buffer("steps_to_finish", torch.tensor(steps_to_finish), persistent=False)
        self.register_buffer("steps_after", self.steps_to_finish.short()[self.successor], persistent=False)

    def allowed(self, state: Int[Tensor, "*rows"], step: int | Tensor) -> Bool[Tensor, "*rows tokens"]:
        """Which tokens may stand at `step`, counted from 0."""
        after = self.steps_after.index_select(0, state.flatten()).view(*state.shape, self.successor.shape[1])
        return after < self.max_steps - step

    def states(self, programs: Int[Tensor, "rows steps"]) -> Int[Tensor, "rows steps"]:
        """The state before each step."""
        states = [programs.new_full(programs.shape[:1], START)]
        for token in programs.unbind(-1)[:-1]:
            states.append(self.successor[states[-1], token])
        return torch.stack(states, -1)

    def without(self, token: int) -> "Automaton":
        """For the sequences that lack this token."""
        successor = self.successor.clone()
        successor[:, token] = DEAD
        return self._narrowed(successor)

    def ending_like(self, tokens: Sequence[int]) -> "Automaton":
        """For the sequences that end in a state to which one of these tokens leads."""
        successor, last = self.successor.clone(), self.successor[:, list(tokens)].unique()
        successor[START:, END] = DEAD
        successor[last, END] = self.successor[last, END]
        return self._narrowed(successor)

    def _narrowed(self, successor: Int[Tensor, "states tokens"]) -> "Automaton":
        """It has the same states, so a network that reads them can write by it."""
        steps = (successor[:, END] != DONE) * (self.max_steps + 1)
        for _ in range(self.max_steps):
            steps = steps.minimum(steps[successor].amin(-1) + 1)
        return Automaton(successor.tolist(), steps.tolist(), self.max_steps).to(successor.device)


class Grammar(Automaton):
    """Allows a token only if the program can still end in one answer within `max_steps`."""

    def __init__(self, domain: Domain) -> None:
        super().__init__(*_tables(domain), domain.max_steps)

    def simulate(self, count: int) -> Int[Tensor, "programs steps"]:
        """Programs in which each token is drawn evenly from those that may come next."""
        state, tokens = self.successor.new_full((count,), START), []
        for step in range(self.max_steps):
            tokens.append(torch.multinomial(self.allowed(state, step).float(), 1)[:, 0])
            state = self.successor[state, tokens[-1]]
        return torch.stack(tokens, -1)


class AnyOrder(Automaton):
    """Allows any sequence of at least one token. One that does not end is cut at `max_steps`."""

    def __init__(self, tokens: int, max_steps: int) -> None:
        """`tokens` includes END."""
        going_on = [START + 1] * (tokens - 1)
        successor = [[DEAD] * tokens, [DONE] + [DEAD] * (tokens - 1), [DEAD, *going_on], [DONE, *going_on]]
        super().__init__(successor, [max_steps + 1, 0, 0, 0], max_steps)


@once_for_a_domain
def _tables(domain: Domain) -> tuple[list[list[int]], list[int]]:
    """A grammar's `successor` and `steps_to_finish`."""
    distance = _completable_stacks(domain)
    if () not in distance:
        raise InputError(f"the operations of {domain.name!r} make no program within max_steps")
    stacks = sorted(distance, key=lambda stack: (len(stack), stack))
    state = {stack: number for number, stack in enumerate(stacks, START)}
    successor = [[DEAD] * (1 + len(domain.tokens)) for _ in range(START + len(stacks))]
    successor[DONE][END] = DONE
    signatures = [(token.inputs, token.output) for token in domain.tokens]
    distinct = set(signatures)
    for stack in stacks:
        after = {
            (inputs, output): state.get((*stack[:kept], output), DEAD)
            for inputs, output in distinct
            if (kept := len(stack) - len(inputs)) >= 0 and stack[kept:] == inputs
        }
        successor[state[stack]] = [
            DEAD if distance[stack] else DONE,
            *(after.get(s, DEAD) for s in signatures),
        ]
    return successor, [domain.max_steps + 1, 0, *(distance[stack] for stack in stacks)]


def _completable_stacks(domain: Domain) -> dict[tuple[str, ...], int]:
    """The fewest steps from each stack to an answer.

    An operation on two types, or from one type to another, makes their number grow exponentially with their
    depth. The depth is then limited to the greatest that gives few enough.
    """
    found = _stacks_within(domain, domain.max_depth or math.inf)
    depths = range(domain.max_steps, 0, -1)
    return found if found is not None else next(filter(None, (_stacks_within(domain, n) for n in depths)), {})


def _stacks_within(domain: Domain, depth: float) -> dict[tuple[str, ...], int] | None:
    """Found by undoing tokens from the answers. None if there are too many."""
    signatures = {(token.inputs, token.output) for token in domain.tokens}
    distance: dict[tuple[str, ...], int] = {(t.output,): 0 for t in domain.tokens if t.is_answer}
    frontier = set(distance)
    for steps in range(1, domain.max_steps + 1):
        frontier = {
            (*stack[:-1], *inputs)
            for stack in frontier
            for inputs, output in signatures
            if stack[-1:] == (output,) and len(stack) + len(inputs) - 1 <= depth
        } - distance.keys()
        distance |= dict.fromkeys(frontier, steps)
        if len(distance) > _MOST_STACKS:
            return None
    return distance
