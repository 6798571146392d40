"""A network's parameters as Pyro sites, without the global store, which would couple two models."""

import weakref
from typing import Any, TypeVar

from pyro.distributions import constraints
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from cbns.executors.errors import require_shape

Network = TypeVar("Network", bound=nn.Module)
Values = dict[int, Tensor]  # by the id of the parameter that each stands in for


def module(name: str, network: Network) -> Network:
    """Like `pyro.module`: each parameter becomes a site, which `SVI` updates and handlers can replace.

    Args:
        name: The prefix of the sites. Use the network's name in its model.
        network: Any torch module.

    Returns:
        The network to call. If a handler replaced a parameter, it is a copy that has the handler's value.

    Example:
        ```python
        embed = torch.nn.EmbeddingBag(100, 16)
        features = cbns.module("embed", embed)(torch.tensor([[4, 7, 2]]))
        ```
    """
    return with_values(network, parameter_sites(name, network))


def parameter_sites(name: str, network: nn.Module) -> Values:
    """Gives the values that handlers put in the parameters' place."""
    values = {}
    for site, parameter in network.named_parameters(name):
        mark_unconstrained(parameter)
        value = _param(site, parameter, constraint=constraints.real, event_dim=None, name=site)
        if value is not parameter:
            require_shape(f"the value of {site}", value, parameter.shape)
            values[id(parameter)] = value
    return values


def mark_unconstrained(parameter: nn.Parameter) -> None:
    """`SVI` asks each site's value for the tensor that it is to update."""
    parameter.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]


def with_values(network: Network, values: Values) -> Network:
    """A copy, not a swap during the call, since a distribution runs its network after the model ends."""
    if not values:
        return network
    twin = sharing_copy(network)
    vars(twin)["_parameters"] = {name: values.get(id(one), one) for name, one in network._parameters.items()}
    vars(twin)["_modules"] = {
        name: None if child is None else with_values(child, values)
        for name, child in network._modules.items()
    }
    return twin


def sharing_copy(network: Network) -> Network:
    """`copy.copy` would ask an autoguide for its state, which makes the original forget its model."""
    twin = object.__new__(type(network))
    vars(twin).update(vars(network))
    return twin


@effectful(type="param")
def _param(name: str, /, parameter: nn.Parameter, **site: Any) -> nn.Parameter:
    return parameter
