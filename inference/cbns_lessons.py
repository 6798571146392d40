"""What CBNS learns from: perception takes scene labels if there are any, and otherwise answers."""

import logging

import msgspec

from cbns.domains.dataset import SceneLabels
from cbns.executors.domain import Grid
from cbns.executors.errors import InputError
from cbns.inference.lessons import Lessons
from cbns.inference.posterior_predictive import PosteriorPredictive
from cbns.inference.stages import answered_perception_stage, labelled_perception_stage, parser_stage
from cbns.inference.training import Stage

_SURE_PARSE = 0.9  # perception learns from a question without a program if the parser is this sure of it

_log = logging.getLogger("cbns")


class CBNSLessons(Lessons):
    @property
    def parts(self) -> list[str]:
        return ["parser", "perception"] if self.supervision.perception else ["parser"]

    def stage(self, part: str, steps: int | None, predictive: PosteriorPredictive) -> Stage:
        """Ask for perception's stage once the parser is trained. It may narrow `supervision`."""
        if part == "parser":
            return parser_stage(self.domain, self.vocabulary, self.pairs, steps)
        if self.scenes:
            return labelled_perception_stage(self.domain, self.images, self.scenes, steps)
        programs = dict(self.pairs)
        others = [words for words in dict.fromkeys(q.words for q in self.answered) if words not in programs]
        for words, beam in zip(others, predictive.parse(others), strict=True):
            if beam[0][1] >= _SURE_PARSE and not self.vocabulary.unresolved(words):
                programs[words] = beam[0][0]
        questions = [question for question in self.answered if question.words in programs]
        if not questions:
            raise InputError(f"{self.split.source}: no question with an image and an answer could be parsed")
        if unparsed := len(self.answered) - len(questions):
            _log.warning(f"Perception leaves out {unparsed:,} questions that the parser is not sure of.")
        self.supervision = msgspec.structs.replace(
            self.supervision,
            images=len({question.image for question in questions}),
            questions_unused=len(self.split) - len(questions),
        )
        encoded = self.domain.encode(programs[question.words] for question in questions)
        return answered_perception_stage(self.domain, self.images, questions, encoded, steps)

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
                "No scene has attributes and pixel_coords. Answers alone teach a detector very little."
            )
