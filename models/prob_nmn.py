"""Prob-NMN (Vedantam et al. 2019) as a Pyro model. With no reconstructor and `beta` 0, it is the NMN."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyro
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import Vocabulary
from cbns.models.bayesian import Prefixed, is_head, network_of
from cbns.models.modules.network import ModuleExecutor, ModuleNetwork, run_modules
from cbns.models.parameters import module
from cbns.models.parsers.program_priors import OwnProgramPrior, ProgramLSTM
from cbns.models.parsers.reconstructors import Reconstructor, as_target
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import SequenceNetwork
from cbns.models.program_model import PARSER, PERCEPTION, ProgramModel, observe_answer


@dataclass(frozen=True)
class TermWeights:
    beta: float  # on the program's KL
    supervision: float  # the paper's alpha, on log q(z | x) of a labelled pair
    labelled_question: float  # on log p(x | z) of a labelled pair: 1, or alpha too
    answer: float  # the paper's gamma


class ProbNMNModel(ProgramModel):
    perception: ModuleNetwork

    def __init__(
        self,
        program_prior: ProgramLSTM | OwnProgramPrior,
        reconstructor: Reconstructor | None,
        perception: ModuleNetwork,
        parser: SequenceNetwork,
        vocabulary: Vocabulary,
        terms: TermWeights,
    ) -> None:
        super().__init__(perception.domain, vocabulary)
        self.program_prior, self.reconstructor = program_prior, reconstructor
        self.perception, self.parser, self.terms = perception, parser, terms

    def forward(self, batch: Batch, executor: ModuleExecutor = run_modules) -> None:
        """p(z) p(x | z) p(a | z, i), for questions whose program z is latent and for labelled pairs."""
        drawn = {layer: self.draw(layer) for layer in self.layers_in(batch) if is_head(layer)}
        prior = module("program_prior", self.program_prior)
        reconstructor = self.reconstructor and module("reconstructor", self.reconstructor)

        def generate(rows: Batch, question_weight: float) -> None:
            with weighted(self.terms.beta):
                program = pyro.sample("program", prior(), obs=rows.programs)
            if reconstructor and rows.words is not None:
                with weighted(question_weight):
                    pyro.sample("question", reconstructor(program), obs=as_target(rows.words))
            if rows.images is not None:
                execution = executor(*drawn[PERCEPTION], program, rows)
                with weighted(self.terms.answer):
                    observe_answer(execution, rows.answers)

        if batch.questions:
            with self.questions(batch):
                generate(batch, question_weight=1)
        if (pairs := batch.pairs) and pairs.words is not None:
            with self.plate("pairs", pairs.questions, pairs.total_questions), Prefixed("labelled."):
                generate(pairs, self.terms.labelled_question)
                # Lemma 1: on a labelled pair, the bound also holds the guide's log q(z | x).
                with weighted(self.terms.supervision):
                    parser, weight = drawn[PARSER]
                    pyro.sample(
                        "parse", SequenceDistribution(parser, pairs.words, weight), obs=pairs.programs
                    )

    def programs_alone(self, batch: Batch) -> None:
        """p(z), which is fitted first."""
        prior = module("program_prior", self.program_prior)
        with self.questions(batch):
            pyro.sample("program", prior(), obs=batch.programs)

    def given_programs(self, batch: Batch) -> None:
        """p(a | z, i), which module training fits."""
        assert batch.programs is not None
        modules, weight = self.draw(PERCEPTION)
        with self.questions(batch):
            execution = run_modules(modules, weight, batch.programs, batch)
            with weighted(self.terms.answer):
                observe_answer(execution, batch.answers)

    def features(self, batch: Batch) -> Tensor:
        return self.perception.features(batch.images)

    def copies(self, counts: Mapping[str, int]) -> Mapping[str, int]:
        """All components have one prior, and each parser has one reconstructor."""
        return {
            "program_prior": 1,
            **({"reconstructor": counts[PARSER]} if self.reconstructor else {}),
            **counts,
        }

    def kl_scale(self, layer: str) -> float:
        """As its layer's likelihood is scaled, so that one example counts once against the prior."""
        return self.kl_weight * (self.terms.supervision if network_of(layer) == PARSER else self.terms.answer)


def weighted(weight: float) -> Messenger:
    """Pyro refuses a scale of 0."""
    return poutine.scale(scale=weight) if weight else poutine.mask(mask=False)
