"""What each of Prob-NMN's stages changes, and which terms of the objective it uses."""

from dataclasses import replace
from functools import partial

import torch
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.batch import Batch
from cbns.guides.prob_nmn_guide import ProbNMNGuide
from cbns.inference.modular_lessons import CODING, MODULES, PRIOR
from cbns.inference.training import Learner
from cbns.models.prob_nmn_model import ProbNMNModel


def learner_for(stage: str, model: ProbNMNModel, guide: ProbNMNGuide, objective: nn.Module) -> Learner:
    """With R = log p(x|z) + beta (log p(z) - log q(z|x)), and S for the labelled pairs' terms."""
    # The prior is frozen, so at an observed program its term is a constant.
    loss = partial(objective, poutine.block(model, hide=["labelled.program"]), guide)
    coders = [network for network in (model.parser, model.reconstructor) if network]

    def prior_loss(batch: Batch) -> Tensor:
        return -model.program_prior().log_prob(batch.programs).sum()

    def answer_loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            programs = guide(Batch(words=batch.words))["program"]
        given = replace(batch, words=None, programs=programs)
        with poutine.scale(scale=1 / model.terms.answer):  # gamma belongs to joint training
            return objective(poutine.block(model, hide=["program"]), guide, given)

    if stage == PRIOR:
        return Learner(model.program_prior, nn.Module(), prior_loss)
    if stage == CODING:  # E_q[R] + S
        return Learner(nn.ModuleList(coders), guide.layer("parser"), loss)
    if stage == MODULES:  # E_q[log p(a|z,i)]
        return Learner(model.perception, guide.layer("perception"), answer_loss)
    return Learner(nn.ModuleList([*coders, model.perception]), guide, loss)  # E_q[R + gamma log p(a|z,i)] + S
