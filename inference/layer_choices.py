"""Reads the `prior` and `guide` that a user gives: one for all random layers, or one for each."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from msgspec.structs import fields
from pyro.infer import autoguide
from torch.distributions import Distribution

from cbns.executors.errors import InputError, located, unknown
from cbns.guides.adapters import WeightGuide, is_autoguide
from cbns.guides.families import AUTOGUIDES, Autoguide, Guide, Point, VariationalDropout
from cbns.guides.pairs import require_pair
from cbns.inference.config import Config, Custom, GuideByLayer, PriorByLayer, by_name
from cbns.inference.randomness import seed_of, seeded
from cbns.models.bayesian import Model
from cbns.models.named import Named
from cbns.models.priors import FixedPrior, LogUniform, Prior, WeightPrior, fingerprint, flat_prior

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
class LayerChoices:
    """By random layer. A prior of None is flat, and a guide of None is a point."""

    priors: dict[str, Any]
    guides: dict[str, Any]

    @classmethod
    def of(
        cls, layers: Sequence[str], prior: PriorChoice, guide: GuideChoice, random_by_default: bool
    ) -> "LayerChoices":
        if not layers and (prior is not None or guide is not None):
            raise InputError("a prior or a guide needs a random layer, and the method's layer_names has none")
        priors, guides = per_layer(layers, "prior", prior), per_layer(layers, "guide", guide)
        for kind, chosen in {"prior": priors, "guide": guides}.items():
            if missing := next((one for one in chosen.values() if isinstance(one, Custom)), None):
                raise InputError(
                    f"the run was made with the {kind} {missing}, which only Python can give again"
                )
        for layer in layers:
            if random_by_default or priors[layer] is not None or guides[layer] is not None:
                guides[layer] = VariationalDropout() if guides[layer] is None else guides[layer]
                if priors[layer] is None and not isinstance(guides[layer], Point):
                    priors[layer] = LogUniform()
        return cls(priors, guides)

    def changed(self, prior: PriorChoice, guide: GuideChoice, random_by_default: bool) -> "LayerChoices":
        layers = list(self.priors)
        priors, guides = per_layer(layers, "prior", prior), per_layer(layers, "guide", guide)
        for layer in layers:
            # As in a new model, a point estimate does without the default prior.
            flat = isinstance(guides[layer], Point) and isinstance(self.priors[layer], LogUniform)
            priors[layer] = self.priors[layer] if priors[layer] is None and not flat else priors[layer]
            guides[layer] = self.guides[layer] if guides[layer] is None else guides[layer]
        return self.of(layers, priors, guides, random_by_default)

    @property
    def densities(self) -> dict[str, WeightPrior]:
        return {layer: flat_prior if prior is None else prior for layer, prior in self.priors.items()}

    @property
    def families(self) -> dict[str, WeightGuide]:
        return {layer: Point() if guide is None else guide for layer, guide in self.guides.items()}

    def require_trainable(self, model: Model | None = None) -> None:
        """Before a `model` gives the layers their shapes, only built-in priors and guides can be judged."""
        for layer in self.priors:
            if model or all(isinstance(chosen[layer], Named | None) for chosen in (self.priors, self.guides)):
                with located(f"the {layer} layer"), seeded(torch.device("cpu"), "pair"):
                    like = torch.zeros(model.random_head(layer).weight_shape if model else (1, 1))
                    require_pair(self.densities[layer], self.families[layer], like)

    def stored(self, kl_weight: float) -> dict[str, Any]:
        """As the fields of a `Config`."""
        if kl_weight != 1 and all(guide is None for guide in self.guides.values()):
            raise InputError("kl_weight needs a prior or a guide on the weights; the program's KL has beta")
        found: dict[str, Any] = {"kl_weight": kl_weight}
        for kind, chosen, by_layer in (
            ("prior", self.priors, PriorByLayer),
            ("guide", self.guides, GuideByLayer),
        ):
            each = {layer: _stored(choice) for layer, choice in chosen.items()}
            first = next(iter(each.values()), None)
            found[kind] = first if all(choice == first for choice in each.values()) else by_layer(each)
        return found


def per_layer(layers: Sequence[str], kind: str, choice: Any) -> dict[str, Any]:
    choice = choice.layers if isinstance(choice, PriorByLayer | GuideByLayer) else choice
    if not isinstance(choice, Mapping):
        return dict.fromkeys(layers, _one(kind, choice))
    for layer in choice:
        if layer not in layers:
            raise unknown("layer", layer, layers)
    return {layer: _one(kind, choice.get(layer)) for layer in layers}


def with_own_code(layers: Sequence[str], kind: str, stored: Any, given: Any) -> dict[str, Any] | None:
    """What to open a run with. One prior or guide, given for all layers, stands for the user's own."""
    kept, chosen = per_layer(layers, kind, stored), per_layer(layers, kind, given)
    mixed = not isinstance(given, Mapping) and any(isinstance(one, Custom) for one in kept.values())
    for layer, one in kept.items():
        if isinstance(one, Custom) and chosen[layer] is None:
            raise InputError(f"made with the {kind} {one.called}; pass it as {kind}=")
        if chosen[layer] is None or (mixed and not isinstance(one, Custom)):
            chosen[layer] = one
    return chosen or None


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
    of_other_kind = isinstance(choice, Named | Distribution) or (kind == "prior" and is_autoguide(choice))
    if of_other_kind or not callable(choice):
        wanted = "a distribution" if kind == "prior" else "an autoguide"
        raise InputError(
            f"the {kind} must be one of cbns.{kind}s, its name, {wanted} or your own function, not {choice!r}"
        )
    name = getattr(choice, "__name__", "")
    return Autoguide(name) if name in AUTOGUIDES and choice is getattr(autoguide, name) else choice


def _named(kind: str, text: str) -> Named:
    """Such as `student-t` or `student-t:scale=0.1,df=3`."""
    name, _, settings = text.partition(":")
    known = _FAMILIES[kind] | (_AUTOGUIDES if kind == "guide" else {})
    family = {_letters(str(tag)): made for tag, made in known.items()}.get(_letters(name))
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
    if isinstance(choice, partial) and is_autoguide(choice.func):
        numbers = (
            f"{key}={value}" for key, value in choice.keywords.items() if isinstance(value, int | float)
        )
        return Custom(f"{choice.func.__name__}({', '.join(numbers)})")
    return by_name(choice)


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


def prior_fingerprints(model: Model, config: Config) -> dict[str, float]:
    """By layer, for each prior that is the user's own."""
    found = {}
    for layer, prior in model.priors.items():
        if isinstance(config.of_layer(layer)[0], Custom):
            # Some distributions have no support to find a point in.
            with seeded(model.device, "fingerprint"), suppress(NotImplementedError):
                found[layer] = fingerprint(prior, model.random_head(layer).weight_template())
    return {layer: value for layer, value in found.items() if math.isfinite(value)}
