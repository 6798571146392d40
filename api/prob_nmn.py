"""Prob-NMN (Vedantam et al. 2019), and the neural module network that it is compared with."""

from collections.abc import Iterable
from numbers import Integral
from typing import Literal, Self, cast

import torch
from pyro.distributions import TorchDistribution

from cbns.domains.images import ImageSource, read_image
from cbns.domains.text import answer_label
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError, unknown
from cbns.inference.coherence import Coherence, Sensitivity, sample_programs
from cbns.inference.objectives import Baseline
from cbns.inference.recipes import Preset
from cbns.layer_options import GuideChoice, PriorChoice
from cbns.models.module_banks import ModuleKind
from cbns.modular_method import ModularMethod
from cbns.stored_model import Folder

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
