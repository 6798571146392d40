"""The stages of Prob-NMN and the NMN, which learn from questions, a few programs and answers. Never scenes.

Below, R = log p(x|z) + beta (log p(z) - log q(z|x)), and S stands for the labelled pairs' terms.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import msgspec
import numpy as np
import torch
from jaxtyping import Int
from pyro import poutine
from torch import Tensor, nn

from cbns.domains.augment.questions import QuestionAugmenter
from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split, rows_by_image
from cbns.domains.data.vocabulary import PAD, UNKNOWN, Vocabulary
from cbns.executors.domain import Domain
from cbns.executors.grammar import Grammar
from cbns.guides.model_guides import ProbNMNGuide
from cbns.inference.config import FitOptions, ProbNMNConfig
from cbns.inference.elbo import ScoreFunctionELBO, elbo_for
from cbns.inference.randomness import seed_of, seeded
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.minibatches import random_rows, usual_parser_steps
from cbns.inference.stages.recipes import Schedule, recipe_for
from cbns.inference.stages.supervision import choose_programs
from cbns.inference.svi import Stage
from cbns.models.parsers.transducer import WORD_DROPOUT
from cbns.models.prob_nmn import ProbNMNModel
from cbns.models.program_model import PARSER, PERCEPTION

PRIOR, CODING, MODULES, JOINT = "program-prior", "question-coding", "module-training", "joint-training"
STAGES = (CODING, MODULES, JOINT)
_WEIGHT_DECAY = 0.05
_POOL, _PARSED_AT_ONCE = 4, 128  # programs for each question, and questions
_KERNEL_GAIN = 20  # Muon's rate over Adam's

_log = logging.getLogger("cbns")


class ProbNMNData(TrainingData):
    def __init__(self, split: Split, domain: Domain, options: FitOptions, config: ProbNMNConfig) -> None:
        super().__init__(split, domain, options)
        self.config, self.recipe = config, recipe_for(domain, config.preset)
        self.augmented = config.has("augmentation")
        labelled, empirical = (
            {pair.words for pair in self.pairs},
            config.program_prior == "empirical" and options.needs_programs,
        )
        self.unlabelled = [words for words in dict.fromkeys(q.words for q in split) if words not in labelled]
        self.vocabulary = Vocabulary(word for words in (*labelled, *self.unlabelled) for word in words)
        rows = choose_programs(split, None, options.seed) if empirical else []
        self.unaligned = self.domain.encode(program for row in rows if (program := split[row].program))
        contents = (self.supervision.fingerprint, self.unlabelled, self.unaligned.numpy().tobytes())
        self.supervision = msgspec.structs.replace(
            self.supervision, unaligned_programs=len(rows), fingerprint=f"{seed_of(contents):x}"
        )
        if empirical:
            _log.warning(f"The empirical prior reads all {len(rows):,} programs, which is extra supervision.")

    def pair_batch(self, rng: np.random.Generator, schedule: Schedule, others: int) -> Batch:
        total = max(len(self.pairs), others * self.recipe.balanced)
        pairs = [self.pairs[row] for row in random_rows(rng, len(self.pairs), schedule.pairs)]
        if self.augmented:
            pairs = [self._augment(pair, rng) for pair in pairs]
        words = self.vocabulary.encode([pair.words for pair in pairs])
        if self.augmented:
            words[(torch.rand(words.shape) < WORD_DROPOUT) & (words != PAD)] = UNKNOWN
        return Batch(
            words=words, programs=self.domain.encode(p.program for p in pairs), total_questions=total
        )

    @cached_property
    def _augment(self) -> QuestionAugmenter:
        return QuestionAugmenter(self.domain, self.pairs)


def prior_stage(model: ProbNMNModel, guide: ProbNMNGuide, data: ProbNMNData) -> Stage:
    """log p(z), on programs from the grammar or on all of the data's."""
    schedule, grammar, real = data.recipe.prior_fit, Grammar(data.domain), data.unaligned

    def batches(rng: np.random.Generator) -> Batch:
        if not len(real):
            return Batch(programs=grammar.simulate(schedule.questions))
        return Batch(programs=real[rng.integers(len(real), size=schedule.questions)])

    # Real programs have more to learn in them than the grammar has.
    steps = (schedule.steps or 0) * (4 if len(real) else 1)
    return Stage(
        name=PRIOR,
        model=model.programs_alone,
        guide=guide,
        loss=elbo_for(guide),
        batches=batches,
        examples=schedule.questions,
        network=model.program_prior,
        posterior=nn.Module(),
        **_pace(data, schedule, steps),
    )


def coding_stage(model: ProbNMNModel, guide: ProbNMNGuide, data: ProbNMNData) -> Stage:
    """E_q[R] + S. With no reconstructor, a question without a program teaches nothing."""
    schedule, total = data.recipe.coding, len(data.unlabelled)
    counted = int(min(total, data.recipe.most_unlabelled * len(data.pairs)))

    def batches(rng: np.random.Generator) -> Batch:
        pairs = data.pair_batch(rng, schedule, total)
        if not (model.reconstructor and total):
            return Batch(pairs=pairs)
        rows = np.repeat(random_rows(rng, total, schedule.questions), data.config.samples)
        words = data.vocabulary.encode([data.unlabelled[row] for row in rows])
        return Batch(words=words, total_questions=counted, pairs=pairs)

    return Stage(
        name=CODING,
        model=_under_frozen_prior(model),
        guide=guide,
        loss=_score_function(model, data.config),
        batches=batches,
        examples=len(data.pairs) + counted,
        network=nn.ModuleList(_coders(model)),
        posterior=guide.layer(PARSER),
        layers={PARSER: len(data.pairs)} if data.config.guide else {},
        **_pace(data, schedule, data.options.parser_steps),
    )


def module_stage(model: ProbNMNModel, guide: ProbNMNGuide, data: ProbNMNData) -> Stage:
    """E_q[log p(a|z,i)]. The parser is fixed, so its programs come with the batch."""
    schedule, without_gamma = data.recipe.modules, 1 / model.terms.answer  # gamma belongs to joint training
    pace, groups = _pace(data, schedule, data.options.perception_steps), rows_by_image(data.answered)
    visits = pace["steps"] * schedule.questions // len(data.answered)
    pooled = cache(partial(_drawn_programs, guide, data)) if visits > _POOL else None

    @torch.no_grad()
    def batches(rng: np.random.Generator) -> Batch:
        rows = data.answer_rows(groups, schedule.questions, schedule.per_image, 1, rng)
        asked = data.answer_batch(rows).to(model.device)
        programs = (
            pooled()[rng.integers(_POOL, size=len(rows)), rows]
            if pooled
            else guide(Batch(words=asked.words))["program"]
        )
        return replace(asked, words=None, programs=programs)

    return Stage(
        name=MODULES,
        model=poutine.scale(model.given_programs, without_gamma),
        guide=poutine.scale(guide, without_gamma),
        loss=elbo_for(guide, PERCEPTION),
        batches=batches,
        examples=len(data.answered),
        network=model.perception,
        posterior=guide.layer(PERCEPTION),
        layers={PERCEPTION: len(data.answered)} if data.config.guide else {},
        **pace,
    )


@torch.no_grad()
def _drawn_programs(guide: ProbNMNGuide, data: ProbNMNData) -> Int[Tensor, "pool questions steps"]:
    """A few for each answered question. Parsing it anew at every visit would take a third of the stage."""
    drawn, device = [], guide.model.device
    with seeded(device, data.options.seed, MODULES, guide.component, "programs"):
        for start in range(0, len(data.answered), _PARSED_AT_ONCE):
            words = data.vocabulary.encode([q.words for q in data.answered[start : start + _PARSED_AT_ONCE]])
            programs = guide(Batch(words=words.repeat(_POOL, 1).to(device)))["program"]
            drawn.append(programs.unflatten(0, (_POOL, -1)))
    return torch.cat(drawn, 1)


def joint_stage(model: ProbNMNModel, guide: ProbNMNGuide, data: ProbNMNData) -> Stage:
    """E_q[R + gamma log p(a|z,i)] + S."""
    schedule, total, groups = data.recipe.joint, len(data.answered), rows_by_image(data.answered)
    # The published NMN forgets its labelled pairs here. Ours is stronger for keeping them.
    with_pairs = model.reconstructor is not None or data.recipe.aided

    def batches(rng: np.random.Generator) -> Batch:
        pairs = data.pair_batch(rng, schedule, total) if with_pairs else None
        rows = data.answer_rows(groups, schedule.questions, schedule.per_image, data.config.samples, rng)
        return replace(data.answer_batch(rows), pairs=pairs)

    return Stage(
        name=JOINT,
        model=_under_frozen_prior(model),
        guide=guide,
        loss=_score_function(model, data.config),
        batches=batches,
        examples=total,
        network=nn.ModuleList([*_coders(model), model.perception]),
        posterior=guide.layer(PARSER, PERCEPTION),
        **_pace(data, schedule, data.options.joint_steps),
    )


def _pace(data: ProbNMNData, schedule: Schedule, steps: int | None) -> dict[str, Any]:
    aided = data.recipe.aided
    return {
        "steps": steps or schedule.steps or usual_parser_steps(data.pairs),
        "learning_rate": schedule.learning_rate,
        "weight_decay": _WEIGHT_DECAY if aided else 0,
        "kernel_rate": _KERNEL_GAIN * schedule.learning_rate if aided else None,
    }


def _under_frozen_prior(model: ProbNMNModel) -> Callable[[Batch], object]:
    """At an observed program the prior's term is then a constant, which need not be computed."""
    return poutine.block(model, hide=["labelled.program"])


def _score_function(model: ProbNMNModel, config: ProbNMNConfig) -> ScoreFunctionELBO:
    average = model.get_buffer("average_reward")
    return ScoreFunctionELBO(config.baseline, config.samples, config.length_normalised, average)


def _coders(model: ProbNMNModel) -> list[nn.Module]:
    return [network for network in (model.parser, model.reconstructor) if network]
