"""What Prob-NMN and the NMN learn from at each stage: questions, a few programs and answers. Never scenes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import msgspec
import numpy as np
import torch
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.augment.questions import QuestionAugmenter
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Question, Split, rows_by_image
from cbns.domains.data.vocabulary import PAD, UNKNOWN, Vocabulary
from cbns.executors.grammar import Grammar
from cbns.guides.model_guides import ProbNMNGuide
from cbns.inference.randomness import seed_of
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import random_rows, usual_parser_steps
from cbns.inference.stages.recipes import Recipe, Schedule
from cbns.inference.stages.supervision import choose_programs
from cbns.inference.svi import Learner, Stage
from cbns.models.parsers.transducer import WORD_DROPOUT
from cbns.models.prob_nmn import ProbNMNModel

PRIOR, CODING, MODULES, JOINT = "program-prior", "question-coding", "module-training", "joint-training"
STAGES = (CODING, MODULES, JOINT)
_WEIGHT_DECAY = 0.05
_KERNEL_GAIN = 20  # Muon's rate over Adam's

_log = logging.getLogger("cbns")


class ProbNMNData(TrainingData):
    def __init__(
        self, split: Split, programs: int | None, seed: int, recipe: Recipe, samples: int, empirical: bool
    ) -> None:
        super().__init__(split, programs, seed)
        self.recipe, self.samples = recipe, samples
        labelled = {pair.words for pair in self.pairs}
        self.unlabelled = [words for words in dict.fromkeys(q.words for q in split) if words not in labelled]
        self.vocabulary = Vocabulary(word for words in (*labelled, *self.unlabelled) for word in words)
        rows = choose_programs(split, None, seed) if empirical else []
        self.unaligned = self.domain.encode(program for row in rows if (program := split[row].program))
        contents = (self.supervision.fingerprint, self.unlabelled, self.unaligned.numpy().tobytes())
        self.supervision = msgspec.structs.replace(
            self.supervision, unaligned_programs=len(rows), fingerprint=f"{seed_of(contents):x}"
        )
        if empirical:
            _log.warning(f"The empirical prior reads all {len(rows):,} programs, which is extra supervision.")

    def prior_stage(self) -> Stage:
        schedule, grammar = self.recipe.prior_fit, Grammar(self.domain)

        def batch(rng: np.random.Generator) -> Batch:
            if not len(self.unaligned):
                return Batch(programs=grammar.simulate(schedule.questions))
            return Batch(programs=self.unaligned[rng.integers(len(self.unaligned), size=schedule.questions)])

        # Real programs have more to learn in them than the grammar has.
        steps = (schedule.steps or 0) * (4 if len(self.unaligned) else 1)
        return self._stage(PRIOR, schedule, steps, schedule.questions, batch)

    def coding_stage(self, steps: int | None, with_unlabelled: bool) -> Stage:
        schedule, total = self.recipe.coding, len(self.unlabelled)

        def batch(rng: np.random.Generator) -> Batch:
            pairs = self._pairs(rng, schedule, total)
            if not (with_unlabelled and total):
                return Batch(pairs=pairs)
            rows = np.repeat(random_rows(rng, total, schedule.questions), self.samples)
            words = self.vocabulary.encode([self.unlabelled[row] for row in rows])
            return Batch(words=words, total_questions=total, pairs=pairs)

        return self._stage(CODING, schedule, steps, len(self.pairs) + total, batch)

    def module_stage(self, steps: int | None) -> Stage:
        schedule = self.recipe.modules
        return self._stage(MODULES, schedule, steps, len(self.answered), partial(self._asked, schedule, 1))

    def joint_stage(self, steps: int | None, with_pairs: bool) -> Stage:
        schedule, total = self.recipe.joint, len(self.answered)

        def batch(rng: np.random.Generator) -> Batch:
            pairs = self._pairs(rng, schedule, total) if with_pairs else None
            return replace(self._asked(schedule, self.samples, rng), pairs=pairs)

        return self._stage(JOINT, schedule, steps, total, batch)

    def _stage(
        self,
        name: str,
        schedule: Schedule,
        steps: int | None,
        examples: int,
        batch: Callable[[np.random.Generator], Batch],
    ) -> Stage:
        steps = steps or schedule.steps or usual_parser_steps(self.pairs)
        optimiser = (_WEIGHT_DECAY, _KERNEL_GAIN * schedule.learning_rate) if self.recipe.aided else (0, None)
        return Stage(name, steps, examples, batch, schedule.learning_rate, *optimiser)

    def _pairs(self, rng: np.random.Generator, schedule: Schedule, others: int) -> Batch:
        total = max(len(self.pairs), others * self.recipe.balanced)
        pairs = [self.pairs[row] for row in random_rows(rng, len(self.pairs), schedule.pairs)]
        if self.recipe.aided:
            pairs = [self._augment(pair, rng) for pair in pairs]
        words = self.vocabulary.encode([pair.words for pair in pairs])
        if self.recipe.aided:
            words[(torch.rand(words.shape) < WORD_DROPOUT) & (words != PAD)] = UNKNOWN
        return Batch(
            words=words, programs=self.domain.encode(p.program for p in pairs), total_questions=total
        )

    def _asked(self, schedule: Schedule, samples: int, rng: np.random.Generator) -> Batch:
        groups = self._by_image
        chosen = [
            groups[row] for row in random_rows(rng, len(groups), schedule.questions // schedule.per_image)
        ]
        asked = [
            (image, group[row])
            for image, group in enumerate(chosen)
            for row in np.repeat(random_rows(rng, len(group), schedule.per_image), samples)
        ]
        return Batch(
            words=self.vocabulary.encode([question.words for _, question in asked]),
            answers=torch.tensor([self.domain.answers.index(question.answer or "") for _, question in asked]),
            images=torch.stack([self.images.pixels(group[0].image) for group in chosen]),
            image_of=torch.tensor([image for image, _ in asked]),
            total_questions=len(self.answered),
        )

    @cached_property
    def _augment(self) -> QuestionAugmenter:
        return QuestionAugmenter(self.domain, self.pairs)

    @cached_property
    def _by_image(self) -> Sequence[Sequence[Question]]:
        return [[self.answered[row] for row in rows] for rows in rows_by_image(self.answered)]


def learner_for(stage: str, model: ProbNMNModel, guide: ProbNMNGuide, objective: nn.Module) -> Learner:
    """With R = log p(x|z) + beta (log p(z) - log q(z|x)), and S for the labelled pairs' terms."""
    # The prior is frozen, so at an observed program its term is a constant.
    loss = partial(objective, poutine.block(model, hide=["labelled.program"]), guide)
    coders = [network for network in (model.parser, model.reconstructor) if network]

    def prior_loss(batch: Batch) -> Tensor:
        return -model.program_prior().log_prob(batch.programs).sum()

    def answer_loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            programs = guide(Batch(words=batch.words))["program"]
        given = replace(batch, words=None, programs=programs)
        with poutine.scale(scale=1 / model.terms.answer):  # gamma belongs to joint training
            return objective(poutine.block(model, hide=["program"]), guide, given)

    if stage == PRIOR:
        return Learner(model.program_prior, nn.Module(), prior_loss)
    if stage == CODING:  # E_q[R] + S
        return Learner(nn.ModuleList(coders), guide.layer("parser"), loss)
    if stage == MODULES:  # E_q[log p(a|z,i)]
        return Learner(model.perception, guide.layer("perception"), answer_loss)
    return Learner(nn.ModuleList([*coders, model.perception]), guide, loss)  # E_q[R + gamma log p(a|z,i)] + S
