"""CBNS (Bao et al. 2023) as a Pyro model."""

import pyro
from pyro import poutine
from torch import Tensor

from cbns.domains.batch import Batch
from cbns.executors.domain import Domain
from cbns.executors.scenes import Scene
from cbns.executors.symbolic import execute
from cbns.models.parser import Parser
from cbns.models.perception import Perception, given_scene
from cbns.models.question_answering import Priors, QuestionAnswering, observe_answer
from cbns.models.sequences import SequenceDistribution


class CBNSModel(QuestionAnswering):
    def __init__(
        self, domain: Domain, parser: Parser, perception: Perception, prior: Priors, kl_weight: float
    ) -> None:
        super().__init__(domain, prior, dict.fromkeys(("parser", "perception"), kl_weight))
        self.parser, self.perception = parser, perception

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

    def _program(self, batch: Batch, weight: Tensor | None) -> Tensor:
        if batch.words is None or weight is None:
            return pyro.deterministic("program", batch.programs, 1)
        programs = SequenceDistribution(self.parser, batch.words, weight)
        with poutine.mask(mask=True if batch.labelled is None else batch.labelled):
            return pyro.sample("program", programs, obs=batch.programs)

    def _scene(self, batch: Batch, weight: Tensor | None) -> Scene:
        if batch.images is None and batch.objects is not None:
            return given_scene(self.domain, batch.objects)
        return self.perception(batch, weight)
