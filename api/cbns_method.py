"""CBNS, composed from its model, its guide and the shared training and prediction."""

from collections.abc import Mapping
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from cbns import runs
from cbns.domains.batch import Batch
from cbns.domains.dataset import Split
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.random_layers import RandomLayers
from cbns.inference.cbns_lessons import CBNSLessons
from cbns.inference.cbns_predictive import CBNSPredictive
from cbns.inference.objectives import negative_elbo
from cbns.inference.training import Learner, Stage, train
from cbns.inference.user_batches import whole_batch
from cbns.layer_options import GuideChoice, PriorChoice
from cbns.method import Method
from cbns.models.backbones import load_backbone
from cbns.models.cbns_model import CBNSModel
from cbns.models.parser import Parser
from cbns.models.perception import Perception
from cbns.models.vocabulary import Vocabulary
from cbns.options import FitOptions
from cbns.stored_model import Folder


class CBNS(Method):
    """Confidence-based neural-symbolic question answering (Bao et al. 2023).

    `prior` and `guide` are for one random layer in the parser and one in perception. A dictionary with
    the keys "parser" and "perception" gives each its own. `kl_weight` multiplies their KL; below 0.001, the
    fit counts as a point estimate. `backbone` names a ResNet-18 to start perception from, such as
    "timm/resnet18.a1_in1k". `device` is by default the GPU, if there is one.
    """

    name = "cbns"
    _random_by_default = True

    def __init__(
        self,
        domain: Domain,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(domain, prior, guide, kl_weight, backbone, device)

    def batch(self, split: Split, *, observe: bool = True, gold_scenes: bool = False) -> Batch:
        """The argument of `model` and `guide`. Use `observe=True` for `SVI`, and False for `Predictive`.

        A model that has not been fitted takes its vocabulary from the first split that it is given.
        """
        self._build_for(split)
        return whole_batch(self._predictive(), split, observe, gold_scenes).to(self.device)

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int = 0,
        parser_steps: int | None = None,
        perception_steps: int | None = None,
        calibration_images: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
    ) -> "CBNS":
        """Train from the start: the parser on `programs` of the split's programs, and then perception.

        With `out`, the run is saved there as training goes. `resume` goes on from that run, or without
        `out` from where this model was interrupted, and ends with the weights of an unbroken fit.
        `calibration_images` are kept out of training, and given to `calibrate` at the end.
        """
        self._check(split)
        options = FitOptions(programs, seed, parser_steps, perception_steps, None, calibration_images)
        folder = self._open(options, out, resume, force)
        split, reserved = self._reserve(split, options)
        lessons = self._lessons(split, options)
        self._begin(lessons, options, folder, resume)

        predictive = self._predictive(seed=options.seed)
        model, guide = predictive.model, predictive.guide
        loss = partial(negative_elbo, model, guide)
        for part in lessons.parts:
            assert self._training is not None
            layer = self._training.random_layers.get(f"{part}.weight")
            if layer is None or layer.steps_done < layer.steps:
                stage = lessons.stage(part, getattr(options, f"{part}_steps"), predictive)
                self._training = replace(self._training, supervision=lessons.supervision)
                self._fitted = lessons.fitted_data()
                start = self._progress(part, layer.steps_done if layer else 0)
                checkpoint = partial(self._checkpoint, folder, stage, part == lessons.parts[-1])
                learner = Learner(model.get_submodule(part), guide.layer(part), loss)
                train(learner, stage, options.seed, start, checkpoint)
        self._calibrate_after_fit(reserved, folder)
        return self

    def _compose(self, vocabulary: Vocabulary, stored: Mapping[str, Tensor] | None) -> dict[str, nn.Module]:
        backbone = self._options.backbone
        perception = Perception(self.domain, resnet=bool(backbone))
        parser = Parser(self.domain, vocabulary)
        model = CBNSModel(self.domain, parser, perception, self._layers.densities, self._options.kl_weight)
        guide = self._guide_for(model, RandomLayers, checked=stored is not None)
        if backbone and stored is None:
            load_backbone(backbone, perception)
        return {"model": model, "guide": guide}

    def _lessons(self, split: Split, options: FitOptions) -> CBNSLessons:
        return CBNSLessons(split, options.programs, options.seed)

    def _predictive(self, draws: int = 100, seed: int = 0) -> CBNSPredictive:
        return CBNSPredictive(*self._model_and_guide(), int(draws), int(seed))

    def _require_ready(self, split: Split, gold_scenes: bool) -> None:
        self._require_finished()
        if gold_scenes and not split.scenes:
            raise InputError(f"{split.source}: the split has no scenes, so --gold-scenes cannot be used")
        if not gold_scenes and self.supervision and self.supervision.perception is None:
            raise InputError(f"{self._origin} was trained without images, so it needs --gold-scenes")

    def _note(self, training: runs.Training, stage: Stage, done: int) -> runs.Training:
        return self._note_layer(training, stage.name, stage.examples, stage.steps, done)
