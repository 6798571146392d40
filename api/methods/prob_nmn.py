"""Prob-NMN (Vedantam et al. 2019), and its preset without a generative model: the neural module network."""

import logging
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, ClassVar, Literal, cast

import pyro.distributions as dist
import torch
from msgspec import structs

from cbns.domains.data.images import ImageSource, read_image
from cbns.domains.data.splits import Split
from cbns.domains.data.text import answer_label
from cbns.domains.data.vocabulary import Vocabulary
from cbns.estimator import Estimator
from cbns.executors.domain import Domain, Grid
from cbns.executors.errors import InputError, unknown
from cbns.executors.programs import EVERYDAY, SIGNATURES, WIDE
from cbns.guides.model_guides import ProbNMNGuide
from cbns.inference.config import FitOptions, ProbNMNConfig, by_name, require_known
from cbns.inference.elbo import Baseline
from cbns.inference.layer_choices import GuideChoice, PriorChoice
from cbns.inference.predictive.coherence import Coherence, Sensitivity, sample_programs
from cbns.inference.predictive.outside import Answer
from cbns.inference.predictive.prob_nmn import ProbNMNPredictive
from cbns.inference.scoring.coding import Coding, coding_scores
from cbns.inference.stages.prob_nmn import (
    JOINT,
    MODULES,
    STAGES,
    ProbNMNData,
    coding_stage,
    joint_stage,
    module_stage,
    prior_stage,
)
from cbns.inference.stages.recipes import PRESETS, Preset, recipe_for
from cbns.inference.stages.supervision import Supervision
from cbns.inference.svi import Stage
from cbns.methods.networks import UserNetworks
from cbns.models.modules.banks import ModuleKind
from cbns.models.modules.network import ModuleNetwork
from cbns.models.parsers.parser import AttentionParser
from cbns.models.parsers.program_priors import OwnProgramPrior, ProgramLSTM
from cbns.models.parsers.reconstructors import Reconstructor
from cbns.models.parsers.user_parser import ParserFactory, UserParser
from cbns.models.perception.feature_maps import VIEWS, image_features
from cbns.models.perception.user_networks import PerceptionChoice, UserFeatures
from cbns.models.prob_nmn import ProbNMNModel, TermWeights
from cbns.models.program_model import PROGRAM_LAYERS
from cbns.requirements import backbone_name, require_domain
from cbns.runs.state import FitState

_BY_PRESET = ("supervision_weight", "answer_weight", "baseline", "samples", "length_normalised")
_FIRST_USED_IN = {"perception_steps": MODULES, "joint_steps": JOINT, "answer_weight": JOINT}

_log = logging.getLogger("cbns")


class ProbNMN(Estimator):
    """p(z) p(x | z) p(a | z, i) with the guide q(z | x). An option that is None follows the `preset`.

    Args:
        domain: What the questions are about, such as `data.domain`.
        beta: The weight of the program's KL.
        program_prior: `"syntactic"` is fitted to the grammar, and `"empirical"` to the data's programs.
            It may also be a distribution of your own over rows of token ids.
        modules: One neural module for each `"token"`, or for each `"operation"`.
        preset: `"default"` suits two cores. `"paper"` follows the paper's appendix.
        supervision_weight: The paper's alpha, on the labelled pairs.
        answer_weight: The paper's gamma, on the answers.
        baseline: Of the programs' rewards: `"leave-one-out"` or `"moving-average"`.
        samples: The programs that are drawn for each question in training.
        length_normalised: Average each sequence's log probability over its tokens, which is no ELBO.
        augmentation: Whether the labelled questions are also reworded.
        grammar: Whether the parser and the prior can give only well-typed programs.
        prior: The weights are point estimates, unless a `prior` or a `guide` is given. Then one layer of the
            parser and one of the modules' features are random, as in `CBNS`.
        guide: See `prior`.
        kl_weight: Multiplies those layers' KL.
        backbone: A pretrained ResNet, which stays frozen.
        parser: A `Parser` of your own.
        perception: A `FeatureMap` of your own.
        device: By default the GPU, if there is one.

    Example:
        ```python
        model = cbns.ProbNMN(data.domain, beta=0.1).fit(data["train"], programs=42)
        ```
    """

    name = "prob-nmn"
    layer_names, stage_names = PROGRAM_LAYERS, STAGES
    random_by_default = False
    config_class = ProbNMNConfig
    config: ProbNMNConfig
    _more_fit_arguments: ClassVar = {"stage", "parser_steps", "joint_steps"}
    _guide_class = ProbNMNGuide
    _generative: ClassVar[bool] = True  # whether it has a program prior and a reconstructor

    def __init__(
        self,
        domain: Domain,
        *,
        beta: float = 0.1,
        program_prior: Literal["syntactic", "empirical"] | dist.TorchDistribution = "syntactic",
        modules: ModuleKind = "token",
        preset: Preset = "default",
        supervision_weight: float | None = None,
        answer_weight: float | None = None,
        baseline: Baseline | None = None,
        samples: int | None = None,
        length_normalised: bool | None = None,
        augmentation: bool | None = None,
        grammar: bool | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        parser: ParserFactory | None = None,
        perception: PerceptionChoice | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        require_domain(type(self), domain)
        require_known("preset", preset, PRESETS)
        if lacking := [
            name for name in domain.operations if name in EVERYDAY | WIDE or name not in SIGNATURES
        ]:
            raise InputError(f"{self.name} has no module for the operation {lacking[0]!r}")
        if backbone_name(backbone) and isinstance(domain.layout, Grid):
            raise InputError("neural modules on a grid read its cells, and take no backbone")
        self._recipe = recipe = recipe_for(domain, preset)
        self._user = UserNetworks.tried(domain, parser, perception, UserFeatures, backbone)
        self._user_prior = None if isinstance(program_prior, str) else OwnProgramPrior(domain, program_prior)
        if samples is None and baseline == "leave-one-out":
            samples = recipe_for(domain, "default").samples
        given = zip(
            _BY_PRESET, (supervision_weight, answer_weight, baseline, samples, length_normalised), strict=True
        )
        settings: dict[str, Any] = {
            name: getattr(recipe, name) if value is None else value for name, value in given
        }
        backbone = backbone or (recipe.backbone if perception is None else None)
        learned = perception is None and not backbone_name(backbone) and not isinstance(domain.layout, Grid)
        super().__init__(
            domain,
            prior=prior,
            guide=guide,
            kl_weight=kl_weight,
            backbone=backbone,
            device=device,
            preset=preset,
            beta=beta,
            modules=modules,
            program_prior=by_name(program_prior) if self._user_prior else program_prior,
            augmentation=augmentation,
            grammar=grammar,
            several_views=learned,
            **settings,
            **self._user.names,
        )

    @property
    def supervision(self) -> Supervision | None:
        """What `fit` has learned from so far."""
        given = super().supervision
        if given and MODULES not in self._state.stages:
            return structs.replace(given, perception=None, images=0, questions_unused=0)
        return given

    def evaluate_coding(self, split: Split, *, seed: int = 0) -> "Coding":
        """Score the programs and the reconstructed questions alone. It needs no images and no answers.

        Args:
            split: The questions.
            seed: Of the weights' draws.

        Example:
            ```python
            model.fit(data["train"], programs=42, stage=1).evaluate_coding(data["val"])
            ```
        """
        self._check(split)
        self._require_usable()
        return coding_scores(self._predictive(seed=seed), split)

    def coherence(
        self, image: ImageSource, answer: Answer, *, draws: int = 2000, top: int = 5, seed: int = 0
    ) -> Coherence:
        """What the model would ask of an image to get this answer: the likeliest programs under p(z | a, i).

        Args:
            image: As for `ask`.
            answer: One of the domain's.
            draws: The programs that are drawn from the prior, among those that give this kind of answer.
            top: How many to show, each with its likeliest question.
            seed: Of the draws.

        Example:
            ```python
            print(model.coherence("shapes.png", "yes", top=3))
            ```
        """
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
        """`coherence` for each of several answers, to show how the programs change with the answer.

        Args:
            image: As for `ask`.
            answers: Some of the domain's. They are the keys of the result.
            draws: As for `coherence`.
            top: As for `coherence`.
            seed: As for `coherence`.

        Example:
            ```python
            print(model.sensitivity("shapes.png", ["yes", "no"]))
            ```
        """
        if not self._generative:
            raise InputError(f"{self.name} has no prior over programs to draw from; prob-nmn has")
        several = isinstance(answers, Iterable) and not isinstance(answers, str)
        labels = [answer_label(answer) or "" for answer in (answers if several else [cast(Answer, answers)])]
        for label in labels:
            if label not in self.domain.answers:
                raise unknown("answer", label, self.domain.answers)
        if not isinstance(top, Integral) or top < 1:
            raise InputError(f"top must be a whole number above 0, not {top!r}")
        self._require_usable()
        predictive = self._predictive(draws, seed)
        if not predictive.modules_trained:
            raise InputError(f"{self._source}: coherence needs module-training to be finished first")
        return sample_programs(predictive, read_image(image, self.domain.layout.image_size), labels, top)

    def build(self, vocabulary: Vocabulary) -> ProbNMNModel:
        """Make the Pyro model: a prior over programs, a reconstructor, a parser and the neural modules."""
        domain, recipe, config, user = self.domain, self._recipe, self.config, self._user
        typed = config.has("grammar")
        # Built first, so that one seed starts both methods from the same parser and modules.
        parser = (
            UserParser(user.parser, domain, vocabulary, typed)
            if user.parser
            else AttentionParser(domain, vocabulary, recipe.sequences, typed)
        )
        features = (
            image_features(domain.layout, bool(config.backbone), recipe.channels, recipe.backbone_view)
            if user.perception is None
            else UserFeatures(user.perception, domain)
        )
        modules = ModuleNetwork(domain, features, recipe.library, config.modules)
        prior = self._user_prior or ProgramLSTM(domain, recipe.program_prior, typed)
        reconstructor = Reconstructor(domain, vocabulary, recipe.sequences)
        on_question = config.supervision_weight if recipe.alpha_on_question else 1
        terms = TermWeights(config.beta, config.supervision_weight, on_question, config.answer_weight)
        model = ProbNMNModel(
            prior, reconstructor if self._generative else None, modules, parser, vocabulary, terms
        )
        model.register_buffer("average_reward", torch.zeros(()))
        return model

    def stages(self, model: ProbNMNModel, guide: ProbNMNGuide, data: ProbNMNData) -> Iterator[Stage]:
        """Yield the stages: the program prior, question coding, module training and joint training."""
        if self._generative and not self._user_prior:
            yield prior_stage(model, guide, data)
        yield coding_stage(model, guide, data)
        if data.answered:
            yield module_stage(model, guide, data)
            yield joint_stage(model, guide, data)
        else:
            _log.warning("No question has an image and an answer, so only question coding is run.")

    def _training_data(self, split: Split, options: FitOptions) -> ProbNMNData:
        return ProbNMNData(split, self.domain, options, self.config)

    def _predictive(self, draws: int = 100, seed: int = 0) -> ProbNMNPredictive:
        trained = self._state.training is None or self._state.is_done(MODULES)
        views = len(VIEWS) if self.config.several_views else 1
        return ProbNMNPredictive(
            self._guides(), int(draws), int(seed), rule=self._rule(), views=views, modules_trained=trained
        )

    def _adopt(self, stored: ProbNMNConfig) -> None:
        """A run that was made with one view keeps its answers."""
        self.config = structs.replace(self.config, several_views=stored.several_views)

    def _aids(self) -> dict[str, str | None]:
        augmented = ["questions"] * self.config.has("augmentation") + ["images"] * self.config.several_views
        return {
            "augmentation": " and ".join(augmented) or None,
            "decoding constraints": "typed grammar" if self.config.has("grammar") else None,
            "programs run by": "neural modules",
        }

    def _unused_options(self, state: FitState) -> set[str]:
        return {
            name for name, stage in _FIRST_USED_IN.items() if state.training and stage not in state.stages
        }


class NMN(ProbNMN):
    """Johnson et al. (2017): Prob-NMN's parser and modules, with no program prior and no reconstructor.

    It takes the arguments of `ProbNMN`, without `beta` and `program_prior`.

    Example:
        ```python
        model = cbns.NMN(data.domain).fit(data["train"], programs=42)
        ```
    """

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
        augmentation: bool | None = None,
        grammar: bool | None = None,
        prior: PriorChoice = None,
        guide: GuideChoice = None,
        kl_weight: float = 1.0,
        backbone: str | None = None,
        parser: ParserFactory | None = None,
        perception: PerceptionChoice | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(
            domain,
            beta=0.0,
            modules=modules,
            preset=preset,
            supervision_weight=supervision_weight,
            answer_weight=answer_weight,
            baseline=baseline,
            samples=samples,
            length_normalised=length_normalised,
            augmentation=augmentation,
            grammar=grammar,
            prior=prior,
            guide=guide,
            kl_weight=kl_weight,
            backbone=backbone,
            parser=parser,
            perception=perception,
            device=device,
        )
