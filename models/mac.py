"""MAC as a Pyro model, with a softmax or a Dirichlet over the answers."""

from typing import Literal

import pyro
import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import UNLABELLED
from cbns.executors.domain import Domain
from cbns.models import dirichlet_losses as losses
from cbns.models.bayesian import PARTS, QuestionAnswering
from cbns.models.modules.mac_cell import QuestionReader, Reasoner
from cbns.models.priors import flat_prior

Output = Literal["softmax", "prior-network", "evidence"]
_LARGEST_LOGIT = 12.0  # keeps the Dirichlet's gamma functions within float32
_ANNEALING_EPOCHS = 10
_GENTLE_PENALTY = 0.1  # the whole of it leaves a small network with no evidence at all


class MACModel(QuestionAnswering):
    epochs: Float[Tensor, ""]

    def __init__(
        self, domain: Domain, reader: QuestionReader, reasoner: Reasoner, output: Output, paper: bool
    ) -> None:
        """With `paper`, the evidential loss is the squared error with the whole of its penalty."""
        super().__init__(domain, flat_prior, dict.fromkeys(PARTS, 1.0))
        self.parser, self.perception = reader, reasoner  # type: ignore[assignment]
        self.output, self.paper = output, paper
        self.register_buffer("epochs", torch.zeros(()))

    def forward(self, batch: Batch) -> None:
        """p(answer | question, image). Where `labelled` is false, the image is noise."""
        reading, reasoning = (
            weight.flatten(0, -2)[: weight.shape[-2]] for weight in self.draw_weights(batch).values()
        )
        logits = self.perception(self.parser(batch.words, reading), batch.images, batch.image_of, reasoning)
        answers = None if batch.answers is None else batch.answers.clamp(min=0)
        known = True if batch.answers is None else batch.answers != UNLABELLED
        with self.plate("questions", batch.questions, batch.total_questions), poutine.mask(mask=known):
            if self.output == "softmax":
                pyro.deterministic("result", logits.softmax(-1), 1)
                pyro.sample("answer", dist.Categorical(logits=logits), obs=answers)
                return
            concentration = logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).exp() + (self.output == "evidence")
            beliefs = dist.Dirichlet(pyro.deterministic("concentration", concentration, 1))
            result = pyro.deterministic("result", beliefs.mean, 1)
            if answers is None:
                pyro.sample("answer", dist.Categorical(result))
            else:
                pyro.factor("answer", -self._loss(concentration, answers, batch))

    def _loss(
        self, concentration: losses.Concentration, answers: losses.Answers, batch: Batch
    ) -> losses.Losses:
        if self.output == "prior-network":
            familiar = torch.ones_like(answers).bool() if batch.labelled is None else batch.labelled
            return losses.prior_network_loss(concentration, answers, familiar)
        if self.training:
            self.epochs += batch.processes * batch.questions / (batch.total_questions or batch.questions)
        penalty = (self.epochs / _ANNEALING_EPOCHS).clamp(max=1) * losses.misleading_evidence(
            concentration, answers
        )
        if self.paper:
            return losses.expected_squared_error(concentration, answers) + penalty
        return losses.expected_cross_entropy(concentration, answers) + _GENTLE_PENALTY * penalty
