"""Where a result came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cbns.domains.data.images import GivenImages
from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.inference.predictive.posterior import PosteriorPredictive
from cbns.runs.record import Run
from cbns.runs.state import FitState


@dataclass(frozen=True, eq=False, kw_only=True)
class Origin:
    split: Split  # one question for each prediction
    method: str
    training_seed: int = 0
    draws: int = 0
    seed: int = 0
    gold_scenes: bool = False
    record: Run | None = None  # None for another system's predictions
    aids: Mapping[str, str | int | None] = field(default_factory=dict)  # what else the method had, in words
    state: FitState = field(default_factory=FitState)
    # Gives the `Estimator` with the weights that it had then, whatever it has learned since.
    snapshot: Callable[[], Any] | None = None

    @property
    def run(self) -> Run:
        if self.record is None:
            raise InputError(
                f"this needs a result of a cbns model, and these predictions are {self.method}'s"
            )
        return self.record

    def model(self) -> Any:
        if self.snapshot is None:
            raise InputError(
                f"this needs the model, which a saved or copied result of {self.run.method} has left behind; "
                "predict again"
            )
        return self.snapshot()

    def predictive(self) -> PosteriorPredictive:
        return self.model()._predictive(self.draws, self.seed)

    def detached(self) -> Self:
        """Without the model, the images and the programs, so that it can travel."""
        split = Split(
            self.split.domain, self.split.source, self.split.with_programs([]).questions, GivenImages({})
        )
        return replace(self, split=split, snapshot=None)
