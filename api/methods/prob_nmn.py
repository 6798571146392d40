"""What Prob-NMN and the NMN share: their networks, and their three stages in the one training loop."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast

import torch
from msgspec.structs import astuple, replace
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.domains.data.images import ImageSource, read_image
from cbns.domains.data.splits import Split
from cbns.domains.data.text import answer_label, split_words
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Folder, Method
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError, unknown
from cbns.executors.programs import EVERYDAY
from cbns.guides.model_guides import ProbNMNGuide
from cbns.inference.config import Custom, FitOptions, ModularOptions, require_known
from cbns.inference.elbo import Baseline, ScoreFunctionELBO
from cbns.inference.layer_choices import GuideChoice, PriorChoice
from cbns.inference.predictive.coherence import Coherence, Sensitivity, sample_programs
from cbns.inference.predictive.prob_nmn import ModularPredictive
from cbns.inference.predictive.whole_batch import modular_batch
from cbns.inference.scoring.coding import Coding, coding_scores
from cbns.inference.stages.data import Supervision
from cbns.inference.stages.prob_nmn import CODING, JOINT, MODULES, PRIOR, STAGES, ProbNMNData, learner_for
from cbns.inference.stages.recipes import PRESETS, Preset, recipe_for
from cbns.inference.svi import Stage
from cbns.models.modules.banks import ModuleKind
from cbns.models.modules.network import ModuleNetwork
from cbns.models.parsers.parser import Parser
from cbns.models.parsers.program_priors import OwnProgramPrior, ProgramLSTM
from cbns.models.parsers.reconstructors import Reconstructor
from cbns.models.perception.backbones import image_features
from cbns.models.prob_nmn import ProbNMNModel, TermWeights
from cbns.runs.record import StageProgress, Training, holds_run, read_record

_BY_PRESET = ("supervision_weight", "answer_weight", "baseline", "samples", "length_normalised")
_FIRST_USED_IN = {"perception_steps": MODULES, "joint_steps": JOINT, "answer_weight": JOINT}

_log = logging.getLogger("cbns")


class ModularMethod(Method):
    _generative: ClassVar[bool]  # whether it has a program prior and a reconstructor
    _own: ModularOptions
    _random_by_default = False

    def __init__(
        self,
        domain: Domain,
        prior: PriorChoice,
        guide: GuideChoice,
        kl_weight: float,
        backbone: str | None,
        device: str | torch.device | None,
        preset: Any,
        program_prior: Any,
        **options: Any,
    ) -> None:
        """`options` are those of `ModularOptions`. None follows the preset."""
        super().__init__(domain, prior, guide, kl_weight, backbone, device)
        require_known("preset", preset, PRESETS)
        if everyday := [name for name in domain.operations if name in EVERYDAY]:
            raise InputError(f"{self.name} has no module for the operation {everyday[0]!r}")
        self._recipe = recipe_for(domain, preset)
        self._augments = self._recipe.aided
        if backbone and isinstance(domain.layout, Grid):
            raise InputError("neural modules on a grid read its cells, and take no backbone")
        self._options = replace(self._options, backbone=self._options.backbone or self._recipe.backbone)
        self._own_prior = None if isinstance(program_prior, str) else OwnProgramPrior(domain, program_prior)
        if options["samples"] is None and options["baseline"] == "leave-one-out":
            options["samples"] = recipe_for(domain, "default").samples
        options |= {name: getattr(self._recipe, name) for name in _BY_PRESET if options[name] is None}
        self._own = ModularOptions(
            preset=preset,
            program_prior=Custom(type(program_prior).__name__) if self._own_prior else program_prior,
            **options,
        )

    def batch(self, split: Split, *, observe: bool = True, programs: bool = True) -> Batch:
        """The argument of `model` and `guide`. Use `observe=True` for `SVI`, and False for `Predictive`.

        With `programs=False` the answers are observed, and every program is latent.
        """
        self._build_for(split)
        return modular_batch(self._predictive(), split, observe, programs).to(self.device)

    def fit(
        self,
        split: Split,
        *,
        programs: int | None = None,
        seed: int | None = None,
        stage: str | int | None = None,
        parser_steps: int | None = None,
        perception_steps: int | None = None,
        joint_steps: int | None = None,
        calibration_images: int | None = None,
        out: Folder | None = None,
        resume: bool = False,
        force: bool = False,
        distributed: bool = False,
    ) -> Self:
        """Question coding on `programs` of the split's programs, module training, and joint training.

        `stage` runs only one of them. With `out`, the run is saved there as training goes. A later stage, or
        `resume`, goes on from that run, or else from this model, with its options. `seed` is otherwise 0.
        `calibration_images` are kept out of every stage, and given to `calibrate` after the last.
        """
        self._check(split)
        wanted = list(STAGES) if stage is None else [stage_named(stage)]
        later = goes_on(wanted[0])
        resume = resume or later
        earlier, place = self._earlier_training(out) if resume else (None, "")
        if later:
            _require_turn(wanted[0], earlier, place, force)
        stored = astuple(earlier.options) if earlier else (None, 0, None, None, None, None)
        given = (programs, seed, parser_steps, perception_steps, joint_steps, calibration_images)
        options = FitOptions(
            *(cast(int, old if new is None else new) for old, new in zip(stored, given, strict=True))
        )
        folder = self._open(options, out, resume, force, distributed)
        split, reserved = self._reserve(split, options)
        data = self._training_data(split, options)
        if not data.answered:
            if later:
                raise InputError(f"{split.source}: {wanted[0]} needs questions with an image and an answer")
            if JOINT in wanted:
                _log.warning("No question has an image and an answer, so only question coding is run.")
            wanted = [CODING]
        self._begin(data, options, folder, resume)

        stages: dict[str, Callable[[], Stage]] = {
            PRIOR: data.prior_stage,
            CODING: partial(data.coding_stage, options.parser_steps, self._generative),
            MODULES: partial(data.module_stage, options.perception_steps),
            # The published NMN forgets its labelled pairs here. Ours is stronger for keeping them.
            JOINT: partial(data.joint_stage, options.joint_steps, self._generative or self._recipe.aided),
        }
        fits_prior = self._generative and not self._own_prior and not later
        for name in [PRIOR, *wanted] if fits_prior else wanted:
            assert self._training is not None
            if _done(self._training, name):
                continue
            own, begun = stages[name](), self._training.stages.get(name)
            learner = learner_for(name, *self._model_and_guide(), self._networks["objective"])
            self._train(learner, own, begun.steps_done if begun else 0, folder, name == JOINT)
        self._calibrate_after_fit(reserved, folder)
        return self

    @property
    def supervision(self) -> Supervision | None:
        given = super().supervision
        if given and self._training and MODULES not in self._training.stages:
            return replace(given, perception=None, images=0, questions_unused=0)
        return given

    def evaluate_coding(self, split: Split, *, seed: int = 0) -> Coding:
        """Score the programs and the reconstructed questions alone. It needs no images and no answers."""
        self._check(split)
        self._require_ready(split, gold_scenes=False)
        return coding_scores(self._predictive(seed=seed), split)

    def _earlier_training(self, out: Folder | None) -> tuple[Training | None, str]:
        """What there is to go on from, and where it is."""
        if out is not None and holds_run(folder := Path(out).expanduser()):
            self._same_method(run := read_record(folder), folder)
            return run.training, str(folder)
        if out is not None and (not self._training or self._training.finished):
            return None, str(out)
        return self._training, self._origin

    def _compose(self, vocabulary: Vocabulary, stored: Mapping[str, Tensor] | None) -> dict[str, nn.Module]:
        domain, recipe, own = self.domain, self._recipe, self._own
        # Built first, so that one seed starts both methods from the same parser and modules.
        parser = Parser(domain, vocabulary, recipe.sequences, typed=recipe.aided)
        features = image_features(
            domain.layout, self._options.backbone, stored, recipe.channels, recipe.backbone_view
        )
        perception = ModuleNetwork(domain, features, recipe.library, own.modules)
        program_prior = self._own_prior or ProgramLSTM(domain, recipe.program_prior, typed=recipe.aided)
        reconstructor = Reconstructor(domain, vocabulary, recipe.sequences)
        on_question = own.supervision_weight if recipe.alpha_on_question else 1
        terms = TermWeights(
            own.beta, own.supervision_weight, on_question, own.answer_weight, self._options.kl_weight
        )
        parts = (program_prior, reconstructor if self._generative else None, perception, parser)
        model = ProbNMNModel(*parts, self._layers.densities, terms)
        return {
            "model": model,
            "guide": self._guide_for(model, ProbNMNGuide, checked=stored is not None),
            "objective": ScoreFunctionELBO(own.baseline, own.samples, own.length_normalised),
        }

    def _training_data(self, split: Split, options: FitOptions) -> ProbNMNData:
        own, empirical = self._own, self._own.program_prior == "empirical"
        return ProbNMNData(split, options.programs, options.seed, self._recipe, own.samples, empirical)

    def _predictive(self, draws: int = 100, seed: int = 0) -> ModularPredictive:
        trained = self._training is None or _done(self._training, MODULES)
        return ModularPredictive(
            *self._model_and_guide(), int(draws), int(seed), self._options.is_point("perception"), trained
        )

    def _usable(self, training: Training) -> bool:
        """Between two stages, a run may be used."""
        return all(_done(training, name) for name in (CODING, *training.stages))

    def _note(self, training: Training, stage: Stage, done: int) -> Training:
        if self._options.guide and stage.name in (CODING, MODULES):
            part, examples = (
                ("parser", training.supervision.programs)
                if stage.name == CODING
                else ("perception", stage.examples)
            )
            training = self._note_layer(training, part, examples, stage.steps, done)
        return replace(training, stages=training.stages | {stage.name: StageProgress(stage.steps, done)})

    def _unused_options(self, training: Training | None) -> set[str]:
        return {name for name, stage in _FIRST_USED_IN.items() if training and stage not in training.stages}


def stage_named(given: str | int) -> str:
    """By its number, or by its name in any spelling."""
    for number, name in enumerate(STAGES, 1):
        if split_words(str(given)) in (split_words(name), (str(number),)):
            return name
    raise unknown("stage", given, (f"{number} or {name}" for number, name in enumerate(STAGES, 1)))


def goes_on(stage: str | int) -> bool:
    """Whether it builds on an earlier stage."""
    return stage_named(stage) != CODING


def _require_turn(stage: str, training: Training | None, place: str, force: bool) -> None:
    for earlier in STAGES[: STAGES.index(stage)]:
        if not _done(training, earlier):
            raise InputError(f"{place}: {stage} needs {earlier} to be finished first")
    if _done(training, stage):
        if force:
            raise InputError(f"{place}: {stage} cannot be undone; run it on a copy made before it began")
        _log.warning(f"{place}: {stage} is finished already, and is not run again.")


def _done(training: Training | None, stage: str) -> bool:
    progress = training and training.stages.get(stage)
    return bool(progress and progress.steps_done == progress.steps)


Answer = str | int | bool


class ProbNMN(ModularMethod):
    """p(z) p(x | z) p(a | z, i) with the guide q(z | x).

    `beta` weighs the program's KL, `supervision_weight` (alpha) the labelled pairs, and `answer_weight`
    (gamma) the answers. An option that is None follows the `preset`. The weights are point estimates, unless
    a `prior` or a `guide` is given: then one layer of the parser and one of the modules' features are random.
    """

    name = "prob-nmn"
    _generative = True

    def __init__(
        self,
        domain: Domain,
        *,
        beta: float = 0.1,
        program_prior: Literal["syntactic", "empirical"] | TorchDistribution = "syntactic",
        modules: ModuleKind = "token",
        preset: Preset = "default",
        supervision_weight: float | None = None,
        answer_weight: float | None = None,
        baseline: Baseline | None = None,
        samples: int | None = None,
        length_normalised: bool | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(
            *(domain, prior, guide, kl_weight, backbone, device, preset, program_prior),
            beta=beta,
            modules=modules,
            supervision_weight=supervision_weight,
            answer_weight=answer_weight,
            baseline=baseline,
            samples=samples,
            length_normalised=length_normalised,
        )

    def coherence(
        self, image: ImageSource, answer: Answer, *, draws: int = 2000, top: int = 5, seed: int = 0
    ) -> Coherence:
        """The `top` programs under p(z | answer, image), each with its question."""
        [found] = self.sensitivity(image, [answer], draws=draws, top=top, seed=seed).values()
        return found

    def sensitivity(
        self,
        image: ImageSource,
        answers: Iterable[Answer] = ("yes", "no"),
        *,
        draws: int = 2000,
        top: int = 5,
        seed: int = 0,
    ) -> Sensitivity:
        """`coherence` for each of several answers, to show how the programs change with the answer."""
        several = isinstance(answers, Iterable) and not isinstance(answers, str)
        labels = [answer_label(answer) or "" for answer in (answers if several else [cast(Answer, answers)])]
        for label in labels:
            if label not in self.domain.answers:
                raise unknown("answer", label, self.domain.answers)
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top must be a whole number above 0, not {top!r}")
        self._require_ready(None, gold_scenes=False)
        predictive = self._predictive(draws, seed)
        if not predictive.modules_trained:
            raise InputError(f"{self._origin}: coherence needs module-training to be finished first")
        return sample_programs(predictive, read_image(image, self.domain.layout.image_size), labels, top)

    @classmethod
    def load(
        cls,
        path: Folder,
        *,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        program_prior: TorchDistribution | None = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """`prior`, `guide` and `program_prior` are needed only for a run that was made with your own."""
        return cls._load(path, device, prior=prior, guide=guide, program_prior=program_prior)


class NMN(ModularMethod):
    """Johnson et al. (2017): Prob-NMN's parser and modules, with no program prior and no reconstructor."""

    name = "nmn"
    _generative = False

    def __init__(
        self,
        domain: Domain,
        *,
        modules: ModuleKind = "token",
        preset: Preset = "default",
        supervision_weight: float | None = None,
        answer_weight: float | None = None,
        baseline: Baseline | None = None,
        samples: int | None = None,
        length_normalised: bool | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(
            *(domain, prior, guide, kl_weight, backbone, device, preset, "syntactic"),
            beta=0.0,
            modules=modules,
            supervision_weight=supervision_weight,
            answer_weight=answer_weight,
            baseline=baseline,
            samples=samples,
            length_normalised=length_normalised,
        )
