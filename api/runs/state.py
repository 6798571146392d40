"""All that a model has learned besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from msgspec import structs
from torch import Tensor

from cbns.inference.predictive.calibration import Calibration, HeldOut
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.scoring.baselines import Baselines
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.svi import Progress, Stage
from cbns.runs.record import RandomLayer, Refit, Run, StageProgress, Training


@dataclass(frozen=True, eq=False)
class FitState:
    training: Training | None = None
    refit: Refit | None = None
    calibration: Calibration | None = None
    baselines: Baselines | None = None
    fitted: FittedData | None = None  # None in runs of format 1 and 2
    novelty: NoveltyDetector | None = None
    perception_share: float | None = None  # Eq. 14's alpha, if it was tuned
    losses: Mapping[str, Tensor] = field(default_factory=dict)  # by stage
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)  # of an unfinished stage

    @classmethod
    def taken_from(cls, run: Run, tensors: dict[str, Tensor]) -> Self:
        """Removes its own from `tensors`, which leaves the networks'."""

        def take(group: str) -> dict[str, Tensor]:
            start = f"{group}."
            return {
                name.removeprefix(start): tensors.pop(name)
                for name in list(tensors)
                if name.startswith(start)
            }

        held_out, baselines, fitted, novelty = map(take, ("held_out", "baselines", "fitted", "familiarity"))
        return cls(
            training=run.training,
            refit=run.refit,
            calibration=Calibration(run.calibration, HeldOut(**held_out))
            if run.calibration and held_out
            else None,
            baselines=Baselines(**baselines) if baselines else None,
            fitted=FittedData(**fitted) if fitted else None,
            novelty=NoveltyDetector(**novelty) if novelty else None,
            perception_share=run.perception_share,
            losses=take("losses"),
            optimizer=take("optimizer"),
        )

    def tensors(self) -> dict[str, Tensor]:
        tuples = {
            "held_out": self.calibration and self.calibration.held_out,
            "baselines": self.baselines,
            "fitted": self.fitted,
            "familiarity": self.novelty,
        }
        groups = {"losses": self.losses, "optimizer": self.optimizer}
        groups |= {group: named._asdict() for group, named in tuples.items() if named}
        return {
            f"{group}.{name}": tensor for group, named in groups.items() for name, tensor in named.items()
        }

    @property
    def finished(self) -> bool:
        return bool(self.training and self.training.finished)

    @property
    def stages(self) -> Mapping[str, StageProgress]:
        """Those that have begun."""
        return self.training.stages if self.training else {}

    def is_done(self, stage: str) -> bool:
        return stage in self.stages and self.stages[stage].done

    def progress_in(self, stage: str) -> Progress:
        if stage not in self.stages:
            return Progress()
        return Progress(
            self.stages[stage].steps_done, dict(self.optimizer), self.losses.get(stage, torch.zeros(0))
        )

    def with_training(self, **changes: Any) -> Self:
        assert self.training is not None
        return replace(self, training=structs.replace(self.training, **changes))

    def with_layers(self, layers: Mapping[str, RandomLayer]) -> Self:
        assert self.training is not None
        return self.with_training(random_layers=self.training.random_layers | dict(layers))

    def after(self, stage: Stage, progress: Progress) -> Self:
        """A refit and a calibration were of other weights, and so are dropped."""
        reached = StageProgress(stage.steps, progress.step)
        return replace(
            self.with_training(stages={**self.stages, stage.name: reached}),
            refit=None,
            calibration=None,
            losses={**self.losses, stage.name: progress.losses},
            optimizer={} if reached.done else progress.optimizer,
        )
