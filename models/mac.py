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
from cbns.models.bayesian import Model
from cbns.models.modules.mac_cell import QuestionReader, Reasoner

Output = Literal["softmax", "prior-network", "evidence"]
MAC_LAYERS = ("reader", "reasoner")
_LARGEST_LOGIT = 12.0  # keeps the Dirichlet's gamma functions within float32
_ANNEALING_EPOCHS = 10
_GENTLE_PENALTY = 0.1  # the whole of it leaves a small network with no evidence at all


class MACModel(Model):
    epochs: Float[Tensor, ""]

    def __init__(
        self, domain: Domain, reader: QuestionReader, reasoner: Reasoner, output: Output, paper: bool
    ) -> None:
        """With `paper`, the two Dirichlet losses are as they were first published."""
        super().__init__(domain, reader.vocabulary)
        self.reader, self.reasoner = reader, reasoner
        self.output, self.paper = output, paper
        self.register_buffer("epochs", torch.zeros(()))

    def forward(self, batch: Batch) -> None:
        """p(answer | question, image). Where `labelled` is false, the image is noise."""
        (reader, reading), (reasoner, reasoning) = map(self.draw, MAC_LAYERS)
        question = reader(batch.words, _one_draw(reading))
        seen = reasoner.features(batch.images) if batch.features is None else batch.features
        logits = reasoner(question, seen, batch.image_of, _one_draw(reasoning))
        answers = None if batch.answers is None else batch.answers.clamp(min=0)
        known = True if batch.answers is None else batch.answers != UNLABELLED
        with self.questions(batch), poutine.mask(mask=known):
            if self.output == "softmax":
                result = pyro.deterministic("result", chances := logits.softmax(-1), 1)
                # Logits keep the gradient of a very unlikely answer, unless a handler has replaced them.
                given = dist.Categorical(logits=logits) if result is chances else dist.Categorical(result)
                pyro.sample("answer", given, obs=answers)
                return
            concentration = logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).exp() + (self.output == "evidence")
            concentration = pyro.deterministic("concentration", concentration, 1)
            result = pyro.deterministic("result", dist.Dirichlet(concentration).mean, 1)
            if answers is None:
                pyro.sample("answer", dist.Categorical(result))
            else:
                pyro.factor("answer", -self._loss(concentration, answers, batch))

    def _loss(
        self, concentration: losses.Concentration, answers: losses.Answers, batch: Batch
    ) -> losses.Losses:
        if self.output == "prior-network":
            familiar = torch.ones_like(answers).bool() if batch.labelled is None else batch.labelled
            return losses.prior_network_loss(concentration, answers, familiar, reverse=not self.paper)
        if self.training:
            self.epochs += batch.processes * batch.questions / (batch.total_questions or batch.questions)
        penalty = (self.epochs / _ANNEALING_EPOCHS).clamp(max=1) * losses.misleading_evidence(
            concentration, answers
        )
        if self.paper:
            return losses.expected_squared_error(concentration, answers) + penalty
        return losses.expected_cross_entropy(concentration, answers) + _GENTLE_PENALTY * penalty


def _one_draw(weight: Float[Tensor, "... hidden inputs"]) -> Float[Tensor, "hidden inputs"]:
    """MAC has point weights, so all draws are alike."""
    return weight.flatten(0, -2)[: weight.shape[-2]]
