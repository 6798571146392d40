"""New models from a fitted one: the same feature networks, with other random layers."""

import copy
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from msgspec import structs
from torch import Tensor

from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS, MeanField, Mixture, Point
from cbns.guides.model_guides import RandomLayers
from cbns.inference.chains import run_chains
from cbns.inference.config import Config, NewDataOptions, RefitOptions
from cbns.inference.layer_choices import GuideChoice, LayerChoices, PriorChoice, per_layer
from cbns.inference.predictive.correctness import CORRECTNESS
from cbns.inference.predictive.novelty import MOST_IMAGES
from cbns.inference.predictive.programs import with_programs
from cbns.inference.randomness import seeded
from cbns.inference.refit import FrozenNetwork, LayerData, fit_guide
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.stages.refit import parser_data, perception_data
from cbns.models.bayesian import is_head, network_of, weight_site
from cbns.models.priors import SMALLEST_WEIGHT, LearnedPrior, Posterior
from cbns.models.program_model import PARSER, PERCEPTION
from cbns.runs.record import Refit, RefittedLayer
from cbns.runs.state import stage_in

if TYPE_CHECKING:
    from cbns.estimator import Estimator

AnyEstimator = TypeVar("AnyEstimator", bound="Estimator")
Source = Literal["fit", "refit", "new"]

_log = logging.getLogger("cbns")


def refitted(
    old: AnyEstimator,
    split: Split,
    prior: PriorChoice,
    guide: GuideChoice,
    layers: str | Iterable[str] | None,
    kl_weight: float | None,
    options: RefitOptions,
) -> tuple[AnyEstimator, Split | None]:
    """The new model, and the questions that the fit had kept for calibration."""
    old._check(split)
    if (training := old._state.training) is None:
        raise InputError("only a model that was trained by fit can be refitted")
    old._require_usable()
    predictive, known = with_programs(old._predictive(seed=training.options.seed)), old._layers()
    patterns = [layers] if isinstance(layers, str) else list(layers or ())
    chosen = [*dict.fromkeys(layer for pattern in patterns for layer in known.matching(pattern))]
    given = {
        kind: per_layer(
            known, kind, dict.fromkeys(chosen, one) if chosen and not isinstance(one, Mapping) else one
        )
        for kind, one in (("prior", prior), ("guide", guide))
    }
    data, reserved, source = refit_data(old, split)
    teaches = {PARSER: data.pairs, PERCEPTION: data.supervision.perception}
    fitted = _to_fit(old, given, chosen, [network for network, some in teaches.items() if some], source)
    if not fitted:
        raise InputError(
            f"{split.source}: it has no programs, answers or scenes for these layers to learn from"
        )
    refits = {layer for layers in fitted.values() for layer in layers}
    if chosen and kl_weight not in (None, old.config.kl_weight) and old._choices.priors.keys() - refits:
        raise InputError("kl_weight is one for all the random layers, so it cannot change for only some")
    choices = old._choices.changed(known, given["prior"], given["guide"], old.random_by_default)
    choices.require_trainable(predictive.model)

    by_network = {}
    if PARSER in fitted:
        by_network[PARSER] = parser_data(data, predictive, options.seed)
    if PERCEPTION in fitted:
        by_network[PERCEPTION] = perception_data(data, predictive, options.examples, options.seed)
    new, found = _fitted(old, choices, kl_weight, fitted, by_network, options)
    new._warn_of_light_kl()
    for network, outcome in found.items():
        if outcome.settled is False:
            _log.warning(f"The ELBO of {network} was still rising when its refit ended. Give it more steps.")
        if overwhelmed := outcome.overwhelmed(network):
            _log.warning(overwhelmed)

    earlier = old._state.refit.layers if old._state.refit else {}
    record = {site: one for site, one in earlier.items() if one.divergences is not None}  # chains that stay
    record |= {weight_site(network): outcome for network, outcome in found.items()}
    refit = Refit(
        _fitted_with(old), options.seed, options.examples, record, options.steps, chosen=tuple(chosen)
    )
    new._state = replace(new._state, refit=refit, correctness=old._state.correctness or CORRECTNESS)
    _note_data(new, data, by_network.get(PERCEPTION), source)
    return new, reserved


def refit_data(model: "Estimator", split: Split) -> tuple[TrainingData, Split | None, Source]:
    """What to learn from, what to calibrate on, and where the model knows that data from."""
    training = model._state.training
    assert training is not None
    with suppress(InputError):  # other data may lack the programs or the images that the options ask for
        fitted_on, reserved = training.options.reserve(split)
        if len(fitted_on) == training.supervision.questions:
            data = model._training_data(fitted_on, training.options)
            if data.supervision.fingerprint == training.supervision.fingerprint:
                return data, reserved, "fit"
    data = model._training_data(split, NewDataOptions(seed=training.options.seed))
    data.vocabulary = model._guides()[0].model.vocabulary
    last = model._state.refit and model._state.refit.new_data
    return data, None, "refit" if last and last.fingerprint == data.supervision.fingerprint else "new"


def _to_fit(
    old: "Estimator", given: dict[str, dict], chosen: Sequence[str], taught: Collection[str], source: Source
) -> dict[str, list[str]]:
    """The layers, by network. It completes the priors and guides that were `given`."""
    fitted: dict[str, list[str]] = {}
    named = [layer for choices in given.values() for layer, choice in choices.items() if choice is not None]
    if left_out := [layer for layer in named if chosen and layer not in chosen]:
        raise InputError(f"the layer {left_out[0]} is given a prior or a guide, but is not among layers")
    for layer in chosen or dict.fromkeys([*old._choices.priors, *named]):
        if source != "fit" and network_of(layer) not in taught:
            if layer in named:
                _log.warning(f"The new data teaches the layer {layer} nothing, so it stays as it is.")
            given["prior"][layer] = given["guide"][layer] = None
            continue
        has_noise = layer in old._choices.priors and layer not in old._guides()[0].points
        prior = given["prior"].get(layer)
        inherited = old._choices.priors.get(layer) if prior is None and source == "fit" else prior
        if source != "new" and isinstance(inherited, Posterior):
            raise InputError(f"the posterior of {layer} holds this data already, so choose another prior")
        if source == "new" and has_noise and prior is None:
            given["prior"][layer] = Posterior()
        if isinstance(given["prior"].get(layer), Posterior) and not has_noise:
            raise InputError(f"the layer {layer} is a point estimate, so it has no posterior to start from")
        if layer not in old._choices.priors and layer not in named:
            given["guide"][layer] = old._choices.families[network_of(layer)]
        if network_of(layer) in taught:
            fitted.setdefault(network_of(layer), []).append(layer)
    return fitted


def _fitted(
    old: AnyEstimator,
    choices: LayerChoices,
    kl_weight: float | None,
    fitted: Mapping[str, Sequence[str]],
    data: Mapping[str, LayerData],
    options: RefitOptions,
) -> tuple[AnyEstimator, dict[str, RefittedLayer]]:
    """Before NUTS runs, a mean-field guide stands in for it. That fits the points and the prior's scale."""
    again = [layer for layers in fitted.values() for layer in layers]
    sampled = {layer: choices.guides[layer] for layer in again if isinstance(choices.guides[layer], NUTS)}
    if len(set(map(network_of, sampled))) < len(sampled):
        raise InputError(f"NUTS samples one layer of a network, but is given {', '.join(sampled)}")
    stand_ins = replace(choices, guides=choices.guides | dict.fromkeys(sampled, MeanField()))
    new, found, losses = _with_choices(old, stand_ins, kl_weight, again), {}, {}
    for network, layers in fitted.items():
        fits = []
        for guide in new._networks.owners_of(network):
            name, starts = (
                stage_in(guide.component, f"{network} layer"),
                _means(old._guides()[guide.component], layers),
            )
            fits.append(
                fit_guide(
                    FrozenNetwork(guide, network, layers, data[network]),
                    name,
                    starts,
                    options.steps,
                    options.seed,
                )
            )
            losses[name] = fits[-1].losses
        settled, kept = (
            [fit.settled for fit in fits],
            [fit.fit_kept for fit in fits if fit.fit_kept is not None],
        )
        found[network] = RefittedLayer(
            fmean(fit.elbo for fit in fits),
            settled=None if None in settled else all(settled),
            fit_kept=min(kept, default=None),
        )
        steps = max(len(fit.losses) for fit in fits)
        new._note_layers(dict.fromkeys(layers, data[network].examples), steps, steps)
    new._state = replace(new._state, losses=losses)
    if not sampled:
        return new, found

    final = _with_choices(new, choices, kl_weight, ())
    for layer, nuts in sampled.items():
        network, divergences = network_of(layer), 0
        for guide, kept_in in zip(new._networks.owners_of(network), final._guides(), strict=False):
            draws, diverged = run_chains(
                FrozenNetwork(guide, network, [layer], data[network]), nuts, options.seed
            )
            kept_in.posterior(layer).draws, divergences = draws, divergences + diverged
        found[network] = RefittedLayer(divergences=divergences, fit_kept=found[network].fit_kept)
        final._note_layers({layer: data[network].examples}, *[nuts.warmup + nuts.draws] * 2)
    others = {name: some for name, some in losses.items() if name.split()[0] not in map(network_of, sampled)}
    final._state = replace(final._state, losses=others)
    return final, found


def _note_data(new: "Estimator", data: TrainingData, seen: LayerData | None, source: Source) -> None:
    """The weights keep something of every image that they have learned from."""
    state, fitted = new._state, FittedData.of(data.images, seen.answered if seen else ())
    assert state.refit is not None
    if state.fitted:
        if source == "new" and 2 * (known := int(state.fitted.has_image(data.split).sum())) > len(data.split):
            _log.warning(
                f"{known:,} of these {len(data.split):,} questions are about images that the model has "
                "learned from, but this is not the split that fit had, so it counts as new data."
            )
        images = torch.cat(
            [state.fitted.images, fitted.images[~torch.isin(fitted.images, state.fitted.images)]]
        )
        fitted = FittedData(images, fitted.answers if seen else state.fitted.answers)
    if source != "fit":
        pictures = (data.images.pixels(name) for name in list(data.images.sizes)[:MOST_IMAGES])
        novelty = state.novelty.widened(pictures) if state.novelty and seen else state.novelty
        state = replace(state, refit=structs.replace(state.refit, new_data=data.supervision), novelty=novelty)
    new._state = replace(state, fitted=fitted) if state.fitted or (seen and source == "fit") else state


def at_means(old: AnyEstimator) -> AnyEstimator:
    counts = old._choices.components
    points: dict[str, Any] = {
        layer: Mixture(counts[network_of(layer)], Point()) for layer in old._choices.priors
    }
    old._guides()
    new = _with_choices(old, LayerChoices.of(old._layers(), None, points, False), 1.0, points)
    if training := old._state.training:
        old._require_usable()
        layers = training.random_layers.items()
        new._state = new._state.with_layers(
            {site: structs.replace(one, point_estimate=True) for site, one in layers}
        )
    earlier = old._state.refit or Refit(old.config.shared, 0, None, {})
    new._state = replace(new._state, refit=structs.replace(earlier, examples=None, layers={}))
    return new


def _with_choices(
    old: AnyEstimator, choices: LayerChoices, kl_weight: float | None, again: Collection[str]
) -> AnyEstimator:
    """Shares no parameter with `old`. A layer to fit `again` starts at its means, and any other stays."""
    new = copy.copy(old)
    new._choices, new._source = choices, "the model"
    new._state = replace(old._state, losses={}, calibration=None)
    if new._state.training:
        new._state = new._state.with_training(components=choices.count)
    new.config = structs.replace(
        old.config, **choices.stored(old.config.kl_weight if kl_weight is None else kl_weight)
    )
    sources = old._guides()[: choices.count]
    starts = [_means(source, choices.priors) for source in sources]
    new._networks = new._compose(sources[0].model.vocabulary, 0, starts=starts)
    for guide, source in reversed(list(zip(new._guides(), sources, strict=True))):  # so that owners prevail
        points = {
            n: one for n, one in source.model.state_dict().items() if not n.startswith("learned_priors.")
        }
        guide.model.load_state_dict(points, strict=False)
        for layer in choices.priors:
            _carry_over(layer, source, guide, old._choices, choices, layer in again)
    new._networks.to(new.device).eval()
    return new


@torch.no_grad()
def _carry_over(
    layer: str,
    source: RandomLayers,
    guide: RandomLayers,
    earlier: LayerChoices,
    now: LayerChoices,
    again: bool,
) -> None:
    prior: Any = guide.model.prior_of(layer)
    same_prior = layer in earlier.priors and earlier.priors[layer] == now.priors[layer]
    # One that was not asked for anew is the prior of the last refit, on this same data.
    if isinstance(now.priors[layer], Posterior) and now.priors[layer] is not earlier.priors.get(layer):
        with seeded(source.model.device, "means", layer):
            mean, variance = source.moments(layer)
        for stored, value in zip(prior.stored, (mean, variance.sqrt() + SMALLEST_WEIGHT), strict=True):
            stored.copy_(value)
    elif not again and same_prior and earlier.guides[layer] == now.guides[layer]:
        guide.fitted_for([layer]).load_state_dict(source.fitted_for([layer]).state_dict())
    elif same_prior and isinstance(prior, LearnedPrior) and (not again or isinstance(prior.prior, Posterior)):
        prior.load_state_dict(source.model.prior_of(layer).state_dict())


def _means(guide: RandomLayers, layers: Iterable[str]) -> dict[str, Tensor]:
    """Of a layer that is not random, its point."""
    means = {}
    for layer in layers:
        with seeded(guide.model.device, "means", layer):
            is_random = is_head(layer) or layer in guide.model.priors
            means[layer] = guide.moments(layer)[0] if is_random else guide.model.initial_weight(layer)
    return means


def _fitted_with(model: "Estimator") -> Config:
    return model._state.refit.fitted_with if model._state.refit else model.config.shared
