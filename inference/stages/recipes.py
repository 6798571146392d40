"""The sizes and settings of Prob-NMN and the NMN: ours, which suit two cores, and the appendix's."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from cbns.executors.domain import Domain, Grid
from cbns.inference.elbo import Baseline
from cbns.models.modules.attention import AttentionModules
from cbns.models.modules.network import Library
from cbns.models.modules.tbd import TbdModules
from cbns.models.parsers.transducer import Sizes

Preset = Literal["default", "paper"]
PRESETS = get_args(Preset)


class Schedule(NamedTuple):
    steps: int | None  # None follows the labelled pairs
    learning_rate: float
    questions: int  # in a batch
    pairs: int = 0  # labelled ones, beside them
    per_image: int = 1  # the most questions about one image, which share its features


@dataclass(frozen=True, kw_only=True)
class Recipe:
    sequences: Sizes  # of the parser and the reconstructor
    program_prior: Sizes = Sizes(16, 4, 32, 32, dropout=0)  # noqa: RUF009
    prior_fit: Schedule = Schedule(100, 1e-2, 64)  # noqa: RUF009
    coding: Schedule
    modules: Schedule
    joint: Schedule
    library: type[Library] = AttentionModules
    backbone: str | None = None
    backbone_view: tuple[int, int] | None = None  # height and width; by default, half of the image's
    channels: int = 64  # of the map that is made from a backbone's
    alpha_on_question: bool = True  # whether it scales a labelled pair's reconstruction too
    balanced: bool = False  # whether, before alpha, the pairs together weigh as much as the other questions
    # In question coding, how many unlabelled questions count for each pair. More would drown a few pairs out.
    most_unlabelled: float = math.inf
    aided: bool = True  # weight decay, Muon, a falling rate, and labelled pairs in the NMN's last stage
    # What a user may set.
    supervision_weight: float = 100.0
    answer_weight: float = 10.0
    baseline: Baseline = "leave-one-out"
    samples: int = 4
    length_normalised: bool = False


# Dropout would differ between drawing a program and scoring it, and so bias the gradient.
_GRID = Recipe(
    sequences=Sizes(32, 32, 64, 64, dropout=0),
    coding=Schedule(None, 5e-3, 32, 32),
    modules=Schedule(300, 6e-3, 128),
    joint=Schedule(150, 3e-3, 64, 32),
    answer_weight=100.0,
)
_FREE = Recipe(
    sequences=Sizes(dropout=0),
    coding=Schedule(1000, 5e-3, 8, 32),
    modules=Schedule(1600, 2e-3, 320, per_image=40),
    joint=Schedule(80, 1e-4, 64, 32, per_image=8),
    most_unlabelled=2,
)
# The appendix gives no numbers of steps, so these are ours.
_PAPER_GRID = Recipe(
    sequences=Sizes(32, 64, 128, 128, dropout=0),
    program_prior=Sizes(32, 64, 128, 128, dropout=0),
    prior_fit=Schedule(1000, 1e-3, 576),
    coding=Schedule(2000, 1e-3, 288, 288),
    modules=Schedule(2000, 1e-3, 576),
    joint=Schedule(1000, 1e-3, 288, 288),
    alpha_on_question=False,
    aided=False,
    baseline="moving-average",
    samples=1,
)
_PAPER_FREE = replace(
    _PAPER_GRID,
    sequences=Sizes(256, 128, 256, 256, encoder_layers=2, dropout=0),
    program_prior=Sizes(256, 128, 256, 256, encoder_layers=2, dropout=0),
    prior_fit=Schedule(2000, 1e-3, 256),
    coding=Schedule(50_000, 1e-3, 128, 128),
    modules=Schedule(50_000, 1e-4, 256),
    joint=Schedule(10_000, 1e-5, 128, 128),
    library=TbdModules,
    backbone="timm/resnet101.tv_in1k",
    backbone_view=(224, 224),
    channels=128,
    alpha_on_question=True,
    balanced=True,
    length_normalised=True,
)


def recipe_for(domain: Domain, preset: Preset) -> Recipe:
    on_grid, elsewhere = {"default": (_GRID, _FREE), "paper": (_PAPER_GRID, _PAPER_FREE)}[preset]
    return on_grid if isinstance(domain.layout, Grid) else elsewhere
