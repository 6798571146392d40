"""CBNS (Bao et al. 2023) and its symbolic baselines. Each is a choice of the same parts."""

from pathlib import Path
from typing import Self

import torch
from msgspec.structs import replace

from cbns.models.parts import LEAST_RIVAL, PAPER, Parts
from cbns.symbolic_method import SymbolicMethod

SHIPPED = Path(__file__).with_name("shipped")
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
