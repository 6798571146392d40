"""Where a result came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cbns.domains.data.splits import Split
from cbns.inference.predictive.calibration import Calibration
from cbns.inference.scoring.baselines import Baselines
from cbns.inference.stages.fitted_data import FittedData
from cbns.runs.record import Run


@dataclass(frozen=True, eq=False)
class Origin:
    split: Split  # one question for each prediction
    draws: int
    seed: int
    gold_scenes: bool
    run: Run
    baselines: Baselines | None
    fitted: FittedData | None  # None in runs of format 1 and 2
    model: Callable[[], Any]  # the `Method` with the weights that it had then, whatever it has learned since
    calibration: Calibration | None = None  # the model's, even if it is for other draws or scenes
