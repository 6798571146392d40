"""p(answer | program, image): neural modules on the image's features, wired as the program says."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from pyro import poutine
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn

from cbns.domains.data.batch import Batch
from cbns.executors.domain import Domain
from cbns.executors.interpreter import Execution, distinct_rows, interpret
from cbns.models.bayesian import RandomHead
from cbns.models.modules.attention import AttentionModules
from cbns.models.modules.banks import ModuleKind
from cbns.models.modules.tbd import TbdModules
from cbns.models.perception.feature_maps import BackboneFeatures, CellFeatures, LearnedFeatures, Pixels
from cbns.models.perception.user_networks import UserFeatures

Features = CellFeatures | LearnedFeatures | BackboneFeatures | UserFeatures
Library = AttentionModules | TbdModules


class ModuleNetwork(nn.Module):
    def __init__(self, domain: Domain, features: Features, library: type[Library], kind: ModuleKind) -> None:
        super().__init__()
        self.domain, self.features = domain, features
        self.head = RandomHead(features.channels, features.channels, features.channels)
        self.library = library(domain, kind, features.channels, features.size)

    def forward(
        self,
        programs: Int[Tensor, "... steps"],
        images: Pixels,
        image_of: Int[Tensor, "questions"],
        weight: Float[Tensor, "*draws hidden inputs"],
        features: Float[Tensor, "_ channels rows columns"] | None = None,
    ) -> Execution:
        """`result` is over the domain's answers. Only an ill-typed program fails."""
        features = self.features(images) if features is None else features
        maps = self.head(features.permute(0, 2, 3, 1), weight)
        map_of = torch.arange(math.prod(maps.shape[:-3]), device=maps.device).view(maps.shape[:-3])[
            ..., image_of
        ]
        batch = broadcast_shape(programs.shape[:-1], map_of.shape)
        table = self.library.table(maps.flatten(0, -4), map_of.expand(batch).flatten())
        outcome = interpret(
            self.domain, programs.expand(*batch, -1), table, maps.new_zeros(self.library.width)
        )
        return replace(outcome, result=self.library.answers(outcome.result))


ModuleExecutor = Callable[[ModuleNetwork, Tensor, Tensor, Batch], Execution]


def run_modules(
    network: ModuleNetwork,
    weight: Float[Tensor, "*draws hidden inputs"],
    programs: Int[Tensor, "... steps"],
    batch: Batch,
) -> Execution:
    """Each step is a site."""
    return network(programs, batch.images, batch.image_of, weight, batch.features)


def run_distinct(
    network: ModuleNetwork,
    weight: Float[Tensor, "*draws hidden inputs"],
    programs: Int[Tensor, "... steps"],
    batch: Batch,
) -> Execution:
    """For prediction. No step is a site, and under one weight no program runs twice on an image."""
    assert batch.image_of is not None
    with poutine.block():
        if weight.shape[:-2].numel() > 1:
            return run_modules(network, weight, programs, batch)
        shape = broadcast_shape(programs.shape[:-1], batch.image_of.shape)
        rows, image_of = programs.expand(*shape, -1).flatten(0, -2), batch.image_of.expand(shape).flatten()
        first, same = distinct_rows(torch.cat([image_of[:, None], rows], -1))
        once = network(rows[first], batch.images, image_of[first], weight.flatten(0, -2), batch.features)
    return Execution(*(column[same].unflatten(0, shape) for column in vars(once).values()))
