"""The verbs that every method has."""

import copy
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from torch import Tensor

from cbns.domains.batch import Batch
from cbns.domains.dataset import Question, Split
from cbns.domains.images import GivenImages, ImageSource
from cbns.domains.text import question_words
from cbns.executors.errors import InputError
from cbns.inference.calibration import Calibration
from cbns.inference.posterior_predictive import BEAM_WIDTH, PosteriorPredictive
from cbns.inference.prediction import Prediction
from cbns.layer_options import GuideChoice, PriorChoice
from cbns.options import RefitOptions, require_jobs
from cbns.origin import Origin
from cbns.refitting import at_means, refitted
from cbns.results import Result
from cbns.trainable_model import TrainableModel

if TYPE_CHECKING:
    import pandas as pd

    from cbns.checks import Checks
    from cbns.evaluation import Evaluation
    from cbns.plots import Figure

_WIDEST_BEAM = 1000

_log = logging.getLogger("cbns")


class Method(TrainableModel):
    def model(self, batch: Batch) -> None:
        """The Pyro model that `fit` and `predict` run."""
        self._predictive().model(batch)

    def guide(self, batch: Batch) -> dict[str, Tensor]:
        """Its Pyro guide."""
        return self._predictive().guide(batch)

    def calibrate(self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False) -> Self:
        """Learn from held-out images how far to trust answers that have these `draws` and `gold_scenes`.

        Their confidences are then recalibrated, and their results have `answer_sets` and `selective`.
        """
        predictive = self._ready_for(split, draws, seed, gold_scenes)
        self._calibration = Calibration.fit(predictive, split, gold_scenes, self._fitted)
        return self

    def predict(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Result:
        """Answer every question from the posterior predictive. `gold_scenes` uses the data's own scenes.

        `jobs` is joblib's `n_jobs`: so many workers share a long split.
        """
        predictions = list(self.stream(split, draws=draws, seed=seed, gold_scenes=gold_scenes, jobs=jobs))
        sizes = self._predictive(draws, seed).weight_sizes(gold_scenes)
        made_by = (self._record(), self._baselines, self._fitted, self._snapshot())
        origin = Origin(split, int(draws), int(seed), gold_scenes, *made_by, calibration=self._calibration)
        return Result(self.domain, predictions, [question.answer for question in split], sizes, origin)

    def stream(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False, jobs: int = 1
    ) -> Iterator[Prediction]:
        """As `predict`, but yields each prediction and keeps none."""
        predictions = self._ready_for(split, draws, seed, gold_scenes).predict(split, gold_scenes)
        if require_jobs(jobs) != 1:
            from cbns.sharded_prediction import predict_in_shards

            predictions = predict_in_shards(self, split, draws, seed, gold_scenes, jobs)
        return map(self._recalibration(draws, gold_scenes), predictions)

    def evaluate(
        self, split: Split, *, draws: int = 100, seed: int = 0, gold_scenes: bool = False
    ) -> "Evaluation":
        """Score the answers, their confidences, the programs and the scenes, with 95% intervals."""
        from cbns.evaluation import evaluate

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        recalibrated = self._recalibration(draws, gold_scenes)
        return evaluate(predictive, split, gold_scenes, self._baselines, recalibrated)

    def ask(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> Prediction:
        """`image` is a file, a Pillow image, an RGB array, or a tensor with its channels first."""
        return _answered(*self.stream(self._asked(image, question), draws=draws, seed=seed))

    def explain(self, image: ImageSource, question: str, *, draws: int = 100, seed: int = 0) -> "Figure":
        """The answer that `ask` gives, with each step drawn over the image."""
        return self._result_of(image, question, draws, seed).explain(0)

    def _result_of(self, image: ImageSource, question: str, draws: int, seed: int) -> Result:
        result = self.predict(self._asked(image, question), draws=draws, seed=seed)
        _answered(result[0])
        return result

    def _asked(self, image: ImageSource, question: str) -> Split:
        question_words(question)
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "image"
        return Split(self.domain, name, [Question(0, question, name)], GivenImages({name: image}))

    def parse(self, question: str, *, width: int = BEAM_WIDTH, seed: int = 0) -> list[tuple[str, float]]:
        """The likeliest programs, with their posterior predictive probabilities."""
        if not 1 <= width <= _WIDEST_BEAM:
            raise InputError(f"width must be from 1 to {_WIDEST_BEAM:,}, not {width}")
        [beam] = self._predictive(seed=seed).parse([question_words(question)], width)
        return [(str(program), probability) for program, probability in beam]

    def refit(
        self,
        split: Split,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float | None = None,
        steps: int | None = None,
        examples: int | None = None,
        seed: int = 0,
    ) -> Self:
        """A new model with this one's feature networks, whose random layers are fitted from the start.

        `split` is the one that `fit` had. What is not given stays as it is. With `examples`, perception
        learns from only so many questions or labelled images, which makes NUTS affordable.
        """
        model, reserved = refitted(self, split, prior, guide, kl_weight, RefitOptions(steps, examples, seed))
        model._calibrate_after_fit(reserved, None)
        return model

    def with_mean_weights(self) -> Self:
        """A new model whose random layers are fixed at their posterior means."""
        return at_means(self)

    def layers(self) -> "pd.DataFrame":
        """Each random layer's prior and guide, the sizes of its means and its noise, and its sparsity."""
        from cbns.layer_table import layer_table

        return layer_table(self._record(), self._predictive().guide)

    def posterior_check(
        self, split: Split, *, draws: int = 200, seed: int = 0, gold_scenes: bool = False
    ) -> "Checks":
        """Set the split's answers, programs and scenes against replicates that the model makes."""
        from cbns.checks import predictive_checks

        predictive = self._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, from_prior=False)

    def prior_check(
        self, split: Split, *, draws: int = 200, seed: int = 0, gold_scenes: bool = False
    ) -> "Checks":
        """As `posterior_check`, with the random layers drawn from their priors. It needs no fit."""
        from cbns.checks import predictive_checks

        model = copy.copy(self)  # so that an unfitted model takes no vocabulary from this split
        model._build_for(split)
        predictive = model._ready_for(split, draws, seed, gold_scenes)
        return predictive_checks(predictive, split, gold_scenes, from_prior=True)

    def _require_ready(self, split: Split | None, gold_scenes: bool) -> None:
        if gold_scenes:
            raise InputError(
                f"{self._origin}: {self.name} has no symbolic scene, so it cannot use --gold-scenes"
            )
        self._require_finished()

    def _calibrate_after_fit(self, reserved: Split | None, folder: Path | None) -> None:
        if reserved and self._training and self._training.finished and not self._calibration:
            self.calibrate(reserved)
            self._keep(folder)

    def _recalibration(self, draws: int, gold_scenes: bool) -> Callable[[Prediction], Prediction]:
        if self._calibration:
            if not (misfit := self._calibration.record.misfit(draws, gold_scenes)):
                return self._calibration.recalibrated
            _log.warning(f"The confidences are not recalibrated: {misfit}.")
        return lambda prediction: prediction

    def _ready_for(self, split: Split, draws: int, seed: int, gold_scenes: bool) -> PosteriorPredictive:
        self._check(split)
        self._require_ready(split, gold_scenes)
        return self._predictive(draws, seed)


def _answered(prediction: Prediction) -> Prediction:
    if prediction.answer is None:
        raise InputError(prediction.reason)
    return prediction
