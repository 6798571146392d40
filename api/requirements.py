"""What an estimator asks of its class, its arguments and a run. Each refusal says what was expected."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from inspect import signature
from typing import Any

from msgspec import structs

from cbns.domains.boxes.photos import PHOTOS
from cbns.executors.declarations import Operation
from cbns.executors.domain import Domain
from cbns.executors.errors import InputError
from cbns.executors.operations import require_runnable
from cbns.inference.svi import Stage
from cbns.models.named import Custom
from cbns.runs.state import FitState

_log = logging.getLogger("cbns")


def require_method(kind: type, base: type) -> None:
    """A subclass must supply what the `base` leaves open."""
    lacking = [verb for verb in ("build", "stages") if getattr(kind, verb) is getattr(base, verb)]
    if not isinstance(getattr(kind, "name", None), str) or lacking:
        raise InputError(
            f"a method needs a name, build and stages, but {kind.__name__} has no {(lacking or ['name'])[0]}"
        )
    layers: Any = getattr(kind, "layer_names", ())
    if isinstance(layers, str) or not all(isinstance(name, str) and name.isidentifier() for name in layers):
        raise InputError(f"layer_names must be a tuple of the model's attributes, not {layers!r}")


def warn_of_unstored_arguments(kind: type, config: Any) -> None:
    _, *arguments = signature(kind).parameters.values()
    for one in arguments:
        if one.kind is not one.VAR_KEYWORD and one.name not in ("device", *config.__struct_fields__):
            _log.warning(
                f"{kind.__name__}'s argument {one.name!r} is no field of its config_class, "
                "so a run does not store it, and load cannot give it."
            )


def named_stages(stages: object) -> Iterator[Stage]:
    """A run knows its stages by their names."""
    if not isinstance(stages, Iterable):
        raise InputError(f"stages must yield each cbns.Stage, but it returned {type(stages).__name__}")
    names = set()
    for stage in stages:
        if not isinstance(stage, Stage):
            raise InputError(f"stages must yield cbns.Stage, not {type(stage).__name__}")
        if stage.name in names:
            raise InputError(f"each stage needs its own name, but two are called {stage.name!r}")
        names.add(stage.name)
        yield stage


def require_domain(kind: type, domain: object) -> None:
    if not isinstance(domain, Domain):
        raise InputError(f"{kind.__name__} takes a domain, such as data.domain, not {type(domain).__name__}")
    require_runnable(domain)


def require_covered(ours: Domain, model: str, other: Domain, source: object) -> None:
    if ours.covers(other):
        return
    if ours == other:
        order = ", ".join([*ours.attributes, *ours.relations])
        raise InputError(f"{source}: {model} needs the domain's names in this order: {order}")
    theirs = "another of that name" if other.name == ours.name else repr(other.name)
    hint = "; the shipped model for that is --model photos" * (other == PHOTOS)
    raise InputError(f"{model} is for the domain {ours.name!r}, but {source} is for {theirs}{hint}")


def require_turn(state: FitState, stages: Sequence[str], place: object, force: bool) -> None:
    """The last of `stages` is wanted, and the others come before it."""
    *earlier, stage = stages
    for name in earlier:
        if not state.is_done(name):
            raise InputError(f"{place}: {stage} needs {name} to be finished first")
    if state.is_done(stage):
        if force:
            raise InputError(f"{place}: {stage} cannot be undone; run it on a copy made before it began")
        _log.warning(f"{place}: {stage} is finished already, and is not run again.")


def backbone_name(backbone: object) -> str | None:
    if backbone is not None and not isinstance(backbone, str | os.PathLike):
        raise InputError(
            f"backbone takes the name or the file of a ResNet, not {type(backbone).__name__}; "
            "give a network of your own as perception="
        )
    return str(backbone) if backbone else None


def with_code(options: Mapping[str, Any], code: Mapping[str, Any], method: str) -> dict[str, Any]:
    """A stored config's fields, with the user's `code` in place of its names."""
    given = {name: value for name, value in code.items() if value is not None}
    if foreign := [name for name in given if name not in options]:
        raise InputError(f"{foreign[0]} is not an option of the method {method}")
    for name, value in options.items():
        if isinstance(value, Custom) and name not in given:
            raise InputError(f"made with the {name} {value.called}; pass it as {name}=")
    return {**options, **given}


def with_functions(domain: Domain, operations: Iterable[Operation] | Operation) -> Domain:
    """A stored domain, with the user's operations in place of their signatures."""
    several = list(operations) if isinstance(operations, Iterable) else [operations]
    if wrong := [one for one in several if not isinstance(one, Operation)]:
        raise InputError(f"operations takes what cbns.operation gives, not {wrong[0]!r}")
    given = {operation.name: operation for operation in several}
    for stored in domain.declared:
        if stored.name not in given:
            raise InputError(f"made with the operation {stored.name}; pass it as operations=[{stored.name}]")
        if (given[stored.name].signature, given[stored.name].needs) != (stored.signature, stored.needs):
            raise InputError(
                f"its operation {stored.name} takes {stored.inputs} and gives {stored.output}, "
                "but this one differs"
            )
    return structs.replace(domain, declared=tuple(given[stored.name] for stored in domain.declared))
