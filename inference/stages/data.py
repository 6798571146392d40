"""Decides what a split can teach: which programs the parser gets, and what perception learns from."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from cbns.domains.augment.images import Occluder
from cbns.domains.augment.questions import Pair
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, SceneLabels, Split, rows_by_image
from cbns.domains.data.text import Words
from cbns.domains.data.usable import UsableImages
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.config import FitOptions
from cbns.inference.predictive.programs import ProgramPredictive
from cbns.inference.randomness import seed_of
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.stages.minibatches import random_rows
from cbns.inference.stages.supervision import Supervision, choose_programs

_SURE_PARSE = 0.9  # perception learns from a question without a program if the parser is this sure of it

_log = logging.getLogger("cbns")


class TrainingData:
    """What `fit` hands to a method's `stages`. Only what is named here is public.

    Attributes:
        split: The questions to learn from, without those that are kept for calibration.
        answered: Those of them that have a usable image and an answer of the domain.
        vocabulary: The words that the model was built for.
        options: The arguments of `fit`. A method of one stage takes its steps from `perception_steps`.

    Example:
        ```python
        def stages(self, model, guide, data):
            yield cbns.Stage(
                name="answers",
                steps=data.options.perception_steps or 300,
                model=model,
                guide=guide,
                batches=data.answer_batches(64),
                examples=len(data.answered),
            )
        ```
    """

    augmented = False  # whether the labelled questions are reworded
    pasting = True  # as the part of that name
    rereads_pixels = True  # at each step, so that they are worth keeping in memory

    def __init__(self, split: Split, domain: Domain, options: FitOptions) -> None:
        self.split, self.domain, self.options = split, domain, options
        rows = self._program_rows(options.programs, options.seed)
        self.pairs = [Pair(split[row].words, program) for row in rows if (program := split[row].program)]
        self.vocabulary = Vocabulary(word for pair in self.pairs for word in pair.words)
        self.images = UsableImages(split, keep=self.rereads_pixels)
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

    def answer_batches(self, questions: int, per_image: int = 1) -> Callable[[np.random.Generator], Batch]:
        """Random minibatches of words, images and answers, for `Stage.batches`.

        Args:
            questions: The most in one batch.
            per_image: The most about one image, which then share its features.

        Example:
            ```python
            def stages(self, model, guide, data):
                batches, examples = data.answer_batches(64, per_image=4), len(data.answered)
                yield cbns.Stage(
                    name="all", steps=300, model=model, guide=guide, batches=batches, examples=examples
                )
            ```
        """
        rows = partial(self.answer_rows, rows_by_image(self.answered), questions, per_image, 1)
        return lambda rng: self.answer_batch(rows(rng))

    def answer_rows(
        self,
        groups: Sequence[Sequence[int]],
        questions: int,
        per_image: int,
        repeats: int,
        rng: np.random.Generator,
    ) -> list[int]:
        """`groups` are the rows of `answered`, by image. Each question comes `repeats` times in a row."""
        chosen = [groups[row] for row in random_rows(rng, len(groups), max(questions // per_image, 1))]
        return [
            group[row]
            for group in chosen
            for row in random_rows(rng, len(group), per_image)
            for _ in range(repeats)
        ]

    def answer_batch(self, rows: Sequence[int]) -> Batch:
        asked, places = [self.answered[row] for row in rows], dict[str, int]()
        image_of = [places.setdefault(question.image, len(places)) for question in asked]
        return Batch(
            words=self.vocabulary.encode([question.words for question in asked]),
            answers=torch.tensor([self.domain.answers.index(question.answer or "") for question in asked]),
            images=torch.stack([self.images.pixels(name) for name in places]),
            image_of=torch.tensor(image_of),
            total_questions=len(self.answered),
        )

    def parsed(self, predictive: ProgramPredictive) -> tuple[list[Question], Int[Tensor, "questions steps"]]:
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

    def pairs_from_answers(self, predictive: Any) -> list[Pair]:
        """For a refit, the programs that answers have taught the parser."""
        return []

    def _pseudo_labels(
        self, predictive: ProgramPredictive, questions: Sequence[Words]
    ) -> dict[Words, Program]:
        return {
            words: beam[0][0]
            for words, beam in zip(questions, predictive.parse(questions), strict=True)
            if beam[0][1] >= _SURE_PARSE and beam[0][0].well_typed and not self.vocabulary.unresolved(words)
        }

    def _program_rows(self, programs: int | None, seed: int) -> list[int]:
        if not (self.options.needs_programs or any(question.read_program for question in self.split)):
            return []
        rows = choose_programs(self.split, programs, seed)
        self.split.check_programs()
        return rows

    def occluder(self) -> Occluder:
        """Of the images whose objects are located."""
        return Occluder(self.images.pixels, self.scenes or self.positions, self.pasting)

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


class AnswerData(TrainingData):
    """Images, questions and answers. Never programs or scenes."""

    def __init__(self, split: Split, domain: Domain, options: FitOptions, method: str) -> None:
        super().__init__(split, domain, options)
        if not self.answered:
            raise InputError(f"{split.source}: {method} needs questions with an image and an answer")
        self.vocabulary = Vocabulary(word for question in self.answered for word in question.words)

    def _program_rows(self, programs: int | None, seed: int) -> list[int]:
        return []

    def _warn(self) -> None:
        if self.answered:
            super()._warn()
