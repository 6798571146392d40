"""CBNS (Bao et al. 2023) as a Pyro model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
from pyro import poutine
from torch import Tensor

from cbns.domains.data.batch import Batch
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.interpreter import Execution, execute
from cbns.executors.scenes import Scene
from cbns.models.bayesian import IMAGES
from cbns.models.parsers.reconstructors import Reconstructor, StateReconstructor
from cbns.models.parsers.sequences import SequenceDistribution
from cbns.models.parsers.transducer import SequenceNetwork
from cbns.models.parts import Parts
from cbns.models.perception.boxes import BoxNetwork
from cbns.models.perception.framing import Framing
from cbns.models.perception.scenes import SceneNetwork, given_scene
from cbns.models.perception.screen import BoxSlots, Screen
from cbns.models.perception.slots import Slots
from cbns.models.program_model import PARSER, PERCEPTION, ProgramModel, observe_answer

_SHARED = ("checker", "framing", "screen")  # by all the components of a mixture

Executor = Callable[[Domain, Tensor, Scene, Tensor | None], Execution]


class CBNSModel(ProgramModel):
    perception: SceneNetwork | BoxNetwork
    aids = (*ProgramModel.aids, *_SHARED)

    def __init__(
        self,
        parser: SequenceNetwork,
        perception: SceneNetwork | BoxNetwork,
        vocabulary: Vocabulary,
        parts: Parts,
    ) -> None:
        super().__init__(perception.domain, vocabulary)
        self.parser, self.perception, self.parts = parser, perception, parts
        self.reconstructor: StateReconstructor | None = None  # of Eq. 4
        self.checker: Reconstructor | None = None  # which reads nothing but a program's tokens
        self.framing: Framing | None = None
        self.screen: Screen | None = None  # of a pretrained detector's proposals

    def forward(
        self, batch: Batch, executor: Executor = execute, scene: Scene | None = None
    ) -> SequenceDistribution | None:
        """p(w) p(program | question, w) p(v) p(scene | image, v) p(answer | program, scene).

        It gives p(program | question, w), on which the parser's further losses build. A `scene` that
        an earlier call drew of the same images is not drawn again.
        """
        parses, program = None, batch.programs
        if batch.words is not None:
            parser, weight = self.draw(PARSER)
            parses = SequenceDistribution(parser, batch.words, weight)
        if batch.questions:
            questions = self.questions(batch)
        if parses and batch.questions:
            with questions, poutine.mask(mask=True if batch.labelled is None else batch.labelled):
                program = pyro.sample("program", parses, obs=batch.programs)
        if batch.scenes and scene is None:
            scene = self._scene(batch)
        if program is not None and scene is not None:
            with questions:
                observe_answer(executor(self.domain, program, scene, batch.image_of), batch.answers)
        return parses

    def _scene(self, batch: Batch) -> Scene:
        images = self.plate(IMAGES, batch.scenes, batch.total_images)
        if batch.images is None and batch.objects is not None:
            with images:
                return self._read_somehow(given_scene(self.domain, batch.objects), batch)
        perception, weight = self.draw(PERCEPTION)
        with images:
            if batch.features is None:
                batch = replace(batch, features=self._slots(perception, batch))
            return self._read_somehow(perception(batch, weight), batch)

    def _read_somehow(self, scene: Scene, batch: Batch) -> Scene:
        """Training takes vague words by the letter."""
        if not self.parts.readings or batch.answers is not None or not batch.questions:
            return scene
        slots = scene.exists.shape[-1]  # the gold scenes of a batch have only as many as they need
        middle = scene.exists.new_zeros(*scene.exists.shape[:-1], max(self.domain.layout.slots, slots))
        noise = dist.Normal(middle, 1).to_event(1)
        return replace(scene, salience=pyro.sample("salience", noise)[..., :slots])

    def features(self, batch: Batch) -> Slots | BoxSlots:
        return self._slots(self.perception, batch)

    def _slots(self, perception: Any, batch: Batch) -> Slots | BoxSlots:
        if self.screen is not None:
            return self.screen.slots(batch)
        if self.framing is None or batch.sizes is None or batch.objects is not None:
            return perception.slots(batch)
        return self.framing.slots(perception.slots, batch)

    def copies(self, counts: Mapping[str, int]) -> Mapping[str, int]:
        return {name: 1 for name in _SHARED if getattr(self, name)} | dict(counts)

    def given_programs(self, batch: Batch) -> None:
        self(replace(batch, words=None))
