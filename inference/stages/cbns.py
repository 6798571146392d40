"""What CBNS and its symbolic baselines learn from, stage by stage."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Int
from torch import Tensor

from cbns.domains.data.batch import Batch, Objects
from cbns.domains.data.splits import Question, SceneLabels, Split
from cbns.domains.data.text import Words
from cbns.domains.data.vocabulary import Vocabulary
from cbns.executors.domain import END, Grid
from cbns.executors.programs import Program
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.novelty import MOST_IMAGES, NoveltyDetector
from cbns.inference.predictive.paper_decision import perceived_scenes
from cbns.inference.randomness import seed_of
from cbns.inference.stages import minibatches as stages
from cbns.inference.stages.answers import AnsweredQuestions, beams_for
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.selection import SELECTED, select_programs, why_none
from cbns.inference.svi import Stage
from cbns.models.parts import Parts

PARSER, CURRICULUM, PERCEPTION, ANSWERS = "parser", "curriculum", "perception", "answer-loss"
REINFORCE_QUESTIONS = 64
_BEAM_QUESTIONS = 48
_MOST_SCENES = 4000  # whose questions teach the parser, as all are held in memory
_FEWEST_USES = 5  # of a word that is in no labelled question; a rarer one could not be learned
_PROBED, _SURE = 512, 0.95
_STEPS_BEFORE_ANSWERS = 1000  # the answers finish what more steps would
_LONGEST_HOT_PARSER = 2000  # steps
_STEPS_FOR_DOUBT = 4000  # if the parser were unsure of every question

_log = logging.getLogger("cbns")


class CBNSData(TrainingData):
    def __init__(
        self,
        split: Split,
        programs: int | None,
        seed: int,
        parts: Parts = Parts(),  # noqa: B008
        reads_labels: bool = True,
    ) -> None:
        """Without `reads_labels`, a scene says only where its objects are."""
        self.parts, self.reads_labels, self.seed = parts, reads_labels, seed
        super().__init__(split, programs, seed)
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

    @property
    def stages(self) -> list[str]:
        sees = bool(self.supervision.perception)
        wanted = {
            PARSER: True,
            CURRICULUM: sees and self.parts.curriculum and not self.scenes,
            PERCEPTION: sees,
            ANSWERS: bool(self.for_parser),
        }
        return [name for name, runs in wanted.items() if runs]

    def stage(self, name: str, steps: int | None, predictive: CBNSPredictive) -> Stage:
        """Ask for each once those before it are done. Perception's may narrow what was learned from."""
        if name == PARSER:
            if self.for_parser and self.parts.answer_loss != "labelled" and not self.parts.published_size:
                steps = steps or min(stages.usual_parser_steps(self.pairs), _STEPS_BEFORE_ANSWERS)
            return stages.parser_stage(self.domain, self.vocabulary, self.pairs, steps, self.parts)
        if self.scenes:
            return stages.labelled_perception_stage(
                self.domain, self.images, self.scenes, steps, self.parts.rough_images
            )
        questions, programs = self.parsed(predictive)
        self.answered = questions
        self._update(
            images=len({question.image for question in questions}),
            questions_unused=len(self.split) - len(questions),
        )
        if name == CURRICULUM:
            easy = self._easy(questions, programs)
            questions, programs = [questions[row] for row in easy], programs[easy]
        if self.positions:
            stage = stages.located_perception_stage(
                self.domain, self.images, self.positions, questions, programs, steps
            )
        else:
            stage = stages.answered_perception_stage(self.domain, self.images, questions, programs, steps)
        return stage if name == PERCEPTION else replace(stage, name=name, steps=math.ceil(stage.steps / 5))

    def usual_answer_steps(self, predictive: CBNSPredictive, parser_steps: int) -> int:
        """The more of the questions that the parser is unsure of, the more steps. It may be 0."""
        if self.parts.published_size or self.parts.answer_loss == "labelled":
            return math.ceil(parser_steps / (1 if self.parts.answer_loss == "reinforce" else 10))
        distinct = list(dict.fromkeys(question.words for question in self.for_parser))
        probed = [
            distinct[row] for row in stages.random_rows(np.random.default_rng(0), len(distinct), _PROBED)
        ]
        unsure = [beam[0][1] < _SURE for beam in predictive.parse(probed, 1)]
        doubt = np.logical_or(unsure, [bool(self.vocabulary.unlearned & set(own)) for own in probed]).mean()
        return min(math.ceil(_STEPS_FOR_DOUBT * doubt), math.ceil(parser_steps / 2))

    def answer_stage(self, steps: int, predictive: CBNSPredictive, samples: int, parser_steps: int) -> Stage:
        """With REINFORCE, each question comes `samples` times, and the labelled ones are in `pairs`."""
        model, answered = predictive.model, self._with_scenes(predictive)
        labelled = stages.parser_stage(self.domain, self.vocabulary, self.pairs, steps, self.parts)

        def summed(rng: np.random.Generator) -> Batch:
            pairs, asked = labelled.batch(rng), answered.batch(model, rng, _BEAM_QUESTIONS)
            scale = len(self.pairs) / pairs.questions  # an answer weighs as much as a program beside it
            return replace(
                pairs, beams=beams_for(model, predictive.guide, asked.to(predictive.device), scale)
            )

        def rewarded(rng: np.random.Generator) -> Batch:
            pairs = labelled.batch(rng)
            # The published NS-VQA forgets its labelled pairs here. Ours is stronger for keeping them.
            pairs = pairs if self.parts.augmentation else Batch(words=pairs.words[:0])  # type: ignore[index]
            return replace(answered.batch(model, rng, REINFORCE_QUESTIONS // samples, samples), pairs=pairs)

        reinforce = self.parts.answer_loss == "reinforce"
        rate = labelled.learning_rate * (0.4 if not reinforce else 0.2 if self.parts.augmentation else 0.02)
        # A parser that has been cooled for long would lose at that rate what a short stage cannot win back.
        rate *= 1 if self.parts.published_size else min(_LONGEST_HOT_PARSER / parser_steps, 1)
        return replace(labelled, name=ANSWERS, batch=rewarded if reinforce else summed, learning_rate=rate)

    def unlearned_words(self, predictive: CBNSPredictive) -> frozenset[str]:
        """Of those that no labelled question has."""
        if not self.vocabulary.unlearned:
            return frozenset()
        return self._with_scenes(predictive).unlearned(predictive, self.vocabulary.unlearned)

    def familiarity(self) -> NoveltyDetector | None:
        if not self.parts.familiarity:
            return None
        names, scenes = list(self.images.sizes), (self.scenes or self.positions).values()
        rows = stages.random_rows(np.random.default_rng(0), len(names), MOST_IMAGES)
        never_empty = bool(scenes) and all(len(scene.attributes) for scene in scenes)
        return NoveltyDetector.fit((self.images.pixels(names[row]) for row in rows), never_empty)

    def _with_scenes(self, predictive: CBNSPredictive) -> AnsweredQuestions:
        if self._answered_questions is None:
            names = list(dict.fromkeys(question.image for question in self.for_parser))
            if self.gold:
                scenes = Objects.of(self.domain, [self.gold[name] for name in names])
            else:
                weights = predictive.paper_weights(PERCEPTION)
                scenes = perceived_scenes(predictive.model, weights, self.images, names)
            rows = {name: row for row, name in enumerate(names)}
            self._answered_questions = AnsweredQuestions(self.for_parser, rows, scenes)
        return self._answered_questions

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

    def _easy(self, questions: Sequence[Question], programs: Int[Tensor, "questions steps"]) -> list[int]:
        """The shorter half of the programs on the emptier half of the scenes."""
        objects = np.array(
            [len(self.positions[q.image].attributes) if self.positions else 0 for q in questions]
        )
        lengths, few = (programs != END).sum(-1).numpy(), objects <= np.median(objects)
        return np.flatnonzero(few & (lengths <= np.median(lengths[few]))).tolist()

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
        rng = np.random.default_rng(seed_of(self.seed, "answered scenes"))
        kept = {names[row] for row in stages.random_rows(rng, len(names), _MOST_SCENES)}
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
