"""What CBNS and Prob-NMN share: a parser, a network that sees, and the sites of a program's answer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Int
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED
from cbns.executors.interpreter import Execution
from cbns.models.bayesian import Model, network_of
from cbns.models.parsers.transducer import SequenceNetwork

PARSER, PERCEPTION = PROGRAM_LAYERS = ("parser", "perception")


class ProgramModel(Model, ABC):
    parser: SequenceNetwork
    perception: Any
    aids: ClassVar[tuple[str, ...]] = ("reconstructor", "program_prior")

    @abstractmethod
    def features(self, batch: Batch) -> Any:
        """What perception makes of the images before its random layer."""

    @abstractmethod
    def given_programs(self, batch: Batch) -> None:
        """p(v), and what is observed of the images and the answers, given the batch's programs."""

    def layers_in(self, batch: Batch) -> list[str]:
        batches = [batch, batch.pairs or batch]
        inputs = {PARSER: [some.words for some in batches], PERCEPTION: [some.images for some in batches]}
        return [
            layer for layer in self.priors if any(tensor is not None for tensor in inputs[network_of(layer)])
        ]


def observe_answer(execution: Execution, observed: Int[Tensor, "questions"] | None) -> None:
    """The category after the domain's answers means that the program did not run."""
    invalid_at = pyro.deterministic("invalid_at", execution.invalid_at, 0)
    result = pyro.deterministic("result", execution.result, 1)
    valid = execution.p_valid
    if invalid_at is not execution.invalid_at:  # a handler has said where it fails
        valid = torch.where(invalid_at == execution.invalid_at, valid, invalid_at == 0)
    ran = result * valid[..., None]
    answers = dist.Categorical(
        torch.cat([ran, (1 - valid).expand(ran.shape[:-1])[..., None]], -1).clamp(min=0)
    )
    if observed is None:
        pyro.sample("answer", answers)
    else:
        pyro.sample("answer", answers.mask(observed != UNLABELLED), obs=observed.clamp(min=0))
