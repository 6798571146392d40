"""MAC's answers. It has point weights and no program, so one pass gives their whole distribution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from pyro import poutine

from cbns.domains.data.text import Words
from cbns.executors.errors import InputError
from cbns.executors.programs import Program
from cbns.inference.predictive.batches import QuestionBatch
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.inference.predictive.prediction import Prediction
from cbns.inference.predictive.reasons import Reasons
from cbns.inference.randomness import seed_of, stratified
from cbns.models.bayesian import PARTS
from cbns.models.mac import MACModel
from cbns.models.parsers.sequences import pick_category

_NO_REASONS = Reasons(Program(), (), ())
_QUESTIONS_AT_ONCE = 64


class MACPredictive(PosteriorPredictive[MACModel]):
    def _no_programs(self, *arguments: object, **options: object) -> NoReturn:
        raise InputError("MAC has no programs and no scenes, and this needs them")

    parse = parses = outcomes = simulate = _no_programs

    @property
    def runs_at_once(self) -> int:
        return _QUESTIONS_AT_ONCE * 100

    def _programs_alone(self, questions: Sequence[Words]) -> list[Program]:
        return [Program()] * len(questions)

    @torch.no_grad()
    def _answered(self, evidence: QuestionBatch) -> list[Prediction]:
        batch = replace(
            self._batch(evidence), weights={part: self.guide.sample(part, 1)[0] for part in PARTS}
        )
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            result = poutine.trace(self.model).get_trace(batch).nodes["result"]["value"].double().cpu()
        predictions, kind = [], np.min_scalar_type(result.shape[-1])
        for question, own in zip(evidence.usable, result, strict=True):
            noise = torch.from_numpy(stratified(seed_of(self.seed, question.words), (self.draws,)))
            draws, counts = pick_category(own, noise).numpy().astype(kind), own.numpy() * self.draws
            predictions.append(self._prediction(question, draws, counts, int(own.argmax()), _NO_REASONS))
        return predictions
