"""p(program): an LSTM that is fitted first and then frozen, or a distribution of the user's own."""

import math

import pyro.distributions as dist
import torch
from jaxtyping import Float, Int
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn

from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.models.parsers.parser import program_grammar
from cbns.models.parsers.sequences import OverSequences, SequenceDistribution
from cbns.models.parsers.transducer import Sizes, Transducer


class ProgramLSTM(Transducer):
    """A transducer that always reads the same word."""

    def __init__(self, domain: Domain, sizes: Sizes, typed: bool) -> None:
        super().__init__(2, program_grammar(domain, typed), sizes)
        self.weight = nn.Parameter(self.head.initial_weight())

    def train(self, mode: bool = True) -> "ProgramLSTM":
        """Outside its own stage it is frozen."""
        return super().train(mode).requires_grad_(mode)

    def forward(self) -> dist.TorchDistribution:
        word = torch.ones(1, 1, dtype=torch.long, device=self.weight.device)
        return SequenceDistribution(self, word, self.weight)


class OwnProgramPrior(nn.Module):
    floor: Float[Tensor, ""]

    def __init__(self, domain: Domain, distribution: dist.TorchDistribution) -> None:
        super().__init__()
        if not isinstance(distribution, torch.distributions.Distribution):
            raise InputError(
                f"the program prior must be syntactic, empirical or a distribution, not {distribution!r}"
            )
        if (distribution.batch_shape.numel(), distribution.event_shape) != (1, (domain.max_steps,)):
            raise InputError(
                f"a program prior has no batch shape and the event shape ({domain.max_steps},), "
                f"not {tuple(distribution.batch_shape)} and {tuple(distribution.event_shape)}"
            )
        try:
            with torch.random.fork_rng([]):
                self.own_device = distribution.sample().device
            distribution.log_prob(
                torch.full(distribution.event_shape, len(domain.tokens), device=self.own_device)
            )
        except (ValueError, IndexError, RuntimeError, NotImplementedError) as error:
            raise InputError(
                f"a program prior must sample and score ids from 0 (the end) to {len(domain.tokens)}"
            ) from error
        self.distribution = distribution
        floor = -2 * domain.max_steps * math.log(1 + len(domain.tokens))
        self.register_buffer("floor", torch.tensor(floor), persistent=False)

    def forward(self) -> dist.TorchDistribution:
        return _Floored(self.distribution, self.own_device, self.floor)


class _Floored(OverSequences):
    """A program that the prior rules out gets a finite reward, far below that of random tokens."""

    def __init__(self, base: dist.TorchDistribution, device: torch.device, floor: Float[Tensor, ""]) -> None:
        """`base` is on `device`, and results go where `floor` is."""
        self.base, self.device, self.floor = base, device, floor
        super().__init__(torch.Size(), base.event_shape, validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Int[Tensor, "... steps"]:
        shape = self.shape(torch.Size(sample_shape))
        return self.base.sample(shape[:-1]).reshape(shape).to(self.floor.device, torch.long)

    @torch.no_grad()
    def log_prob(self, value: Int[Tensor, "... steps"]) -> Float[Tensor, "..."]:
        log_prob = self.base.log_prob(value.to(self.device)).to(self.floor).fmax(self.floor)
        return log_prob.expand(broadcast_shape(log_prob.shape, self.batch_shape))
