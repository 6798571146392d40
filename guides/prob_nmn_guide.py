"""The guide to `ProbNMNModel`."""

from collections.abc import Mapping

import pyro
from torch import Tensor

from cbns.domains.batch import Batch
from cbns.guides.pyro_guides import WeightGuide
from cbns.guides.random_layers import RandomLayers
from cbns.models.parameters import declare_parameters
from cbns.models.prob_nmn_model import ProbNMNModel, weighted
from cbns.models.question_answering import beside_rows
from cbns.models.sequences import SequenceDistribution


class ProbNMNGuide(RandomLayers):
    def __init__(self, model: ProbNMNModel, family: WeightGuide | Mapping[str, WeightGuide]) -> None:
        super().__init__(model, family)
        self._borrowed = (model,)  # in a tuple, so that its parameters are not stored twice

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """q(w) q(v) q(z | x, w)."""
        [model], draws = self._borrowed, self.draw_weights(batch)
        if batch.words is not None and batch.programs is None:
            declare_parameters("parser", model.parser)
            parses = SequenceDistribution(model.parser, batch.words, beside_rows(draws["parser.weight"]))
            with model.plate("questions", batch.questions, batch.total_questions), weighted(model.terms.beta):
                draws["program"] = pyro.sample("program", parses)
        return draws
