"""A network's parameters as Pyro sites, without the global store, which would couple two models."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import pyro
from pyro import poutine
from pyro.distributions import constraints
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from cbns.executors.errors import InputError, require_shape

Network = TypeVar("Network", bound=nn.Module)
Values = dict[int, Tensor]  # by the id of the parameter that each stands in for


class RandomWeight(NamedTuple):
    """The mark on a parameter whose place is taken by the draws of a random layer."""

    layer: str
    draw: Callable[[], Tensor]


def module(name: str, network: Network) -> Network:
    """Like `pyro.module`: each parameter becomes a site, which `SVI` updates and handlers can replace.

    A weight that the user has made random is drawn here, so call this once for a network, outside any plate.

    Args:
        name: The prefix of the sites. Use the network's name in its model.
        network: Any torch module.

    Returns:
        The network to call. It is a copy if a weight was drawn, or if a handler replaced a parameter.

    Example:
        ```python
        embed = torch.nn.EmbeddingBag(100, 16)
        features = cbns.module("embed", embed)(torch.tensor([[4, 7, 2]]))
        ```
    """
    return with_draws(with_values(network, parameter_sites(name, network)), lambda mark: mark.draw())


def random_weights(network: nn.Module) -> dict[RandomWeight, nn.Parameter]:
    return {mark: one for one in network.parameters() if (mark := getattr(one, "random", None))}


def with_draws(network: Network, draw: Callable[[RandomWeight], Tensor | None]) -> Network:
    """A draw is a matrix, with a row for each of the weight's first axis."""
    values = {}
    for mark, parameter in random_weights(network).items():
        if (drawn := draw(mark)) is not None:
            each = drawn.reshape(-1, *parameter.shape)
            if len(each) > 1 and not (each == each[0]).all():
                raise InputError(
                    f"the layer {mark.layer} lies below a head, so it takes one draw at a time; "
                    "draw it outside any plate, and give Predictive parallel=False"
                )
            values[id(parameter)] = each[0]
    return with_values(network, values)


def parameter_sites(name: str, network: nn.Module) -> Values:
    """Gives the values that handlers put in the parameters' place."""
    values = {}
    for site, parameter in network.named_parameters(name):
        if hasattr(parameter, "random") or not isinstance(parameter, nn.Parameter):  # or a draw in its place
            continue
        mark_unconstrained(parameter)
        value = _param(site, parameter, constraint=constraints.real, event_dim=None, name=site)
        if value is not parameter:
            require_shape(f"the value of {site}", value, parameter.shape)
            values[id(parameter)] = value
    return values


def mark_unconstrained(parameter: nn.Parameter) -> None:
    """`SVI` asks each site's value for the tensor that it is to update."""
    parameter.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]


@contextmanager
def private_store(parameters: Mapping[str, nn.Parameter], supports: Mapping[str, Any]) -> Iterator[None]:
    """In which `pyro.param` finds these, unconstrained."""
    store = pyro.get_param_store().scope({"params": dict(parameters), "constraints": dict(supports)})
    with poutine.block(hide_types=["param"]), store:
        yield
    for parameter in parameters.values():  # a store that is closed takes the mark away
        mark_unconstrained(parameter)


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
