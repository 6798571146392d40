"""Which priors and guides cannot be trained together, and why. Each is tried once to find out."""

import logging

import pyro
from pyro.distributions import constraints
from torch.distributions import Distribution, biject_to, identity_transform

from cbns.executors.errors import InputError, first_call
from cbns.guides.adapters import PyroGuide, WeightGuide, is_autoguide, layer_guide
from cbns.guides.families import NUTS, Guide
from cbns.guides.model_guides import is_point, sites_of
from cbns.models.priors import Weight, WeightPrior, flat_prior, is_improper, look_at

_FORMS = {
    "prior": "A prior is a function of one argument, a tensor like the weight",
    "guide": "A guide is a function of the initial weight, or of the layer's model",
}

_log = logging.getLogger("cbns")


def require_prior(prior: WeightPrior, like: Weight) -> None:
    with first_call("prior", _FORMS["prior"]):
        weights, sites = look_at(prior, like)
    if not isinstance(weights, Distribution):
        raise InputError(f"the prior must give a distribution, not {type(weights).__name__}")
    if weights.event_shape != like.shape or weights.batch_shape:
        raise InputError(
            f"the prior's event shape must be the weight's, {tuple(like.shape)}, "
            f"not {tuple(weights.event_shape)}; use .to_event(2)"
        )
    if any(
        distribution.support and distribution.support.is_discrete
        for distribution in (weights, *(s["fn"] for s in sites.values()))
    ):
        raise InputError(
            "the prior has discrete values, which no gradient can fit; sum them out in a mixture"
        )


def require_pair(prior: WeightPrior, family: WeightGuide, like: Weight) -> None:
    require_prior(prior, like)
    weights, own_sites = look_at(prior, like)
    log_uniform = prior is not flat_prior and is_improper(weights)
    if isinstance(family, NUTS):
        if log_uniform:
            raise InputError(_infinite_mass("NUTS sticks in"))
        return
    hint = "Some autoguides need a prior with a finite mean, or settings of their own"
    with (
        pyro.get_param_store().scope(),
        first_call("guide", hint if is_autoguide(family) else _FORMS["guide"]),
    ):
        layer = layer_guide(family, prior, like)
        drawn, automatic = sites_of(layer, like.shape), isinstance(layer, PyroGuide) and layer.of_model
        inside = weights.support.check(drawn["weight"].sample()).all()
    if not all(distribution.has_rsample for distribution in drawn.values()):
        raise InputError(
            "the guide has a distribution without rsample, so the data would give it no gradient"
        )
    if is_point(drawn) and own_sites:
        raise InputError(
            "a hierarchical prior has no mode, as its density grows without limit when its scale shrinks; "
            "choose a guide with noise, such as mean-field"
        )
    if is_point(drawn) and log_uniform:
        if automatic or isinstance(family, Guide):
            raise InputError(_infinite_mass("a point estimate falls into"))
        _log.warning(f"Your guide is a point, and {_infinite_mass('it falls into')}.")
    if not automatic and not _is_real(weights.support) and (isinstance(family, Guide) or not inside):
        raise InputError(
            "the prior rules out some weights, and the guide does not, so their KL is infinite; "
            "choose an autoguide, such as auto-normal"
        )


def _infinite_mass(harm: str) -> str:
    return (
        f"the log-uniform prior has infinite mass at 0, which {harm}; choose a proper prior, such as normal"
    )


def _is_real(support: constraints.Constraint) -> bool:
    inner = getattr(support, "base_constraint", None)
    return _is_real(inner) if inner else biject_to(support) is identity_transform
