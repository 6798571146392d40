"""Shows a module's parameters to Pyro without the global store, which would couple two models."""

import weakref
from typing import Any

from pyro.distributions import constraints
from pyro.poutine.runtime import effectful
from torch import nn


@effectful(type="param")
def _own_param(name: str, /, parameter: nn.Parameter, **site: Any) -> nn.Parameter:
    return parameter


def declare_parameters(prefix: str, module: nn.Module) -> None:
    """Like `pyro.module`: one `param` site for each, so that stock `SVI` finds and updates them."""
    for name, parameter in module.named_parameters(prefix):
        parameter.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]
        _own_param(name, parameter, constraint=constraints.real, event_dim=None, name=name)
