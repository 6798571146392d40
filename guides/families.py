"""The built-in families of q(weights). Each is a recipe, which builds a module for each random layer."""

import copy
import math
from typing import Any, ClassVar, Literal, Self

import pyro.distributions as dist
import torch
from jaxtyping import Float
from pyro.distributions import constraints
from pyro.infer import autoguide
from torch import Tensor, nn
from torch.distributions import Independent, kl_divergence, register_kl

from cbns.executors.errors import InputError, unknown
from cbns.models.named import Custom, Named
from cbns.models.priors import SCALE_GAIN, Weight, magnitude


class LowRankNormal(dist.TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(
        self,
        loc: Float[Tensor, "outputs inputs"],
        scale: Float[Tensor, "outputs inputs"],
        directions: Float[Tensor, "outputs inputs rank"],
    ) -> None:
        super().__init__(torch.Size(), loc.shape, validate_args=False)
        self.flat = dist.LowRankMultivariateNormal(
            loc.flatten(), directions.flatten(0, 1), scale.flatten().square(), validate_args=False
        )

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    @property
    def mean(self) -> Float[Tensor, "outputs inputs"]:
        return self.flat.mean.view(self.event_shape)

    @property
    def variance(self) -> Float[Tensor, "outputs inputs"]:
        return self.flat.variance.view(self.event_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Float[Tensor, "... outputs inputs"]:
        return self.flat.rsample((*sample_shape, *self.batch_shape)).unflatten(-1, self.event_shape)

    def log_prob(self, value: Float[Tensor, "... outputs inputs"]) -> Float[Tensor, "..."]:
        return self.flat.log_prob(value.flatten(-2)) + value.new_zeros(self.batch_shape)


@register_kl(LowRankNormal, Independent)
def _kl_to_independent_weights(guide: LowRankNormal, prior: Independent) -> Tensor:
    """That of the marginals, plus the entropy that the correlations take away."""
    marginals = dist.Normal(guide.mean, guide.stddev).to_event(2)
    correlation = marginals.entropy() - guide.flat.entropy()
    return kl_divergence(marginals, prior) + correlation


_FIRST_NOISE = -2.0  # the log odds of the noise ratio, as a share of its cap or of 1
MAX_RANK, MAX_STORED_DRAWS, MAX_COMPONENTS = 100, 4000, 64

# Those that can be made from a model alone.
AUTOGUIDES = (
    "AutoNormal",
    "AutoDiagonalNormal",
    "AutoLowRankMultivariateNormal",
    "AutoMultivariateNormal",
    "AutoDelta",
    "AutoIAFNormal",
    "AutoNormalMessenger",
    "AutoHierarchicalNormalMessenger",
)


class _Guide(Named, frozen=True):
    kind: ClassVar[str] = "guide"


class VariationalDropout(_Guide, frozen=True, tag="variational-dropout"):
    """Each weight is N(theta, alpha theta²), so its noise grows with its size.

    The log-uniform prior rewards noise without limit, so the learned noise ratio alpha is capped. The guide's
    name is `"variational-dropout"`.

    Args:
        max_noise_ratio: The cap on alpha, by default 1 as in Kingma et al. (2015). A cap far above that lets
            weights drop out altogether, as in Molchanov et al. (2017).
        per: Whether there is one alpha for each `"weight"`, or one for the `"layer"`.

    Example:
        ```python
        sparse = cbns.CBNS(data.domain, guide=cbns.guides.VariationalDropout(max_noise_ratio=1e4))
        ```
    """

    max_noise_ratio: float = 1.0
    per: Literal["weight", "layer"] = "weight"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per not in ("weight", "layer"):
            raise unknown("value of per", self.per, ("weight", "layer"))

    def __call__(self, initial: Weight) -> nn.Module:
        return _VariationalDropoutWeights(initial, self.max_noise_ratio, self.per == "layer")


class MeanField(_Guide, frozen=True, tag="mean-field"):
    """Each weight is an independent Gaussian, with a learned mean and scale. Its name is `"mean-field"`.

    Args:
        initial_scale: The standard deviation with which every weight starts.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior="normal:scale=1", guide=cbns.guides.MeanField())
        ```
    """

    initial_scale: float = 0.01

    def __call__(self, initial: Weight) -> nn.Module:
        return _MeanFieldWeights(initial, self.initial_scale)


class LowRank(_Guide, frozen=True, tag="low-rank"):
    """`MeanField`, with a few more directions in which all of a layer's weights vary together.

    Its name is `"low-rank"`.

    Args:
        rank: The number of those directions, up to 100.
        initial_scale: As for `MeanField`.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior="normal:scale=1", guide=cbns.guides.LowRank(rank=4))
        ```
    """

    rank: int = 8
    initial_scale: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank > MAX_RANK:
            raise InputError(f"the guide's rank must be at most {MAX_RANK}, not {self.rank:,}")

    def __call__(self, initial: Weight) -> nn.Module:
        return _LowRankWeights(initial, self.initial_scale, self.rank)


class Point(_Guide, frozen=True, tag="point"):
    """No posterior at all: the mode under a prior, and with none the maximum of the likelihood.

    Its name is `"point"`.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior="normal:scale=1", guide=cbns.guides.Point())
        ```
    """

    def __call__(self, initial: Weight) -> nn.Module:
        return _PointWeights(initial)


class NUTS(_Guide, frozen=True, tag="nuts"):
    """Draws from Markov chains, by the No-U-Turn Sampler, which are kept in place of a guide.

    The chains move in coordinates in which the prior is a standard Gaussian. A prior without a quantile
    function, such as Student's t, is only divided by its scale. Only `refit` takes it. Each step reads every
    example, so give `refit` few of them, and a small layer. Its name is `"nuts"`.

    Args:
        draws: How many are kept from each chain. All chains together may keep 4,000.
        warmup: The steps that each chain takes first, which are not kept.
        chains: The number of chains. `diagnose` needs two to judge whether they have mixed.
        max_tree_depth: A trajectory is doubled at most so many times.

    Example:
        ```python
        nuts = cbns.guides.NUTS(draws=300)
        sampled = model.refit(data["train"], layers="*.head.output", prior="normal", guide=nuts, examples=256)
        ```
    """

    draws: int = 100
    warmup: int = 50
    chains: int = 2
    max_tree_depth: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws * self.chains > MAX_STORED_DRAWS:
            raise InputError(f"NUTS keeps at most {MAX_STORED_DRAWS:,} draws of all chains together")

    def __call__(self, initial: Weight) -> nn.Module:
        return StoredDraws(initial.expand(self.chains, self.draws, -1, -1).clone())


class Autoguide(_Guide, frozen=True, tag="autoguide"):
    """One of Pyro's with its default settings, which a run can store by name."""

    called: str

    def __post_init__(self) -> None:
        if self.called not in AUTOGUIDES:
            raise unknown("autoguide", self.called, AUTOGUIDES)

    def __call__(self, model: object) -> nn.Module:
        # By default these start at the prior's mean, which may be infinite.
        start = {"init_loc_fn": autoguide.init_to_feasible} if self.called.endswith("Messenger") else {}
        return getattr(autoguide, self.called)(model, **start)

    def __repr__(self) -> str:
        return self.called


SingleGuide = VariationalDropout | MeanField | LowRank | Point | NUTS | Autoguide


class Mixture(_Guide, frozen=True, tag="mixture"):
    """An even mixture of fits from different starts, each with point weights of its own.

    One guide covers one mode of the posterior, and most of the doubt lies between modes. Each component is a
    whole copy of the layer's network, and takes as long to train as one. Its name is `"mixture"`.

    Args:
        components: How many, up to 64. By default 4, but 2 in perception. Where two networks differ, the
            smaller number must divide the larger.
        guide: That of each component. By default, what the layer would have without a mixture.

    Example:
        ```python
        model = cbns.CBNS(data.domain, prior="normal", guide=cbns.guides.Mixture(3, "mean-field"))
        ensemble = cbns.MLE(data.domain, guide="mixture")
        ```
    """

    components: int | None = None
    guide: SingleGuide | Custom | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.components or 1) > MAX_COMPONENTS:
            raise InputError(f"a mixture has at most {MAX_COMPONENTS} components, not {self.components:,}")


Guide = SingleGuide | Mixture


class _VariationalDropoutWeights(nn.Module):
    def __init__(self, initial: Tensor, max_noise_ratio: float, shared: bool) -> None:
        super().__init__()
        self.max_noise_ratio = max_noise_ratio
        self.loc = nn.Parameter(initial.clone())
        first = (_FIRST_NOISE - math.log(max(max_noise_ratio, 1))) / SCALE_GAIN
        self.raw_noise = nn.Parameter(initial.new_full(() if shared else initial.shape, first))

    def forward(self) -> dist.TorchDistribution:
        noise_ratio = self.max_noise_ratio * (SCALE_GAIN * self.raw_noise).sigmoid()
        return dist.Normal(self.loc, noise_ratio.sqrt() * magnitude(self.loc)).to_event(2)


class _MeanFieldWeights(nn.Module):
    def __init__(self, initial: Tensor, scale: float) -> None:
        super().__init__()
        self.loc = nn.Parameter(initial.clone())
        self.raw_noise = nn.Parameter(torch.full_like(initial, math.log(scale) / SCALE_GAIN))

    @property
    def scale(self) -> Tensor:
        return (SCALE_GAIN * self.raw_noise).exp()

    def forward(self) -> dist.TorchDistribution:
        return dist.Normal(self.loc, self.scale).to_event(2)


class _LowRankWeights(_MeanFieldWeights):
    def __init__(self, initial: Tensor, scale: float, rank: int) -> None:
        super().__init__(initial, scale)
        self.directions = nn.Parameter(initial.new_empty(*initial.shape, rank).normal_(0, 0.01))

    def forward(self) -> dist.TorchDistribution:
        # In units of each weight's own scale, so that one step size suits every prior.
        return LowRankNormal(self.loc, self.scale, self.scale[..., None] * self.directions)


class _PointWeights(nn.Module):
    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.loc = nn.Parameter(initial.clone())

    def forward(self) -> dist.TorchDistribution:
        return dist.Delta(self.loc, event_dim=2)


class StoredDraws(nn.Module):
    draws: Tensor  # chains, draws, outputs, inputs

    def __init__(self, draws: Tensor) -> None:
        super().__init__()
        self.register_buffer("draws", draws)

    def forward(self) -> dist.TorchDistribution:
        draws = self.draws.flatten(0, 1)
        return dist.Empirical(draws, draws.new_zeros(len(draws)))
