"""What CBNS and its symbolic baselines learn from."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Int
from torch import Tensor

from cbns.domains.augment.questions import Pair
from cbns.domains.data.batch import Objects
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.domains.data.text import Words
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.config import FitOptions
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.novelty import MOST_IMAGES, NoveltyDetector
from cbns.inference.predictive.paper_scores import perceived_scenes
from cbns.inference.randomness import seed_of
from cbns.inference.stages.answers import AnsweredQuestions
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import random_rows
from cbns.inference.stages.selection import SELECTED, select_programs, why_none
from cbns.models.parts import Parts
from cbns.models.program_model import PERCEPTION

_MOST_SCENES = 4000  # whose questions teach the parser, as all are held in memory
_FEWEST_USES = 5  # of a word that is in no labelled question; a rarer one could not be learned

_log = logging.getLogger("cbns")


class CBNSData(TrainingData):
    parser_steps: int | None = None  # unless the options say; None follows the programs
    parser_rate: float | None = None  # None follows the parts

    def __init__(
        self, split: Split, domain: Domain, options: FitOptions, parts: Parts, reads_labels: bool
    ) -> None:
        """Without `reads_labels`, a scene says only where its objects are."""
        self.parts, self.reads_labels, self.augmented = parts, reads_labels, parts.augmentation
        self.pasting = parts.pasting
        super().__init__(split, domain, options)
        known = {word for pair in self.pairs if not pair.program.is_unexpressed for word in pair.words}
        # A parser meets these as unknown words, and so learns what to make of one.
        self.foreign_words = sorted(set(self.vocabulary.words) - known)
        self.vocabulary = Vocabulary(known)
        if parts.unknown_objects and self.answered and not self.scenes and options.needs_programs:
            raise InputError(f"{split.source}: the part unknown_objects needs images with scene labels")
        located = (self.scenes or self.positions).values()
        self._update(never_empty=bool(located) and all(len(scene.attributes) for scene in located))
        self.gold = self._gold_scenes()
        self.for_parser = self._for_parser()
        self._answered_questions: AnsweredQuestions | None = None
        uses = Counter(word for question in self.for_parser for word in set(question.words))
        new = self.vocabulary.unresolved(tuple(word for word, count in uses.items() if count >= _FEWEST_USES))
        self.vocabulary = Vocabulary([*self.vocabulary.words, *new], unlearned=new)
        if self.for_parser:
            contents = (self.supervision.fingerprint, [(q.image, q.words, q.answer) for q in self.for_parser])
            self._update(
                fingerprint=f"{seed_of(contents):x}",
                parser_answers=len(self.for_parser),
                parser_scenes="given" if self.gold else "perceived",
            )

    def asked_about(
        self, predictive: CBNSPredictive
    ) -> tuple[list[Question], Int[Tensor, "questions steps"]]:
        """As `parsed`. From now on, only those questions count as what perception learned from."""
        self.answered, programs = self.parsed(predictive)
        self._update(
            images=len({question.image for question in self.answered}),
            questions_unused=len(self.split) - len(self.answered),
        )
        return self.answered, programs

    def unlearned_words(self, predictive: CBNSPredictive) -> frozenset[str]:
        """Of those that no labelled question has."""
        if not self.vocabulary.unlearned:
            return frozenset()
        return self.with_scenes(predictive).unlearned(predictive, self.vocabulary.unlearned)

    def novelty_detector(self) -> NoveltyDetector | None:
        if not self.parts.familiarity:
            return None
        names = list(self.images.sizes)
        rows = random_rows(np.random.default_rng(0), len(names), MOST_IMAGES)
        return NoveltyDetector.fit(
            (self.images.pixels(names[row]) for row in rows), self.supervision.never_empty
        )

    def with_scenes(self, predictive: CBNSPredictive) -> AnsweredQuestions:
        if self._answered_questions is None:
            names = list(dict.fromkeys(question.image for question in self.for_parser))
            if self.gold:
                scenes = Objects.of(self.domain, [self.gold[name] for name in names])
            else:
                scenes = perceived_scenes(*predictive.paper_draws(PERCEPTION)[0], self.images, names)
            rows = {name: row for row, name in enumerate(names)}
            self._answered_questions = AnsweredQuestions(self.for_parser, rows, scenes)
        return self._answered_questions

    def pairs_from_answers(self, predictive: CBNSPredictive) -> list[Pair]:
        return self.with_scenes(predictive).confirmed(predictive) if self.for_parser else []

    def _pseudo_labels(self, predictive: Any, questions: Sequence[Words]) -> dict[Words, Program]:
        if not self.parts.selection:
            return super()._pseudo_labels(predictive, questions)
        choices = select_programs(predictive.model, questions, predictive.beams(questions))
        pairs = zip(questions, choices, strict=True)
        selected = {words: choice.best.program for words, choice in pairs if choice.verdict == SELECTED}
        if questions and not selected:
            _log.warning(
                f"Algorithm 1 selected no program for the {len(questions):,} unlabelled questions: "
                f"{why_none(choices)}. Give the parser more programs or more steps."
            )
        self._update(selected_programs=len(selected))
        return selected

    def _update(self, **changes: Any) -> None:
        self.supervision = msgspec.structs.replace(self.supervision, **changes)

    def _gold_scenes(self) -> dict[str, SceneLabels]:
        if self.parts.answer_loss == "off" or not self.reads_labels:
            return {}
        whole = partial(SceneLabels.is_whole, relations=bool(self.domain.relations))
        return {name: scene for name, scene in self.split.scenes.items() if whole(scene)}

    def _for_parser(self) -> list[Question]:
        """The questions whose answers teach it."""
        if self.parts.answer_loss == "off":
            return []
        labelled, wanted = {pair.words for pair in self.pairs}, self.parts.answer_loss == "labelled"
        on_gold = [q for q in self.split if q.image in self.gold and q.answer in self.domain.answers]
        self.gold = self.gold if on_gold else {}
        questions = [q for q in on_gold or self.answered if (q.words in labelled) == wanted]
        names = list(dict.fromkeys(question.image for question in questions))
        rng = np.random.default_rng(seed_of(self.options.seed, "answered scenes"))
        kept = {names[row] for row in random_rows(rng, len(names), _MOST_SCENES)}
        return [question for question in questions if question.image in kept]

    def _scene_labels(self) -> dict[str, SceneLabels]:
        return self.images.labels() if self.reads_labels else {}

    def _positions(self) -> dict[str, SceneLabels]:
        return {} if self.reads_labels else self.images.positions()

    def _warn(self) -> None:
        super()._warn()
        given = self.supervision
        if given.perception is None:
            _log.warning(
                "No image has a scene or an answer. Only the parser is trained, for use on gold scenes."
                if self.reads_labels
                else "No image has an answer. Only the parser is trained, for use on gold scenes."
            )
        elif given.perception == "answers" and not isinstance(self.domain.layout, Grid):
            needs = "attributes and centres (cbns-cl needs only centres)" if self.reads_labels else "centres"
            _log.warning(f"No image has objects with {needs}. Answers alone teach a detector little.")
