"""CBNS (Bao et al. 2023) as a Pyro model."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch
from cbns.domains.dataset import UNLABELLED
from cbns.executors.domain import Domain
from cbns.executors.scenes import Scene
from cbns.executors.symbolic import execute
from cbns.models.parameters import declare_parameters
from cbns.models.parser import Parser
from cbns.models.perception import Perception, given_scene
from cbns.models.program_distribution import ProgramDistribution

WeightPrior = Callable[[Float[Tensor, "outputs inputs"]], dist.TorchDistribution]


class CBNSModel(nn.Module):
    def __init__(
        self, domain: Domain, parser: Parser, perception: Perception, prior: WeightPrior, kl_weight: float
    ) -> None:
        super().__init__()
        self.domain, self.prior, self.kl_weight = domain, prior, kl_weight
        self.parser, self.perception = parser, perception

    def forward(self, batch: Batch) -> None:
        """p(w) p(v) p(program | question, w) p(scene | image, v) p(answer | program, scene)."""
        weights = {}
        for part in random_parts(batch):
            network: Parser | Perception = getattr(self, part)
            declare_parameters(part, network)
            with poutine.scale(scale=self.kl_weight):
                weight = pyro.sample(f"{part}.weight", self.prior(network.head.weight_template()))
            # A parallel `Predictive` leaves out the axis that the plates below take.
            weights[part] = weight[:, None] if weight.dim() == 3 else weight

        if batch.questions:
            questions = self._plate("questions", batch.questions, batch.total_questions)
            with questions:
                program = self._program(batch, weights.get("parser"))
        if batch.scenes:
            with self._plate("images", batch.scenes, batch.total_images):
                scene = self._scene(batch, weights.get("perception"))
        if batch.questions and batch.scenes:
            with questions:
                self._answer(batch, program, scene)

    def _program(self, batch: Batch, weight: Tensor | None) -> Tensor:
        if batch.words is None or weight is None:
            return pyro.deterministic("program", batch.programs, 1)
        programs = ProgramDistribution(self.parser, batch.words, weight)
        with poutine.mask(mask=True if batch.labelled is None else batch.labelled):
            return pyro.sample("program", programs, obs=batch.programs)

    def _scene(self, batch: Batch, weight: Tensor | None) -> Scene:
        if batch.images is None and batch.objects is not None:
            return given_scene(self.domain, batch.objects)
        return self.perception(batch, weight)

    def _answer(self, batch: Batch, program: Tensor, scene: Scene) -> None:
        """The category after the domain's answers means that the program did not run."""
        walk = execute(self.domain, program, scene, batch.image_of)
        pyro.deterministic("invalid_at", walk.invalid_at, 0)
        result, valid = pyro.deterministic("result", walk.result, 1), walk.p_valid[..., None]
        answers = dist.Categorical(torch.cat([result * valid, 1 - valid], -1).clamp(min=0))
        if batch.answers is None:
            pyro.sample("answer", answers)
        else:
            pyro.sample("answer", answers.mask(batch.answers != UNLABELLED), obs=batch.answers.clamp(min=0))

    def _plate(self, name: str, rows: int, total: int | None) -> pyro.plate:
        """Only the number of rows matters, as no parameter is indexed by row."""
        subsample = torch.arange(rows, device=self.parser.head.bias.device)
        return pyro.plate(name, max(total or 0, rows), subsample=subsample, dim=-1)


def random_parts(batch: Batch) -> list[str]:
    """The networks that a batch passes through."""
    inputs = {"parser": batch.words, "perception": batch.images}
    return [part for part, given in inputs.items() if given is not None]
