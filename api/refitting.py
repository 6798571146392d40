"""New models from a fitted one: the same feature networks, with other random layers."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import torch
from msgspec import structs

from cbns.domains.data.splits import Split
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS, Point
from cbns.inference.config import Config, RefitOptions
from cbns.inference.layer_choices import GuideChoice, LayerChoices, PriorChoice
from cbns.inference.predictive.programs import with_programs
from cbns.inference.randomness import seeded
from cbns.inference.refit import STEPS, FrozenLayer, fit_guide, run_chains
from cbns.inference.stages.fitted_data import FittedData
from cbns.inference.stages.refit import parser_data, perception_data
from cbns.models.bayesian import weight_site
from cbns.models.program_model import PARSER, PERCEPTION
from cbns.runs.record import Refit, RefittedLayer

if TYPE_CHECKING:
    from cbns.estimator import Estimator

AnyEstimator = TypeVar("AnyEstimator", bound="Estimator")


def refitted(
    old: AnyEstimator,
    split: Split,
    prior: PriorChoice,
    guide: GuideChoice,
    kl_weight: float | None,
    options: RefitOptions,
) -> tuple[AnyEstimator, Split | None]:
    """The new model, and the questions that the fit had kept for calibration."""
    old._check(split)
    training, supervision = old._state.training, old.supervision
    if training is None or supervision is None:
        raise InputError("only a model that was trained by fit can be refitted")
    old._require_usable()
    predictive = with_programs(old._predictive(seed=training.options.seed))
    choices = old._choices.changed(prior, guide, old.random_by_default)
    choices.require_trainable(predictive.model)
    new = _with_choices(old, choices, kl_weight, training.options.seed)
    new._warn_of_light_kl()

    fitted_on, reserved = training.options.reserve(split)
    data = old._training_data(fitted_on, training.options)
    if data.supervision.fingerprint != supervision.fingerprint:
        raise InputError(f"{old._source}: it was fitted on other data than {split.source}")
    by_layer = {PARSER: parser_data(data, predictive.model.vocabulary, data.augmented, options.seed)}
    if supervision.perception:
        by_layer[PERCEPTION] = perception_data(data, predictive, options.examples, options.seed)
        new._state = replace(new._state, fitted=FittedData.of(data.images, by_layer[PERCEPTION].answered))

    record, losses, (model, posterior) = {}, {}, new._model_and_guide()
    for name, examples in by_layer.items():
        layer, family = FrozenLayer(model, name, examples, new.config.kl_weight), choices.guides[name]
        if isinstance(family, NUTS):
            posterior.get_submodule(name).draws, divergences = run_chains(layer, family, options.seed)
            found, steps = RefittedLayer(divergences=divergences), family.warmup + family.draws
        else:
            steps = options.steps or STEPS
            losses[f"{name} layer"], elbo = fit_guide(layer, posterior, steps, options.seed)
            found = RefittedLayer(elbo)
        record[weight_site(name)] = found
        new._note_layers({name: examples.examples}, steps, steps)
    refit = Refit(_fitted_with(old), options.seed, options.examples, record)
    new._state = replace(new._state, losses=losses, refit=refit)
    return new, reserved


def at_means(old: AnyEstimator) -> AnyEstimator:
    new = _with_choices(old, LayerChoices.of(old.layer_names, None, Point(), False), 1.0, seed=0)
    for layer in old.layer_names:
        with torch.no_grad(), seeded(old.device, "means", layer):
            mean = old._predictive().guide.moments(layer)[0]
            new._predictive().guide.get_parameter(f"{layer}.loc").copy_(mean)
    if training := old._state.training:
        old._require_usable()
        layers = training.random_layers.items()
        new._state = new._state.with_layers(
            {site: structs.replace(one, point_estimate=True) for site, one in layers}
        )
    seed = old._state.refit.seed if old._state.refit else 0
    new._state = replace(new._state, refit=Refit(_fitted_with(old), seed, None, {}))
    return new


def _with_choices(
    old: AnyEstimator, choices: LayerChoices, kl_weight: float | None, seed: int
) -> AnyEstimator:
    """Shares no parameter with `old`. Its guide is as it would be at the start of a fit with `seed`."""
    vocabulary, new = old._predictive().model.vocabulary, copy.copy(old)
    new._choices, new._source = choices, "the model"
    new._state = replace(old._state, losses={}, calibration=None)
    new.config = structs.replace(
        old.config, **choices.stored(old.config.kl_weight if kl_weight is None else kl_weight)
    )
    new._networks = new._compose(vocabulary, seed)
    new._networks["model"].load_state_dict(old._networks["model"].state_dict())
    new._networks.to(new.device).eval()
    return new


def _fitted_with(model: "Estimator") -> Config:
    return model._state.refit.fitted_with if model._state.refit else model.config.shared
