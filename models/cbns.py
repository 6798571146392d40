"""CBNS (Bao et al. 2023) as a Pyro model."""

import pyro
import torch
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch, Beams
from cbns.executors.domain import Domain
from cbns.executors.interpreter import execute
from cbns.executors.scenes import Scene
from cbns.models.bayesian import Priors, QuestionAnswering, declare_parameters, observe_answer
from cbns.models.parsers.parser import PaperParser, Parser
from cbns.models.parsers.reconstructors import StateReconstructor
from cbns.models.parsers.sequences import Reading, SequenceDistribution
from cbns.models.parts import Parts
from cbns.models.perception.scenes import Perception, given_scene


class CBNSModel(QuestionAnswering):
    def __init__(
        self,
        domain: Domain,
        parser: Parser | PaperParser,
        perception: Perception,
        prior: Priors,
        kl_weight: float,
        parts: Parts = Parts(),  # noqa: B008
    ) -> None:
        super().__init__(domain, prior, dict.fromkeys(("parser", "perception"), kl_weight))
        self.parser, self.perception, self.parts = parser, perception, parts
        self.reconstructor: StateReconstructor | None = None

    def forward(self, batch: Batch) -> None:
        """p(w) p(v) p(program | question, w) p(scene | image, v) p(answer | program, scene)."""
        weights = self.draw_weights(batch)
        if batch.questions:
            questions = self.plate("questions", batch.questions, batch.total_questions)
            with questions:
                program = self._program(batch, weights.get("parser"))
        if batch.scenes:
            with self.plate("images", batch.scenes, batch.total_images):
                scene = self._scene(batch, weights.get("perception"))
        if batch.questions and batch.scenes:
            with questions:
                observe_answer(execute(self.domain, program, scene, batch.image_of), batch.answers)
        if batch.beams:
            self._answers_alone(batch.beams, weights["parser"])

    def _program(self, batch: Batch, weight: Tensor | None) -> Tensor:
        if batch.words is None or weight is None:
            return pyro.deterministic("program", batch.programs, 1)
        programs = SequenceDistribution(self.parser, batch.words, weight)
        with poutine.mask(mask=True if batch.labelled is None else batch.labelled):
            if batch.programs is not None and (self.reconstructor or self.parts.agreement):
                self._keep_the_question(programs.observing(batch.programs), batch.words)
            return pyro.sample("program", programs, obs=batch.programs)

    def _keep_the_question(self, reading: Reading, words: Tensor) -> None:
        """Eq. 4 and Eq. 5, which both ask the decoder to remember what was asked."""
        if self.reconstructor:
            declare_parameters("reconstructor", self.reconstructor)
            again = self.reconstructor(reading, words.expand(*reading.shape, -1).flatten(0, -2))
            pyro.factor("question", self.parts.reconstructor * again.view(reading.shape))
        if self.parts.agreement:
            pyro.factor("agreement", -self.parts.agreement * reading.agreement_loss().view(reading.shape))

    def _answers_alone(self, beams: Beams, weight: Tensor) -> None:
        """log p(answer | question, scene), with the latent program summed over the beam."""
        each = SequenceDistribution(self.parser, beams.words, weight).log_prob(beams.programs)
        by_question = each.new_full(beams.places.shape, -torch.inf).masked_scatter(beams.places, each)
        pyro.factor("answer_loss", beams.scale * by_question.logsumexp(-1).sum())

    def _scene(self, batch: Batch, weight: Tensor | None) -> Scene:
        if batch.images is None and batch.objects is not None:
            return given_scene(self.domain, batch.objects)
        return self.perception(batch, weight)
