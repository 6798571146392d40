"""Reads the `prior` and `guide` that a user gives: one for the heads, or one for each layer that is named."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from msgspec.structs import asdict, fields, replace
from pyro.infer import autoguide
from torch.distributions import Distribution

from cbns.executors.errors import InputError, PastLimit, located, unknown
from cbns.guides.adapters import WeightGuide, is_autoguide
from cbns.guides.families import AUTOGUIDES, NUTS, Autoguide, Guide, Mixture, Point, VariationalDropout
from cbns.guides.pairs import require_pair
from cbns.inference.config import ByLayer, Config, GuideByLayer, PriorByLayer, by_name
from cbns.inference.layer_names import Layers
from cbns.inference.randomness import seed_of, seeded
from cbns.models.bayesian import Model, is_head, network_of
from cbns.models.named import Custom, Named
from cbns.models.priors import (
    FixedPrior,
    Horseshoe,
    LogUniform,
    Prior,
    ScaleMixture,
    WeightPrior,
    fingerprint,
    flat_prior,
    is_improper,
    look_at,
)
from cbns.models.program_model import PARSER, PERCEPTION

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
_SETTINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "per": (str, "a word"),
    "centred": (lambda text: bool(("false", "true").index(text)), "true or false"),
}
MOST_BYTES = 8e9
_BYTES_IN_TRAINING = 32  # of a number: itself, its gradient, Adam's two moments, and a checkpoint's copies
# Chosen by `benchmarks/choose_default.py`. Perception has fewer components, as it takes most of the training.
_USUAL = {PARSER: Mixture(4, VariationalDropout(4.0)), PERCEPTION: Mixture(2, VariationalDropout())}
_USUAL_ELSEWHERE = Mixture(4)


@dataclass(frozen=True)
class LayerChoices:
    """By random layer, the heads first. A prior of None is flat, and a guide of None is a point."""

    priors: dict[str, Any]
    guides: dict[str, Any]  # of one component
    components: dict[str, int]  # by network

    @classmethod
    def of(
        cls,
        layers: Layers,
        prior: PriorChoice,
        guide: GuideChoice,
        random_by_default: bool,
        mixture_by_default: bool = False,
    ) -> "LayerChoices":
        if not layers.heads and any(not isinstance(one, Mapping | ByLayer | None) for one in (prior, guide)):
            raise InputError(
                "a prior or a guide needs a random layer, and the method's layer_names has none; "
                "name layers in a dictionary, as in {'*': ...}"
            )
        priors, guides = per_layer(layers, "prior", prior), per_layer(layers, "guide", guide)
        names, components = [*dict.fromkeys([*priors, *guides])], dict[str, int]()
        priors, guides = ({layer: chosen.get(layer) for layer in names} for chosen in (priors, guides))
        for layer in names:
            network, given = network_of(layer), guides[layer]
            if isinstance(given, Mixture) or (given is None and is_head(layer) and mixture_by_default):
                usual = _USUAL.get(network, _USUAL_ELSEWHERE)
                given = given or Mixture()
                guides[layer] = given.guide or (
                    usual.guide if mixture_by_default and is_head(layer) else None
                )
                components[network] = max(
                    components.get(network, 1), given.components or usual.components or 1
                )
            components.setdefault(network, 1)
            if random_by_default or priors[layer] is not None or guides[layer] is not None:
                guides[layer] = VariationalDropout() if guides[layer] is None else guides[layer]
                if priors[layer] is None and not isinstance(guides[layer], Point):
                    priors[layer] = LogUniform()
        for kind, chosen in {"prior": priors, "guide": guides}.items():
            if missing := next((one for one in chosen.values() if isinstance(one, Custom)), None):
                raise InputError(
                    f"the run was made with the {kind} {missing}, which only Python can give again"
                )
        if any(max(components.values()) % count for count in components.values()):
            counts = " and ".join(f"{count} in {network}" for network, count in components.items())
            raise InputError(f"each number of components must divide the largest, but there are {counts}")
        return cls(priors, guides, components)

    def changed(
        self, layers: Layers, prior: PriorChoice, guide: GuideChoice, random_by_default: bool
    ) -> "LayerChoices":
        """A head's guide that is no mixture leaves its network one component."""
        priors, guides = per_layer(layers, "prior", prior), per_layer(layers, "guide", guide)
        for layer in dict.fromkeys([*self.priors, *priors, *guides]):
            given, count = guides.get(layer), self.components.get(network_of(layer), 1)
            if not isinstance(given, Mixture):
                given = Mixture(1 if given is not None and is_head(layer) else None, given)
            if (given.components or 0) > count:
                raise InputError(
                    f"{network_of(layer)} has {count} components, and a refit cannot make "
                    f"{given.components}, as each has feature networks of its own; fit a new model"
                )
            usual = count if is_head(layer) else 1
            guides[layer] = Mixture(given.components or usual, given.guide or self.guides.get(layer))
            # As in a new model, a point estimate does without the default prior.
            flat = isinstance(given.guide, Point) and isinstance(self.priors.get(layer), LogUniform)
            if priors.get(layer) is None:
                priors[layer] = None if flat else self.priors.get(layer)
        return self.of(layers, priors, guides, random_by_default)

    def as_released(self) -> "LayerChoices":
        """What the same words meant to the releases that wrote formats 1 to 5."""
        priors = {layer: _with_fixed_scale(prior) for layer, prior in self.priors.items()}
        guides = {
            layer: VariationalDropout()
            if Mixture(self.components.get(layer), guide) == _USUAL.get(layer)
            else guide
            for layer, guide in self.guides.items()
        }
        return LayerChoices(priors, guides, dict.fromkeys(self.components, 1))

    @property
    def count(self) -> int:
        """The components of the whole model."""
        return max(self.components.values(), default=1)

    @property
    def densities(self) -> dict[str, WeightPrior]:
        return {layer: flat_prior if prior is None else prior for layer, prior in self.priors.items()}

    @property
    def families(self) -> dict[str, WeightGuide]:
        return {layer: Point() if guide is None else guide for layer, guide in self.guides.items()}

    def require_trainable(self, model: Model | None = None) -> None:
        """Before a `model` gives the layers their shapes, only built-in priors and guides can be judged."""
        if model:
            self._require_room(model)
        for layer in self.priors:
            if model or all(isinstance(chosen[layer], Named | None) for chosen in (self.priors, self.guides)):
                with located(f"the {layer} layer"), seeded(torch.device("cpu"), "pair"):
                    like = torch.zeros(model.template(layer).shape if model else (1, 1))
                    require_pair(self.densities[layer], self.families[layer], like)

    def _require_room(self, model: Model) -> None:
        numbers = sum(
            self.components.get(network_of(name), self.count) * weight.numel()
            for name, weight in model.named_parameters()
        )
        for layer, guide in self.guides.items():
            weights = model.template(layer).numel()
            numbers += self.components[network_of(layer)] * weights * _numbers_for_a_weight(guide, weights)
        if (size := _BYTES_IN_TRAINING * numbers) > MOST_BYTES:
            raise PastLimit(
                f"these layers and guides would hold {numbers:,} numbers, which take {size / 1e9:,.0f} GB in "
                f"training, and the limit is {MOST_BYTES / 1e9:.0f} GB; choose fewer layers or components"
            )

    def stored(self, kl_weight: float) -> dict[str, Any]:
        """As the fields of a `Config`."""
        if kl_weight != 1 and all(guide is None for guide in self.guides.values()):
            raise InputError("kl_weight needs a prior or a guide on the weights; the program's KL has beta")
        priors = {layer: _stored(prior) for layer, prior in self.priors.items()}
        guides = {layer: _stored(guide) for layer, guide in self.guides.items()}
        for layer, guide in guides.items():
            count = self.components[network_of(layer)]
            if count > 1 and (is_head(layer) or network_of(layer) not in guides):
                guides[layer] = Mixture(count, guide)
        found: dict[str, Any] = {"kl_weight": kl_weight}
        for kind, each, by_layer in (("prior", priors, PriorByLayer), ("guide", guides, GuideByLayer)):
            first = next(iter(each.values()), None)
            alike = all(choice == first and is_head(layer) for layer, choice in each.items())
            found[kind] = first if alike else by_layer(each)
        return found


def _numbers_for_a_weight(guide: Any, weights: int) -> int:
    if isinstance(guide, NUTS):
        return guide.draws * guide.chains
    low_rank = autoguide.AutoLowRankMultivariateNormal
    if guide == Autoguide(low_rank.__name__) or getattr(guide, "func", None) is low_rank:
        return 2 + (getattr(guide, "keywords", {}).get("rank") or round(weights**0.5))
    return 2 + getattr(guide, "rank", 0)


def per_layer(layers: Layers, kind: str, choice: Any) -> dict[str, Any]:
    """Has every head. Where two patterns match a layer, the later one holds."""
    choice = choice.layers if isinstance(choice, ByLayer) else choice
    if not isinstance(choice, Mapping):
        return dict.fromkeys(layers.heads, _one(kind, choice))
    chosen = {layer: _one(kind, one) for name, one in choice.items() for layer in layers.matching(name)}
    return dict.fromkeys(layers.heads) | {
        n: one for n, one in chosen.items() if is_head(n) or one is not None
    }


def with_own_code(layers: Layers, kind: str, stored: Any, given: Any) -> dict[str, Any] | None:
    """What to open a run with. One prior or guide, given for all layers, stands for the user's own."""
    kept, chosen = per_layer(layers, kind, stored), per_layer(layers, kind, given)
    if not isinstance(given, Mapping) and any(isinstance(_single(one), Custom) for one in kept.values()):
        chosen = {n: _one(kind, given) for n, one in kept.items() if isinstance(_single(one), Custom)}
    for layer, one in kept.items():
        if chosen.get(layer) is None:
            if isinstance(_single(one), Custom):
                raise InputError(f"made with the {kind} {_single(one)}; pass it as {kind}=")
            chosen[layer] = one
        elif isinstance(one, Mixture) and not isinstance(chosen[layer], Mixture):
            chosen[layer] = Mixture(one.components, chosen[layer])
    return chosen or None


def _single(choice: Any) -> Any:
    return choice.guide if isinstance(choice, Mixture) else choice


def _with_fixed_scale(prior: Any) -> Any:
    if isinstance(prior, Horseshoe):
        return replace(prior, centred=True)
    if isinstance(prior, Named) and getattr(prior, "scale", 0) is None:
        return type(prior)(**asdict(prior) | {"scale": 0.3 if isinstance(prior, ScaleMixture) else 0.1})
    return prior


def _one(kind: str, choice: Any) -> Any:
    if isinstance(choice, str):
        return _named(kind, choice)
    if isinstance(choice, Mixture) and kind == "guide":
        if isinstance(single := _one(kind, choice.guide), Mixture):
            raise InputError("a mixture's components cannot be mixtures")
        return Mixture(choice.components, single)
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
    given: dict[str, Any] = {}
    if family is Mixture and len(halves := re.split(r"(?i)guide\s*=", settings, maxsplit=1)) > 1:
        inner, *more = re.split(r"(?i),\s*(?=components)", halves[1])  # the guide has settings of its own
        given["guide"], settings = _one(kind, inner), ",".join([halves[0], *more])
    for setting in filter(str.strip, settings.split(",")):
        key, _, value = setting.partition("=")
        if _letters(key) not in names:
            raise unknown(f"setting of {name.strip()}", key.strip(), names.values())
        try:
            read, wanted = _SETTINGS.get(_letters(key), (float, "a number"))
            given[names[_letters(key)]] = read(value.strip().lower())
        except ValueError:
            raise InputError(f"the {kind}'s {key.strip()} must be {wanted}, not {value.strip()!r}") from None
    return Autoguide(family) if isinstance(family, str) else _one(kind, family(**given))


def label(choice: Any) -> str:
    """As the command line spells it. Defaults are left out, so that a new setting renames no folder."""
    if isinstance(choice, ByLayer | Mapping):
        return " and ".join(map(label, (choice.layers if isinstance(choice, ByLayer) else choice).values()))
    if isinstance(choice, str):
        return choice
    if not isinstance(choice, Named) or isinstance(choice, Autoguide):
        return str(_stored(FixedPrior(choice) if isinstance(choice, Distribution) else choice) or "flat")
    usually = type(choice)(choice.scale) if isinstance(choice, ScaleMixture) else type(choice)()
    defaults = asdict(usually) | ({"scale": None} if isinstance(choice, ScaleMixture) else {})
    values = ((name, value, defaults[name]) for name, value in asdict(choice).items())
    settings = (f"{name}={label(v) if name == 'guide' else v}" for name, v, usual in values if v != usual)
    return f"{choice.__struct_config__.tag}:{','.join(settings)}".removesuffix(":")


def several(choices: Any) -> list[Any]:
    """One choice may stand for a list of it."""
    return (
        list(choices) if isinstance(choices, Iterable) and not isinstance(choices, str | dict) else [choices]
    )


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


def has_improper_prior(model: Model, layers: Iterable[str]) -> bool:
    with seeded(model.device, "look"):
        return any(is_improper(look_at(model.priors[name], model.template(name))[0]) for name in layers)


def prior_fingerprints(model: Model, config: Config) -> dict[str, float]:
    """By layer, for each prior that is the user's own."""
    found = {}
    for layer, prior in model.priors.items():
        if isinstance(config.of_layer(layer)[0], Custom):
            # Some distributions have no support to find a point in.
            with seeded(model.device, "fingerprint"), suppress(NotImplementedError):
                found[layer] = fingerprint(prior, model.template(layer))
    return {layer: value for layer, value in found.items() if math.isfinite(value)}
