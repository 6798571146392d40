"""p(program | question, weight), as one Pyro distribution over whole token sequences."""

import copy
from typing import Any

import pyro.distributions as dist
import torch
from jaxtyping import Float, Int
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import pad

from cbns.executors.domain import END
from cbns.executors.grammar import DONE, START
from cbns.models.parser import Parser


class ProgramDistribution(dist.TorchDistribution):
    """The grammar masks each step, in `sample` and in `log_prob`, so all mass is on well-typed programs."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        parser: Parser,
        words: Int[Tensor, "questions words"],
        weight: Float[Tensor, "*draws hidden inputs"],
    ) -> None:
        self.parser, self.words, self.weight = parser, words, weight
        batch_shape = torch.Size([*weight.shape[:-3], len(words)])
        super().__init__(batch_shape, torch.Size([parser.grammar.max_steps]), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> "ProgramDistribution":
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def log_prob(self, value: Int[Tensor, "... questions steps"]) -> Float[Tensor, "... questions"]:
        shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)
        steps = min(int((value != END).flatten(0, -2).any(0).cumsum(0).argmax()) + 2, value.shape[-1])
        programs = value.expand(*shape, -1)[..., :steps].reshape(-1, steps)
        stack = self.parser.grammar.states(programs)
        memory, state = self.parser.encode(self.words)
        if len(programs) > len(self.words):
            question = torch.arange(len(programs), device=programs.device) % len(self.words)
            memory, state = memory.rows(question), state[question]
        features, _ = self.parser.decode(memory, state, pad(programs[:, :-1], (1, 0), value=END), stack)
        weight = self._weights(shape)
        logits = self.parser.head.paired(features.view(len(weight), -1, features.shape[-1]), weight)
        allowed = self.parser.grammar.allowed(stack, torch.arange(steps, device=programs.device)[:, None])
        # A finite mask, because no token at all is allowed after a wrong one.
        log_probs = logits.view(allowed.shape).masked_fill(~allowed, -1e9).log_softmax(-1)
        chosen = log_probs.masked_fill(~allowed, -torch.inf).gather(-1, programs[..., None])
        return chosen.sum((-2, -1)).view(shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Int[Tensor, "... questions steps"]:
        return self.icdf(torch.rand(self.shape(torch.Size(sample_shape)), device=self.words.device))

    @torch.no_grad()
    def icdf(self, value: Float[Tensor, "... questions steps"]) -> Int[Tensor, "... questions steps"]:
        """Ancestral sampling from uniform noise. Draws that agree so far share one run of the decoder."""
        grammar = self.parser.grammar
        weight = self._weights(value.shape[:-1])
        noise = value.reshape(len(weight), *value.shape[-2:])
        programs = torch.full_like(noise, END, dtype=torch.long)
        memory, state = self.parser.encode(self.words)
        unfinished = question = torch.arange(len(self.words), device=noise.device)
        previous, stack = torch.full_like(question, END), torch.full_like(question, START)
        prefix = question.expand(len(weight), -1)  # by draw and unfinished question
        tokens = grammar.successor.shape[1]
        for step in range(grammar.max_steps):
            features, state = self.parser.decode(
                memory.rows(question), state, previous[:, None], stack[:, None]
            )
            logits = self.parser.head.paired(features[prefix, 0], weight)
            probs = logits.masked_fill_(~grammar.allowed(stack, step)[prefix], -torch.inf).softmax(-1)
            token = pick_category(probs, noise[:, unfinished, step])
            programs[:, unfinished, step] = token
            going_on = (grammar.successor[stack[prefix], token] != DONE).any(0)
            unfinished = unfinished[going_on]
            if not len(unfinished):
                break
            longer, prefix = (prefix * tokens + token)[:, going_on].unique(return_inverse=True)
            parent, previous = longer // tokens, longer % tokens
            question, state, stack = (
                question[parent],
                state[parent],
                grammar.successor[stack[parent], previous],
            )
        return programs.view(value.shape)

    def _weights(self, batch_shape: torch.Size) -> Float[Tensor, "draws hidden inputs"]:
        shape = self.weight.shape[-2:]
        return self.weight.expand(*batch_shape[:-1], 1, *shape).reshape(-1, *shape)


def pick_category(
    probs: Float[Tensor, "... categories"], uniform: Float[Tensor, "..."]
) -> Int[Tensor, "..."]:
    """The inverse distribution function. It never gives a category of probability 0."""
    cumulative = probs.cumsum(-1)
    return (cumulative < uniform.clamp(1e-7, 1)[..., None] * cumulative[..., -1:]).sum(-1)
