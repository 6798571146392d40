"""Losses for a network whose output is a Dirichlet over the answers."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence
from torch.nn.functional import one_hot

TARGET_PRECISION, SMOOTHING = 100.0, 0.01

Concentration = Float[Tensor, "questions answers"]
Answers = Int[Tensor, "questions"]
Losses = Float[Tensor, "questions"]


def prior_network_loss(
    concentration: Concentration, answers: Answers, familiar: Bool[Tensor, "questions"], reverse: bool = False
) -> Losses:
    """Malinin and Gales (2018): the KL from a target that is sharp at the answer, or flat if not `familiar`.

    The sharp one has a mean of `SMOOTHING` on each other answer, or of half an even share if that is less.
    The `reverse` KL is that of Malinin and Gales (2019), and learns better while many answers are in doubt.
    """
    count = concentration.shape[-1]
    other = min(SMOOTHING, 0.5 / count)
    sharp = TARGET_PRECISION * (other + (1 - other * count) * one_hot(answers, count))
    target = torch.where(familiar[:, None], sharp, 1).to(concentration.dtype)
    wanted, given = Dirichlet(target), Dirichlet(concentration)
    return kl_divergence(given, wanted) if reverse else kl_divergence(wanted, given)


def expected_squared_error(concentration: Concentration, answers: Answers) -> Losses:
    """Sensoy et al. (2018): the mean of |answer - p|² over p from the Dirichlet."""
    beliefs = Dirichlet(concentration)
    return ((one_hot(answers, concentration.shape[-1]) - beliefs.mean).square() + beliefs.variance).sum(-1)


def expected_cross_entropy(concentration: Concentration, answers: Answers) -> Losses:
    """Their other loss: the mean of -log p(answer)."""
    return concentration.sum(-1).digamma() - concentration.gather(-1, answers[:, None])[:, 0].digamma()


def misleading_evidence(concentration: Concentration, answers: Answers) -> Losses:
    """Their penalty: the KL to the flat Dirichlet, once the evidence for the true answer is taken away."""
    wrong = concentration.scatter(-1, answers[:, None], 1.0)
    return kl_divergence(Dirichlet(wrong), Dirichlet(torch.ones_like(wrong)))
