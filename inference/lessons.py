"""Decides what a split can teach: which programs the parser gets, and what perception learns from."""

import logging
from typing import Literal

import msgspec
from jaxtyping import Int
from torch import Tensor

from cbns.domains.dataset import Question, SceneLabels, Split
from cbns.domains.usable import UsableImages
from cbns.executors.errors import InputError
from cbns.inference.fitted_data import FittedData
from cbns.inference.lexicon import Pair
from cbns.inference.posterior_predictive import PosteriorPredictive
from cbns.inference.randomness import seed_of
from cbns.inference.supervision import choose_programs
from cbns.models.vocabulary import Vocabulary

_SURE_PARSE = 0.9  # perception learns from a question without a program if the parser is this sure of it

_log = logging.getLogger("cbns")


class Supervision(msgspec.Struct, frozen=True):
    """Everything that training was given."""

    questions: int
    program_rows: tuple[int, ...]  # of the questions whose programs were learned from
    perception: Literal["scene labels", "answers"] | None
    images: int
    questions_without_image: int
    questions_unused: int  # by perception, for want of an image, labels, an answer or a sure parse
    fingerprint: str
    unaligned_programs: int = 0  # read by an empirical program prior, without their questions
    # As given, before any was left out for want of a sure parse. Formats 1 and 2 do not say.
    answers: int | None = None
    labelled_images: int | None = None

    @property
    def programs(self) -> int:
        return len(self.program_rows)

    def __repr__(self) -> str:
        seen = f"{self.perception} on {self.images:,} images" if self.perception else "nothing"
        sentences = [f"The parser learned from {self.programs:,} programs, and perception from {seen}."]
        if self.questions_unused:
            sentences.append(
                f"Perception could not use {self.questions_unused:,} of {self.questions:,} questions, of "
                f"which {self.questions_without_image:,} have a missing or broken image."
            )
        if self.unaligned_programs:
            sentences.append(
                f"As extra supervision, the program prior read {self.unaligned_programs:,} programs."
            )
        return " ".join(sentences)


class Lessons:
    def __init__(self, split: Split, programs: int | None, seed: int) -> None:
        self.split, self.domain = split, split.domain
        rows = choose_programs(split, programs, seed)
        split.check_programs()
        self.pairs = [Pair(split[row].words, program) for row in rows if (program := split[row].program)]
        self.vocabulary = Vocabulary(word for pair in self.pairs for word in pair.words)
        self.images = UsableImages(split)
        self.scenes = self._scene_labels()
        self.answered = [q for q in split if q.image in self.images and q.answer in self.domain.answers]
        used = [q for q in split if q.image in self.scenes] or self.answered
        contents = (
            [(pair.words, str(pair.program)) for pair in self.pairs],
            [(q.image, q.words, q.answer) for q in used],
            [self.images.checksums[name] for name in dict.fromkeys(q.image for q in used)],
            [
                (scene.attributes.tolist(), scene.centres is not None and scene.centres.tolist())
                for scene in self.scenes.values()
            ],
        )
        self.supervision = Supervision(
            questions=len(split),
            program_rows=tuple(rows),
            perception="scene labels" if self.scenes else "answers" if self.answered else None,
            images=len({question.image for question in used}),
            questions_without_image=sum(question.image not in self.images for question in split),
            questions_unused=len(split) - len(used),
            fingerprint=f"{seed_of(contents):x}",
            answers=len(self.answered),
            labelled_images=len(self.scenes),
        )
        self._warn()

    def parsed(
        self, predictive: PosteriorPredictive
    ) -> tuple[list[Question], Int[Tensor, "questions steps"]]:
        """The answered questions whose programs are labelled or surely parsed, and those programs."""
        programs = dict(self.pairs)
        others = [words for words in dict.fromkeys(q.words for q in self.answered) if words not in programs]
        for words, beam in zip(others, predictive.parse(others), strict=True):
            if beam[0][1] >= _SURE_PARSE and not self.vocabulary.unresolved(words):
                programs[words] = beam[0][0]
        questions = [question for question in self.answered if question.words in programs]
        if not questions:
            raise InputError(f"{self.split.source}: no question with an image and an answer could be parsed")
        return questions, self.domain.encode(programs[question.words] for question in questions)

    def fitted_data(self) -> FittedData:
        return FittedData.of(self.images, [] if self.scenes else self.answered)

    def _scene_labels(self) -> dict[str, SceneLabels]:
        return {}

    def _warn(self) -> None:
        given = self.supervision
        if given.questions_without_image:
            _log.warning(
                f"{given.questions_without_image:,} of {given.questions:,} questions have no usable image, "
                "so only the parser can learn from them. "
                f"The first: {next(iter(self.images.faults.values()))}"
            )
