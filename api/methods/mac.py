"""MAC (Hudson and Manning 2018), and the two forms of it that give a Dirichlet over answers."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Folder, Method
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import FitOptions, MACOptions, require_known
from cbns.inference.elbo import negative_elbo
from cbns.inference.predictive.mac import MACPredictive
from cbns.inference.predictive.whole_batch import modular_batch
from cbns.inference.stages.mac import STAGE, MACData, mac_recipe
from cbns.inference.stages.recipes import PRESETS, Preset
from cbns.inference.svi import Learner, Stage
from cbns.models.mac import MACModel, Output
from cbns.models.modules.mac_cell import QuestionReader, Reasoner
from cbns.models.perception.backbones import image_features
from cbns.runs.record import MethodName, StageProgress, Training

_PUBLISHED_VIEW = (224, 224)

_log = logging.getLogger("cbns")


class MAC(Method):
    """A recurrent cell that attends to the words and to the image. It has point weights and no programs."""

    name: ClassVar[MethodName] = "mac"
    _output: ClassVar[Output] = "softmax"
    _random_by_default = False
    _own: MACOptions

    def __init__(
        self,
        domain: Domain,
        *,
        preset: Preset = "default",
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(domain, None, None, 1.0, backbone, device)
        require_known("preset", preset, PRESETS)
        self._own = MACOptions(preset)
        if not isinstance(domain.layout, Grid):
            self._options = replace(
                self._options, backbone=self._options.backbone or mac_recipe(domain, preset).backbone
            )
        elif backbone:
            raise InputError("MAC on a grid reads its cells, and takes no backbone")

    @classmethod
    def load(cls, path: Folder, *, device: str | torch.device | None = None) -> Self:  # type: ignore[override]
        return cls._load(path, device)

    def batch(self, split: Split, *, observe: bool = True) -> Batch:
        """The argument of `model` and `guide`. Use `observe=True` for `SVI`, and False for `Predictive`."""
        self._build_for(split)
        return modular_batch(self._predictive(), split, observe, programs=False).to(self.device)

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int = 0,
        perception_steps: int | None = None,
        calibration_images: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
        distributed: bool = False,
    ) -> Self:
        """Train from the start, in one stage of `perception_steps`. It reads none of the `programs`."""
        self._check(split)
        if programs is not None:
            _log.warning("MAC learns from answers alone, and reads no program.")
        options = FitOptions(None, seed, None, perception_steps, None, calibration_images)
        folder = self._open(options, out, resume, force, distributed)
        split, reserved = self._reserve(split, options)
        data = self._training_data(split, options)
        self._begin(data, options, folder, resume)
        assert self._training is not None
        if not self._training.finished:
            model, guide = self._model_and_guide()
            stage = data.stage(self._own.preset, options.perception_steps, self._output == "prior-network")
            begun = self._training.stages.get(STAGE)
            learner = Learner(model, guide, partial(negative_elbo, model, guide))
            self._train(learner, stage, begun.steps_done if begun else 0, folder, True)
        self._calibrate_after_fit(reserved, folder)
        return self

    def refit(self, split: Split, **options: Any) -> NoReturn:  # type: ignore[override]
        raise InputError(f"{self._origin}: {self.name} has no random layers to refit")

    def _compose(self, vocabulary: Vocabulary, stored: Mapping[str, Tensor] | None) -> dict[str, nn.Module]:
        domain, paper = self.domain, self._own.preset == "paper"
        sizes, view = mac_recipe(domain, self._own.preset).sizes, _PUBLISHED_VIEW if paper else None
        features = image_features(domain.layout, self._options.backbone, stored, sizes.state, view)
        reader, reasoner = QuestionReader(vocabulary, sizes), Reasoner(features, len(domain.answers), sizes)
        model = MACModel(domain, reader, reasoner, self._output, paper)
        return {"model": model, "guide": self._guide_for(model, RandomLayers, checked=True)}

    def _training_data(self, split: Split, options: FitOptions) -> MACData:
        return MACData(split, options.seed)

    def _predictive(self, draws: int = 100, seed: int = 0) -> MACPredictive:
        return MACPredictive(*self._model_and_guide(), int(draws), int(seed))

    def _note(self, training: Training, stage: Stage, done: int) -> Training:
        return replace(training, stages={stage.name: StageProgress(stage.steps, done)})


class MACPU(MAC):
    """MAC as a prior network (Malinin and Gales 2018), which the CBNS paper calls predictive uncertainty."""

    name = "mac-pu"
    _output = "prior-network"


class MACEDL(MAC):
    """MAC with the evidential loss (Sensoy et al. 2018)."""

    name = "mac-edl"
    _output = "evidence"
