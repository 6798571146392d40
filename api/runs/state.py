"""All that a model has learned besides its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from msgspec import structs
from torch import Tensor

from cbns.inference.predictive.calibration import Calibration, HeldOut
from cbns.inference.predictive.correctness import CORRECTNESS, Correctness
from cbns.inference.predictive.earlier_confidence import EarlierCalibration
from cbns.inference.predictive.novelty import NoveltyDetector
from cbns.inference.predictive.speaker import Speaker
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
    speaker: Speaker | None = None  # among boxes
    perception_share: float | None = None  # Eq. 14's alpha, if it was tuned
    correctness: Correctness | None = CORRECTNESS  # None in runs of formats 1 to 5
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
        speaker = take("speaker")
        state = cls(
            speaker=Speaker(**speaker) if speaker else None,
            training=run.training,
            refit=run.refit,
            correctness=run.correctness,
            baselines=Baselines(**baselines) if baselines else None,
            fitted=FittedData(**fitted) if fitted else None,
            novelty=NoveltyDetector(**novelty) if novelty else None,
            perception_share=run.perception_share,
            losses=take("losses"),
            optimizer=take("optimizer"),
        )
        if not (run.calibration and held_out):
            return state
        return replace(state, calibration=state.kind_of_calibration(run.calibration, HeldOut(**held_out)))

    @property
    def kind_of_calibration(self) -> type[Calibration]:
        return Calibration if self.correctness else EarlierCalibration

    def tensors(self) -> dict[str, Tensor]:
        tuples = {
            "held_out": self.calibration and self.calibration.held_out,
            "baselines": self.baselines,
            "fitted": self.fitted,
            "familiarity": self.novelty,
            "speaker": self.speaker,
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

    def is_done(self, stage: str, component: int | None = None) -> bool:
        """By default, in every component."""
        every = range(self.training.components if self.training else 1)
        names = [stage_in(number, stage) for number in (every if component is None else [component])]
        return all(name in self.stages and self.stages[name].done for name in names)

    def stages_done(self, component: int) -> int:
        return sum(stage.done for stage in self.stages.values() if stage.component == component)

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

    def after(self, stage: Stage, progress: Progress, component: int) -> Self:
        """A refit and a calibration were of other weights, and so are dropped."""
        reached = StageProgress(stage.steps, progress.step, component)
        return replace(
            self.with_training(stages={**self.stages, stage.name: reached}),
            refit=None,
            calibration=None,
            losses={**self.losses, stage.name: progress.losses},
            optimizer={} if reached.done else progress.optimizer,
        )

    def without_need_of(self, stage: str, component: int) -> Self:
        return self.with_training(stages={**self.stages, stage: StageProgress(0, 0, component)})


def stage_in(component: int, stage: str) -> str:
    """What a run calls one component's stage."""
    return f"{stage} of component {component}" if component else stage


def stage_of_any(name: str) -> str:
    """The reverse of `stage_in`."""
    return re.sub(r" of component \d+$", "", name)
