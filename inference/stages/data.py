"""Decides what a split can teach: which programs the parser gets, and what perception learns from."""

import logging
from collections.abc import Sequence
from typing import Literal

import msgspec
from jaxtyping import Int
from torch import Tensor

from cbns.domains.augment.lexicon import Pair
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.domains.data.text import Words
from cbns.domains.data.usable import UsableImages
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.randomness import seed_of
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.stages.supervision import choose_programs

_SURE_PARSE = 0.9  # perception learns from a question without a program if the parser is this sure of it

_log = logging.getLogger("cbns")


class Supervision(msgspec.Struct, frozen=True):
    """Everything that training was given."""

    questions: int
    program_rows: tuple[int, ...]  # of the questions whose programs were learned from
    perception: Literal["scene labels", "answers", "positions and answers"] | None
    images: int
    questions_without_image: int
    questions_unused: int  # by perception, for want of an image, labels, an answer or a sure parse
    fingerprint: str
    unaligned_programs: int = 0  # read by an empirical program prior, without their questions
    # As given, before any was left out for want of a sure parse. Formats 1 and 2 do not say.
    answers: int | None = None
    labelled_images: int | None = None
    selected_programs: int | None = None  # by Algorithm 1, among the distinct questions without a label
    parser_answers: int = 0  # the questions whose answers the parser could learn from
    parser_scenes: Literal["given", "perceived"] | None = None  # on which it checked those answers

    @property
    def programs(self) -> int:
        return len(self.program_rows)

    def __repr__(self) -> str:
        seen = f"{self.perception} on {self.images:,} images" if self.perception else "nothing"
        sentences = [f"The parser learned from {self.programs:,} programs, and perception from {seen}."]
        if not self.programs:
            sentences = [f"It learned from {seen}, and from no program."]
        if self.selected_programs is not None:
            sentences.append(f"Algorithm 1 selected {self.selected_programs:,} more programs for perception.")
        if self.parser_answers:
            sentences.append(
                f"The parser also had the answers to {self.parser_answers:,} questions, "
                f"on {self.parser_scenes} scenes."
            )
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


class TrainingData:
    def __init__(self, split: Split, programs: int | None, seed: int) -> None:
        self.split, self.domain = split, split.domain
        rows = self._program_rows(programs, seed)
        self.pairs = [Pair(split[row].words, program) for row in rows if (program := split[row].program)]
        self.vocabulary = Vocabulary(word for pair in self.pairs for word in pair.words)
        self.images = UsableImages(split)
        self.scenes = self._scene_labels()
        self.answered = [q for q in split if q.image in self.images and q.answer in self.domain.answers]
        self.positions = self._positions() if self.answered else {}
        if located := [question for question in self.answered if question.image in self.positions]:
            self.answered = located
        else:
            self.positions = {}
        self._parsed: tuple[list[Question], Tensor] | None = None
        from_answers: Literal["positions and answers", "answers"] = (
            "positions and answers" if self.positions else "answers"
        )
        used = [q for q in split if q.image in self.scenes] or self.answered
        contents = (
            [(pair.words, str(pair.program)) for pair in self.pairs],
            [(q.image, q.words, q.answer) for q in used],
            [self.images.checksums[name] for name in dict.fromkeys(q.image for q in used)],
            [
                (scene.attributes.tolist(), scene.centres is not None and scene.centres.tolist())
                for scene in (self.scenes or self.positions).values()
            ],
        )
        self.supervision = Supervision(
            questions=len(split),
            program_rows=tuple(rows),
            perception="scene labels" if self.scenes else from_answers if self.answered else None,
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
        if self._parsed is None:
            programs = dict(self.pairs)
            others = [
                words for words in dict.fromkeys(q.words for q in self.answered) if words not in programs
            ]
            programs |= self._pseudo_labels(predictive, others)
            questions = [question for question in self.answered if question.words in programs]
            if not questions:
                raise InputError(
                    f"{self.split.source}: no question with an image and an answer could be parsed"
                )
            if unparsed := len(self.answered) - len(questions):
                _log.warning(f"Perception leaves out {unparsed:,} questions that the parser is not sure of.")
            self._parsed = questions, self.domain.encode(programs[question.words] for question in questions)
        return self._parsed

    def _pseudo_labels(
        self, predictive: PosteriorPredictive, questions: Sequence[Words]
    ) -> dict[Words, Program]:
        return {
            words: beam[0][0]
            for words, beam in zip(questions, predictive.parse(questions), strict=True)
            if beam[0][1] >= _SURE_PARSE and beam[0][0].well_typed and not self.vocabulary.unresolved(words)
        }

    def _program_rows(self, programs: int | None, seed: int) -> list[int]:
        rows = choose_programs(self.split, programs, seed)
        self.split.check_programs()
        return rows

    def fitted_data(self) -> FittedData:
        return FittedData.of(self.images, [] if self.scenes else self.answered)

    def _scene_labels(self) -> dict[str, SceneLabels]:
        return {}

    def _positions(self) -> dict[str, SceneLabels]:
        return {}

    def _warn(self) -> None:
        given = self.supervision
        if given.questions_without_image:
            _log.warning(
                f"{given.questions_without_image:,} of {given.questions:,} questions have no usable image, "
                "so only the parser can learn from them. "
                f"The first: {next(iter(self.images.faults.values()))}"
            )
