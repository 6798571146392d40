"""The reasons for answers: for each question, one typical draw of the program, the scene and each step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cbns.executors.bitmask import BITS, DrawnRuns, execute_exactly
from cbns.executors.domain import Domain
from cbns.executors.programs import OBJECT, SET, Program, Token
from cbns.inference.predictive.prediction import INVALID, SeenObject, Step


class Reasons(NamedTuple):
    program: Program
    steps: tuple[Step, ...]
    objects: tuple[SeenObject, ...]

    @property
    def failed(self) -> bool:
        return not self.steps or self.steps[-1].result == INVALID

    def failure(self) -> str:
        """Why the last step is invalid."""
        step = len(self.steps)
        if step < 2 or not self.program.well_typed:
            return f"invalid at step {step}"
        token, sources = self.program[step - 1], self.program.inputs()[step - 1]
        if not sources or not isinstance(members := self.steps[sources[0]].result, tuple):
            return f"invalid at step {step}"
        chain = self.program.chains()[sources[0]]
        if token.operation == "unexpressed":
            return f"invalid at step {step}: no operation can express it"
        if token.operation == "commonest" and members:
            return f"invalid at step {step}: no {token.argument} is the commonest in {chain}"
        if token.operation in ("shared", "rarest") and members:
            return f"invalid at step {step}: no one {token.argument} is the {token.operation} one in {chain}"
        if token.operation == "missing":
            return f"invalid at step {step}: not just one {token.argument} is missing from {chain}"
        found = {0: "no object matches", 1: "1 object matches"}.get(len(members))
        return f"invalid at step {step}: {found or f'{len(members)} objects match'} {chain}"


def typical_draws(
    domain: Domain,
    drawn: DrawnRuns,
    eligible: Bool[Tensor, "draws questions"],
    centres: Float[Tensor, "images slots 2"],
    unknown: Bool[Tensor, "images slots"] | None = None,
) -> list[Reasons]:
    """Among each question's eligible draws: the commonest program, on the scene nearest to the mean."""
    scenes, image_of, kind = drawn.scenes, drawn.image_of, drawn.program_of
    question = torch.arange(len(image_of), device=image_of.device)
    claims = kind * len(image_of) + question  # two questions about one image may share a program
    _, claim = claims.unique(return_inverse=True)
    votes = torch.zeros_like(kind.flatten()).index_add_(0, claim.flatten(), eligible.flatten().long())[claim]
    chosen = kind[(votes * eligible).argmax(0), question]  # among equals, the first that was drawn
    runs = execute_exactly(domain, drawn.programs[chosen], scenes, image_of, keep_steps=True)
    steps, alike = torch.stack(runs.steps, 1), (kind == chosen).T

    seen = scenes.scene.attributes * scenes.scene.exists[..., None]
    oddness = (seen - seen.mean(0)).abs_().sum((-2, -1)).T[image_of]
    oddness += (steps != steps.median(-1, keepdim=True).values).sum((1, 2))
    draw = torch.where(alike & eligible.T, oddness, torch.inf).argmin(-1) % scenes.draws
    results = steps[question, ..., draw]
    same = (steps == results[..., None]).all(2)
    agreement = (same & alike[:, None]).sum(-1) / alike.sum(-1, keepdim=True)

    # Most questions about one image meet the same few scenes.
    values = scenes.value[image_of, :, :, draw].mT.masked_fill(
        scenes.scene.exists[draw, image_of, :, None] == 0, -1
    )
    if unknown is not None:
        values = values.masked_fill(unknown[image_of, :, None] & (values >= 0), len(domain.values))
    places = centres.tolist()

    @lru_cache
    def objects(image: int, slots: bytes) -> tuple[SeenObject, ...]:
        return _objects(
            domain, np.frombuffer(slots, np.int32).reshape(values.shape[1:]).tolist(), places[image]
        )

    traces = zip(results.tolist(), agreement.tolist(), runs.invalid_at[question, draw].tolist(), strict=True)
    rows = zip(drawn.programs[chosen].cpu(), traces, image_of.tolist(), values.cpu().numpy(), strict=True)
    return [
        Reasons(
            program := domain.decode(ids), _steps(domain, program, *trace), objects(image, slots.tobytes())
        )
        for ids, trace, image, slots in rows
    ]


def _steps(
    domain: Domain, program: Program, results: list[list[int]], agreement: list[float], invalid_at: int
) -> tuple[Step, ...]:
    tokens = program[:invalid_at] if invalid_at else program
    return tuple(
        Step(token.text, INVALID if step == invalid_at else _readable(domain, token, result), round(share, 3))
        for step, (token, result, share) in enumerate(zip(tokens, results, agreement, strict=False), 1)
    )


def _readable(domain: Domain, token: Token, words: list[int]) -> tuple[int, ...] | int | str:
    if token.output == SET:
        mask = sum(word << BITS * place for place, word in enumerate(words))
        return tuple([slot for slot in range(mask.bit_length()) if mask >> slot & 1])
    return words[0] if token.output == OBJECT else domain.answers[words[0]]


def _objects(domain: Domain, slots: list[list[int]], centres: list[list[float]]) -> tuple[SeenObject, ...]:
    names = (*domain.values, "unknown")
    return tuple(
        SeenObject(
            slot,
            {name: names[value] for name, value in zip(domain.attributes, values, strict=True)},
            None if np.isnan(x) else (round(x, 1), round(y, 1)),
        )
        for slot, (values, (x, y)) in enumerate(zip(slots, centres, strict=True))
        if values[0] >= 0
    )
