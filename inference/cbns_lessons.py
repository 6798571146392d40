"""What CBNS learns from: perception takes scene labels if there are any, and otherwise answers."""

import logging

import msgspec

from cbns.domains.dataset import SceneLabels
from cbns.executors.domain import Grid
from cbns.inference.lessons import Lessons
from cbns.inference.posterior_predictive import PosteriorPredictive
from cbns.inference.stages import answered_perception_stage, labelled_perception_stage, parser_stage
from cbns.inference.training import Stage

_log = logging.getLogger("cbns")


class CBNSLessons(Lessons):
    @property
    def parts(self) -> list[str]:
        return ["parser", "perception"] if self.supervision.perception else ["parser"]

    def stage(self, part: str, steps: int | None, predictive: PosteriorPredictive) -> Stage:
        """Ask for perception's stage once the parser is trained. It may narrow what was learned from."""
        if part == "parser":
            return parser_stage(self.domain, self.vocabulary, self.pairs, steps)
        if self.scenes:
            return labelled_perception_stage(self.domain, self.images, self.scenes, steps)
        questions, programs = self.parsed(predictive)
        if unparsed := len(self.answered) - len(questions):
            _log.warning(f"Perception leaves out {unparsed:,} questions that the parser is not sure of.")
        self.answered = questions
        self.supervision = msgspec.structs.replace(
            self.supervision,
            images=len({question.image for question in questions}),
            questions_unused=len(self.split) - len(questions),
        )
        return answered_perception_stage(self.domain, self.images, questions, programs, steps)

    def _scene_labels(self) -> dict[str, SceneLabels]:
        return self.images.labels()

    def _warn(self) -> None:
        super()._warn()
        given = self.supervision
        if given.perception is None:
            _log.warning(
                "No image has a scene or an answer. Only the parser is trained, for use on gold scenes."
            )
        elif given.perception == "answers" and not isinstance(self.domain.layout, Grid):
            _log.warning(
                "No image has objects with attributes and centres. Answers alone teach a detector little."
            )
