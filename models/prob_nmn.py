"""Prob-NMN (Vedantam et al. 2019) as a Pyro model. With no reconstructor and `beta` 0, it is the NMN."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyro
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.models.bayesian import Prefixed, Priors, QuestionAnswering, declare_parameters, observe_answer
from cbns.models.modules.network import ModuleNetwork
from cbns.models.parsers.parser import Parser
from cbns.models.parsers.program_priors import OwnProgramPrior, ProgramLSTM
from cbns.models.parsers.reconstructors import Reconstructor, as_target
from cbns.models.parsers.sequences import SequenceDistribution


@dataclass(frozen=True)
class TermWeights:
    beta: float  # on the program's KL
    supervision: float  # the paper's alpha, on log q(z | x) of a labelled pair
    labelled_question: float  # on log p(x | z) of a labelled pair: 1, or alpha too
    answer: float  # the paper's gamma
    kl: float  # on the random layers' KL


class ProbNMNModel(QuestionAnswering):
    def __init__(
        self,
        program_prior: ProgramLSTM | OwnProgramPrior,
        reconstructor: Reconstructor | None,
        perception: ModuleNetwork,
        parser: Parser,
        prior: Priors,
        terms: TermWeights,
    ) -> None:
        # Each KL is scaled as its layer's likelihood is, so that one example counts once against the prior.
        kl_weights = {"parser": terms.kl * terms.supervision, "perception": terms.kl * terms.answer}
        super().__init__(perception.domain, prior, kl_weights)
        self.program_prior, self.reconstructor = program_prior, reconstructor
        self.perception, self.parser = perception, parser
        self.terms = terms

    def forward(self, batch: Batch) -> None:
        """p(z) p(x | z) p(a | z, i), for questions whose program z is latent and for labelled pairs."""
        weights = self.draw_weights(batch)
        if batch.questions:
            with self.plate("questions", batch.questions, batch.total_questions):
                self._generate(batch, weights, question_weight=1)
        if (pairs := batch.pairs) and pairs.words is not None:
            with self.plate("pairs", pairs.questions, pairs.total_questions), Prefixed("labelled."):
                self._generate(pairs, weights, self.terms.labelled_question)
                # Lemma 1: on a labelled pair, the bound also holds the guide's log q(z | x).
                with weighted(self.terms.supervision):
                    parses = SequenceDistribution(self.parser, pairs.words, weights["parser"])
                    pyro.sample("parse", parses, obs=pairs.programs)

    def _generate(self, batch: Batch, weights: Mapping[str, Tensor], question_weight: float) -> None:
        with weighted(self.terms.beta):
            program = pyro.sample("program", self.program_prior(), obs=batch.programs)
        if self.reconstructor and batch.words is not None:
            declare_parameters("reconstructor", self.reconstructor)
            with weighted(question_weight):
                pyro.sample("question", self.reconstructor(program), obs=as_target(batch.words))
        if batch.images is not None:
            walk = self.perception(
                program, batch.images, batch.image_of, weights["perception"], batch.features
            )
            with weighted(self.terms.answer):
                observe_answer(walk, batch.answers)


def weighted(weight: float) -> Messenger:
    """Pyro refuses a scale of 0."""
    return poutine.scale(scale=weight) if weight else poutine.mask(mask=False)
