"""Which priors and guides cannot be trained together, and why."""

import pyro
from pyro.distributions import constraints
from pyro.infer import autoguide
from torch import nn
from torch.distributions import Distribution, biject_to, identity_transform

from cbns.executors.errors import InputError
from cbns.guides.pyro_guides import WeightGuide, takes_model
from cbns.guides.weights import NUTS, Guide, Point
from cbns.models.priors import Weight, WeightPrior, flat_prior, is_improper, look_at

_MODES = (autoguide.AutoDelta, autoguide.AutoLaplaceApproximation)


def require_prior(prior: WeightPrior, like: Weight) -> None:
    with pyro.get_param_store().scope():
        weights, sites = look_at(prior, like)
    if not isinstance(weights, Distribution):
        raise InputError(f"the prior must give a distribution, not {type(weights).__name__}")
    if weights.event_shape != like.shape or weights.batch_shape:
        raise InputError(
            f"the prior's event shape must be the weight's, {tuple(like.shape)}, "
            f"not {tuple(weights.event_shape)}; use .to_event(2)"
        )
    if any(site["type"] == "param" for site in sites.values()):
        raise InputError("a prior's pyro.param is never trained; draw it with pyro.sample instead")
    if any(own.support and own.support.is_discrete for own in (weights, *(s["fn"] for s in sites.values()))):
        raise InputError(
            "the prior has discrete values, which no gradient can fit; sum them out in a mixture"
        )


def require_pair(prior: WeightPrior, family: WeightGuide, like: Weight) -> None:
    require_prior(prior, like)
    weights, sites = look_at(prior, like)
    point = isinstance(family, Point) or (takes_model(family) and _finds_mode(family))
    if prior is not flat_prior and is_improper(weights) and (point or isinstance(family, NUTS)):
        harm = "a point estimate falls into" if point else "NUTS sticks in"
        raise InputError(
            f"the log-uniform prior has infinite mass at 0, which {harm}; "
            "choose a proper prior, such as normal"
        )
    if point and sites:
        raise InputError(
            "a hierarchical prior has no mode, as its density grows without limit when its scale shrinks; "
            "choose a guide with noise, such as mean-field"
        )
    everywhere = isinstance(family, Guide) and not isinstance(family, NUTS) and not takes_model(family)
    if everywhere and not _is_real(weights.support):
        raise InputError(
            f"the prior rules out some weights, and {type(family).__name__} does not, so their KL is "
            "infinite; choose an autoguide, such as auto-normal"
        )


def _finds_mode(family: WeightGuide) -> bool:
    made = family(lambda: None)
    return isinstance(made, nn.Module) and any(isinstance(module, _MODES) for module in made.modules())


def _is_real(support: constraints.Constraint) -> bool:
    inner = getattr(support, "base_constraint", None)
    return _is_real(inner) if inner else biject_to(support) is identity_transform
