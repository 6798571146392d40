"""Reads the `prior` and `guide` that a user gives: one for both random layers, or one for each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from msgspec.structs import asdict, fields
from pyro.infer import autoguide
from torch.distributions import Distribution

from cbns.executors.errors import InputError, located, unknown
from cbns.guides.adapters import WeightGuide, takes_model
from cbns.guides.families import AUTOGUIDES, Autoguide, Guide, Point, VariationalDropout
from cbns.guides.pairs import require_pair
from cbns.inference.config import Custom, GuideByLayer, ModelOptions, PriorByLayer
from cbns.inference.randomness import seed_of, seeded
from cbns.models.bayesian import PARTS
from cbns.models.named import Named
from cbns.models.priors import FixedPrior, LogUniform, Prior, WeightPrior, flat_prior

OnePrior = WeightPrior | Distribution | str | None
OneGuide = WeightGuide | str | None
PriorChoice = OnePrior | Mapping[str, OnePrior]
GuideChoice = OneGuide | Mapping[str, OneGuide]

_FAMILIES = {
    "prior": {family.__struct_config__.tag: family for family in get_args(Prior)},
    "guide": {family.__struct_config__.tag: family for family in get_args(Guide) if family is not Autoguide},
}
_AUTOGUIDES = {
    re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "-", name).lower(): name for name in AUTOGUIDES
}


@dataclass(frozen=True)
class Layers:
    """By part. A prior of None is flat, and a guide of None is a point."""

    priors: dict[str, Any]
    guides: dict[str, Any]

    @classmethod
    def of(cls, prior: PriorChoice, guide: GuideChoice, random_by_default: bool) -> "Layers":
        priors, guides = per_layer("prior", prior), per_layer("guide", guide)
        for kind, own in {"prior": priors, "guide": guides}.items():
            if missing := next((one for one in own.values() if isinstance(one, Custom)), None):
                raise InputError(
                    f"the run was made with the {kind} {missing}, which only Python can give again"
                )
        for part in PARTS:
            if random_by_default or priors[part] is not None or guides[part] is not None:
                guides[part] = VariationalDropout() if guides[part] is None else guides[part]
                if priors[part] is None and not isinstance(guides[part], Point):
                    priors[part] = LogUniform()
        return cls(priors, guides)

    def changed(self, prior: PriorChoice, guide: GuideChoice, random_by_default: bool) -> "Layers":
        priors, guides = per_layer("prior", prior), per_layer("guide", guide)
        for part in PARTS:
            # As in a new model, a point estimate does without the default prior.
            flat = isinstance(guides[part], Point) and isinstance(self.priors[part], LogUniform)
            priors[part] = self.priors[part] if priors[part] is None and not flat else priors[part]
            guides[part] = self.guides[part] if guides[part] is None else guides[part]
        return self.of(priors, guides, random_by_default)

    @property
    def densities(self) -> dict[str, WeightPrior]:
        return {part: flat_prior if prior is None else prior for part, prior in self.priors.items()}

    @property
    def families(self) -> dict[str, WeightGuide]:
        return {part: Point() if guide is None else guide for part, guide in self.guides.items()}

    def require_trainable(self, shapes: Mapping[str, tuple[int, int]] | None = None) -> None:
        """Before the layers' `shapes` are known, only the built-in priors and guides can be judged."""
        for part in PARTS:
            if shapes or all(isinstance(own[part], Named | None) for own in (self.priors, self.guides)):
                with located(f"the {part} layer"), seeded(torch.device("cpu"), "pair"):
                    like = torch.zeros(shapes[part] if shapes else (1, 1))
                    require_pair(self.densities[part], self.families[part], like)

    def options(self, kl_weight: float, backbone: object) -> ModelOptions:
        if kl_weight != 1 and all(guide is None for guide in self.guides.values()):
            raise InputError("kl_weight needs a prior or a guide on the weights; the program's KL has beta")
        priors, guides = ([_stored(own[part]) for part in PARTS] for own in (self.priors, self.guides))
        return ModelOptions(
            priors[0] if priors[0] == priors[1] else PriorByLayer(*priors),
            guides[0] if guides[0] == guides[1] else GuideByLayer(*guides),
            kl_weight,
            str(backbone) if backbone else None,
        )


def per_layer(kind: str, choice: Any) -> dict[str, Any]:
    choice = asdict(choice) if isinstance(choice, PriorByLayer | GuideByLayer) else choice
    if not isinstance(choice, Mapping):
        return dict.fromkeys(PARTS, _one(kind, choice))
    for part in choice:
        if part not in PARTS:
            raise unknown("layer", part, PARTS)
    return {part: _one(kind, choice.get(part)) for part in PARTS}


def with_own_code(place: object, kind: str, stored: Any, given: Any) -> dict[str, Any]:
    """What to open a run with. One prior or guide, given for both layers, stands for the user's own."""
    kept, own = per_layer(kind, stored), per_layer(kind, given)
    mixed = not isinstance(given, Mapping) and any(isinstance(one, Custom) for one in kept.values())
    for part, one in kept.items():
        if isinstance(one, Custom) and own[part] is None:
            raise InputError(f"{place}: made with the {kind} {one.called}; pass it as {kind}=")
        if own[part] is None or (mixed and not isinstance(one, Custom)):
            own[part] = one
    return own


def _one(kind: str, choice: Any) -> Any:
    if isinstance(choice, str):
        return _named(kind, choice)
    if choice is None or isinstance(choice, Custom) or (isinstance(choice, Named) and choice.kind == kind):
        return choice
    if isinstance(choice, type) and issubclass(choice, Named | Distribution):
        raise InputError(f"the {kind} must be an instance: write {choice.__name__}(...)")
    if kind == "prior" and isinstance(choice, Distribution):
        return FixedPrior(choice)
    if isinstance(choice, autoguide.AutoGuide | autoguide.AutoMessenger):
        raise InputError(f"give the class {type(choice).__name__}, or a function of the model that makes one")
    of_other_kind = isinstance(choice, Named | Distribution) or (kind == "prior" and _is_autoguide(choice))
    if of_other_kind or not callable(choice):
        own = "a distribution" if kind == "prior" else "an autoguide"
        raise InputError(
            f"the {kind} must be one of cbns.{kind}s, its name, {own} or your own function, not {choice!r}"
        )
    name = getattr(choice, "__name__", "")
    return Autoguide(name) if name in AUTOGUIDES and choice is getattr(autoguide, name) else choice


def _is_autoguide(choice: Any) -> bool:
    return isinstance(choice, type) and takes_model(choice)


def _named(kind: str, text: str) -> Named:
    """Such as `student-t` or `student-t:scale=0.1,df=3`."""
    name, _, settings = text.partition(":")
    known = _FAMILIES[kind] | (_AUTOGUIDES if kind == "guide" else {})
    family = {_letters(str(own)): made for own, made in known.items()}.get(_letters(name))
    if family is None:
        raise unknown(kind, name.strip(), map(str, known))
    names = {} if isinstance(family, str) else {_letters(field.name): field.name for field in fields(family)}
    given = {}
    for setting in filter(str.strip, settings.split(",")):
        key, _, value = setting.partition("=")
        if _letters(key) not in names:
            raise unknown(f"setting of {name.strip()}", key.strip(), names.values())
        try:
            given[names[_letters(key)]] = value.strip().lower() if _letters(key) == "per" else float(value)
        except ValueError:
            raise InputError(f"the {kind}'s {key.strip()} must be a number, not {value.strip()!r}") from None
    return Autoguide(family) if isinstance(family, str) else family(**given)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _stored(choice: Any) -> Any:
    if isinstance(choice, Named | Custom | None):
        return choice
    if isinstance(choice, FixedPrior):
        return Custom(_described(choice.distribution))
    if isinstance(choice, partial) and _is_autoguide(choice.func):
        numbers = (f"{key}={own}" for key, own in choice.keywords.items() if isinstance(own, int | float))
        return Custom(f"{choice.func.__name__}({', '.join(numbers)})")
    return Custom(getattr(choice, "__name__", type(choice).__name__))


def _described(distribution: Distribution) -> str:
    """With its parameters, so that a run is not opened under another distribution of the same family."""
    parts = []
    for name, value in vars(distribution).items():
        if isinstance(value, Distribution) and (not distribution.arg_constraints or name == "base_dist"):
            parts.append(_described(value))
        elif name in distribution.arg_constraints and isinstance(value, torch.Tensor):
            same = bool((value == value.flatten()[0]).all())
            number = f"{value.flatten()[0].item():.6g}" if same else f"<{seed_of(value.tolist()):x}>"
            parts.append(f"{name}={number}")
    return f"{type(distribution).__name__}({', '.join(parts)})"
