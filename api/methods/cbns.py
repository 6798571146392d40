"""What CBNS and its symbolic baselines share: the model, the guide and their stages of training."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.domains.data.splits import Split
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Folder, Method
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.guides.model_guides import RandomLayers
from cbns.inference.config import FitOptions, SymbolicOptions, require_known, require_same
from cbns.inference.elbo import Baseline, ScoreFunctionELBO, negative_elbo
from cbns.inference.layer_choices import GuideChoice, PriorChoice
from cbns.inference.predictive.cbns import CBNSPredictive
from cbns.inference.predictive.paper_scores import EVEN_SHARE
from cbns.inference.predictive.whole_batch import whole_batch
from cbns.inference.stages.answers import reinforce_loss
from cbns.inference.stages.cbns import ANSWERS, CURRICULUM, PARSER, PERCEPTION, CBNSData
from cbns.inference.stages.recipes import PRESETS, Preset
from cbns.inference.stages.share_tuning import tune_share
from cbns.inference.svi import Learner, Stage
from cbns.models.cbns import CBNSModel
from cbns.models.parsers.parser import PaperParser, Parser
from cbns.models.parsers.reconstructors import StateReconstructor
from cbns.models.parsers.transducer import Sizes
from cbns.models.parts import LEAST_RIVAL, PAPER, Parts
from cbns.models.perception.backbones import load_backbone
from cbns.models.perception.scenes import Perception
from cbns.runs.record import Run, StageProgress, Training

if TYPE_CHECKING:
    import pandas as pd

_PUBLISHED = Sizes(embedding=300, encoder=256, decoder=512, head=512, encoder_layers=2, dropout=0)
# The baseline, and the programs that are drawn for each question.
_REINFORCE: dict[Preset, tuple[Baseline, int]] = {
    "default": ("leave-one-out", 4),
    "paper": ("moving-average", 1),
}

_log = logging.getLogger("cbns")


class SymbolicMethod(Method):
    _presets: ClassVar[dict[Preset, Parts]]
    _reads_labels: ClassVar[bool] = True  # of attributes and relations
    _own: SymbolicOptions

    def __init__(
        self,
        domain: Domain,
        *,
        preset: Preset = "default",
        parts: Mapping[str, Any] | Parts | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        """`parts` changes the `preset`'s, as in `parts={"agreement": False, "beam": 5}`.

        `prior` and `guide` are for one random layer in the parser and one in perception. A dictionary with
        the keys "parser" and "perception" gives each its own. `kl_weight` multiplies their KL; below 0.001,
        the fit counts as a point estimate. `backbone` names a ResNet-18 to start perception from, such as
        "timm/resnet18.a1_in1k". `device` is by default the GPU, if there is one.
        """
        super().__init__(domain, prior, guide, kl_weight, backbone, device)
        require_known("preset", preset, PRESETS)
        self._own, self._parts_given = (
            SymbolicOptions(preset, self._presets[preset].changed(parts)),
            bool(parts),
        )
        self._augments = self.parts.augmentation

    @property
    def parts(self) -> Parts:
        return self._own.parts

    def batch(self, split: Split, *, observe: bool = True, gold_scenes: bool = False) -> Batch:
        """The argument of `model` and `guide`. Use `observe=True` for `SVI`, and False for `Predictive`.

        A model that has not been fitted takes its vocabulary from the first split that it is given.
        """
        self._build_for(split)
        return whole_batch(self._predictive(), split, observe, gold_scenes, self._reads_labels).to(
            self.device
        )

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int = 0,
        parser_steps: int | None = None,
        perception_steps: int | None = None,
        joint_steps: int | None = None,
        calibration_images: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
        distributed: bool = False,
    ) -> Self:
        """Train from the start: the parser on `programs` of the split's programs, then perception, and then
        for `joint_steps` the parser on programs and answers together.

        With `out`, the run is saved there as training goes. `resume` goes on from that run, or without
        `out` from where this model was interrupted, and ends with the weights of an unbroken fit.
        `calibration_images` are kept out of training, and given to `calibrate` at the end.
        With `distributed`, the processes that torchrun started share the work. Each makes the same call.
        """
        self._check(split)
        options = FitOptions(programs, seed, parser_steps, perception_steps, joint_steps, calibration_images)
        folder = self._open(options, out, resume, force, distributed)
        split, reserved = self._reserve(split, options)
        data = self._training_data(split, options)
        self._begin(data, options, folder, resume)
        if joint_steps and ANSWERS not in data.stages:
            _log.warning(f"joint_steps has no effect, as no answer teaches this {self.name}'s parser.")
        for name in data.stages:
            self._run_stage(name, data, options, folder)
        assert self._training is not None
        if not self._training.finished:
            predictive = self._predictive(seed=options.seed)
            predictive.model.parser.vocabulary.unlearned = data.unlearned_words(predictive)
            if data.supervision.perception:
                self._perception_share = tune_share(predictive, reserved or split)
                self._familiarity = data.familiarity()
            self._training = replace(self._training, finished=True)
            self._keep(folder)
        self._calibrate_after_fit(reserved, folder)
        return self

    def select_programs(self, split: Split, *, count: int | None = None, seed: int = 0) -> "pd.DataFrame":
        """Algorithm 1. For each question: its best program, the scores, and whether it is selected."""
        from cbns.analysis.program_tables import selection_table

        return selection_table(self._parser_for(split, seed), split, count)

    def suggest(self, split: Split, *, count: int = 10, seed: int = 0) -> "pd.DataFrame":
        """The questions that would teach the parser most if they were given a program next."""
        from cbns.analysis.program_tables import suggestion_table

        predictive, taught = self._parser_for(split, seed), set()
        if self._training:
            reserve = self._training.options.calibration_images
            fitted = split if not reserve or reserve >= len({q.image for q in split}) else None
            given, fitted = (
                self._training.supervision,
                fitted or self._reserve(split, self._training.options)[0],
            )
            if len(fitted) == given.questions:
                taught = {fitted[row].words for row in given.program_rows if fitted[row].read_program}
        return suggestion_table(predictive, split, count, taught)

    def _parser_for(self, split: Split, seed: int) -> CBNSPredictive:
        self._check(split)
        self._require_finished()
        return self._predictive(seed=seed)

    def _run_stage(self, name: str, data: CBNSData, options: FitOptions, folder: Path | None) -> None:
        training, predictive = self._training, self._predictive(seed=options.seed)
        assert training is not None
        begun = training.random_layers.get(f"{name}.weight") or training.stages.get(name)
        if training.finished or (begun and begun.steps_done == begun.steps):
            return
        if name == ANSWERS:
            before = training.random_layers["parser.weight"].steps
            if not (
                steps := begun.steps
                if begun
                else options.joint_steps or data.usual_answer_steps(predictive, before)
            ):
                return
            stage = data.answer_stage(steps, predictive, _REINFORCE[self._own.preset][1], before)
        else:
            stage = data.stage(
                name, options.parser_steps if name == PARSER else options.perception_steps, predictive
            )
            self._training = replace(training, supervision=data.supervision)
            self._fitted = data.fitted_data()
        self._train(self._learner(stage), stage, begun.steps_done if begun else 0, folder, False)

    def _learner(self, stage: Stage) -> Learner:
        model, guide = self._model_and_guide()
        loss = partial(negative_elbo, model, guide)
        if stage.name in (CURRICULUM, PERCEPTION):
            return Learner(model.perception, guide.layer("perception"), loss)

        def rewarded(batch: Batch) -> Tensor:
            objective = cast(ScoreFunctionELBO, self._networks["objective"])
            return loss(batch.pairs) + reinforce_loss(model, guide, objective, batch, stage.examples)

        networks = nn.ModuleList(network for network in (model.parser, model.reconstructor) if network)
        reinforced = stage.name == ANSWERS and self.parts.answer_loss == "reinforce"
        return Learner(networks, guide.layer("parser"), rewarded if reinforced else loss)

    def _compose(self, vocabulary: Vocabulary, stored: Mapping[str, Tensor] | None) -> dict[str, nn.Module]:
        domain, backbone, parts, paper = (
            self.domain,
            self._options.backbone,
            self.parts,
            self._own.preset == "paper",
        )
        sizes = _PUBLISHED if parts.published_size else Sizes()
        perception = Perception(domain, resnet=bool(backbone), from_answers=not self._reads_labels)
        parser = (PaperParser if paper else Parser)(domain, vocabulary, sizes, parts.grammar)
        model = CBNSModel(domain, parser, perception, self._layers.densities, self._options.kl_weight, parts)
        networks = {"model": model, "guide": self._guide_for(model, RandomLayers, checked=stored is not None)}
        # Built last, so that one seed starts the parser alike with and without it.
        model.reconstructor = StateReconstructor(len(vocabulary), sizes) if parts.reconstructor else None
        if backbone and stored is None:
            load_backbone(backbone, perception)
        if parts.answer_loss == "reinforce":
            networks["objective"] = ScoreFunctionELBO(*_REINFORCE[self._own.preset], length_normalised=False)
        return networks

    def _take_up(self, folder: Path, run: Run, unused: set[str]) -> None:
        """A run of an earlier format keeps the parts that were then the default."""
        stored = run.symbolic or SymbolicOptions()
        if stored == SymbolicOptions() and not self._parts_given:
            self._own = replace(self._own, parts=stored.parts)
        require_same(folder, stored, self._own, ["parts"])
        require_same(folder, stored.parts, self.parts)

    def _training_data(self, split: Split, options: FitOptions) -> CBNSData:
        return CBNSData(split, options.programs, options.seed, self.parts, self._reads_labels)

    def _predictive(self, draws: int = 100, seed: int = 0) -> CBNSPredictive:
        share = EVEN_SHARE if self._perception_share is None else self._perception_share
        own = (*self._model_and_guide(), int(draws), int(seed), share, self._familiarity)
        return CBNSPredictive(
            *own, imaginary_draws=self.parts.imaginary_draws, least_p_valid=self.parts.least_p_valid
        )

    def _require_ready(self, split: Split | None, gold_scenes: bool) -> None:
        self._require_finished()
        if gold_scenes and split and not split.scenes:
            raise InputError(f"{split.source}: the split has no scenes, so --gold-scenes cannot be used")
        if not gold_scenes and self.supervision and self.supervision.perception is None:
            raise InputError(f"{self._origin} was trained without images, so it needs --gold-scenes")

    def _note(self, training: Training, stage: Stage, done: int) -> Training:
        if stage.name in (PARSER, PERCEPTION):
            return self._note_layer(training, stage.name, stage.examples, stage.steps, done)
        return replace(training, stages=training.stages | {stage.name: StageProgress(stage.steps, done)})


SHIPPED = Path(__file__).parents[1] / "shipped"
_PLAIN = replace(
    PAPER,
    reconstructor=0.0,
    agreement=0.0,
    answer_loss="off",
    beam=1,
    calibrated_ranking=False,
    selection=0.0,
    curriculum=False,
    concept_confidence=False,
)


class CBNS(SymbolicMethod):
    """Confidence-based neural-symbolic question answering. Perception takes scene labels if there are any."""

    name = "cbns"
    _random_by_default = True
    _presets = {"default": Parts(answer_loss="all"), "paper": PAPER}  # noqa: RUF012

    @classmethod
    def pretrained(cls, *, device: str | torch.device | None = None) -> Self:
        """The shipped model, for CLEVR's images and for those of `generate("clevr")`."""
        model = cls.load(SHIPPED, device=device)
        model._origin = "the shipped model"
        return model


class CBNSCL(SymbolicMethod):
    """CBNS with the concept learner, which is given objects' centres and answers, and no other label."""

    name = "cbns-cl"
    _random_by_default, _reads_labels = True, False
    _presets = {  # noqa: RUF012
        "default": Parts(answer_loss="all", agreement=0.01, selection=0.95, least_rival=LEAST_RIVAL),
        "paper": PAPER,
    }


class MLE(SymbolicMethod):
    """Point weights, and a parser that learns from the labelled programs alone."""

    name = "mle"
    _random_by_default = False
    _presets = {"default": Parts(), "paper": _PLAIN}  # noqa: RUF012


class NSVQA(SymbolicMethod):
    """Yi et al. (2018): `MLE`, and then REINFORCE on the answers."""

    name = "ns-vqa"
    _random_by_default = False
    _presets = {  # noqa: RUF012
        "default": Parts(answer_loss="reinforce"),
        "paper": replace(_PLAIN, answer_loss="reinforce"),
    }


class NSCL(SymbolicMethod):
    """Mao et al. (2019): `NSVQA`'s parser and a concept learner with point weights, easy questions first."""

    name = "ns-cl"
    _random_by_default, _reads_labels = False, False
    _presets = {  # noqa: RUF012
        "default": Parts(answer_loss="reinforce", curriculum=True),
        "paper": replace(_PLAIN, answer_loss="reinforce", curriculum=True),
    }
