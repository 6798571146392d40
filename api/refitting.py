"""New models from a fitted one: the same feature networks, with other random layers."""

import copy
from typing import TYPE_CHECKING, TypeVar

import torch
from msgspec.structs import replace

from cbns import runs
from cbns.domains.dataset import Split
from cbns.executors.errors import InputError
from cbns.guides.weights import NUTS, Point
from cbns.inference.randomness import seeded
from cbns.inference.refit import STEPS, FrozenLayer, fit_guide, run_chains
from cbns.inference.refit_data import parser_data, perception_data
from cbns.layer_options import GuideChoice, Layers, PriorChoice
from cbns.models.question_answering import PARTS
from cbns.options import ModelOptions, RefitOptions

if TYPE_CHECKING:
    from cbns.method import Method

Model = TypeVar("Model", bound="Method")


def refitted(
    model: Model,
    split: Split,
    prior: PriorChoice,
    guide: GuideChoice,
    kl_weight: float | None,
    options: RefitOptions,
) -> Model:
    layers = model._layers.changed(prior, guide, model._random_by_default)
    layers.require_trainable({part: model._predictive().model.head(part).weight_shape for part in PARTS})
    new = with_layers(model, layers, kl_weight, options.seed)
    new._warn_of_light_kl()
    training, refit, losses = model._training, {}, {}
    for part, layer in frozen_layers(model, new, split, options).items():
        family, guided, site = layers.guides[part], new._predictive().guide, f"{part}.weight"
        if isinstance(family, NUTS):
            guided.get_submodule(part).draws, divergences = run_chains(layer, family, options.seed)
            refit[site], steps = runs.RefittedLayer(divergences=divergences), family.warmup + family.draws
        else:
            steps = options.steps or STEPS
            losses[f"{part} layer"], elbo = fit_guide(layer, guided, steps, options.seed)
            refit[site] = runs.RefittedLayer(elbo)
        assert training is not None
        training = new._note_layer(training, part, layer.data.examples, steps, steps)
    new._training, new._losses = training, losses
    new._refit = runs.Refit(_fitted_with(model), options.seed, options.examples, refit)
    return new


def frozen_layers(
    parsing: "Method", model: "Method", split: Split, options: RefitOptions
) -> dict[str, FrozenLayer]:
    """Each of `model`'s trained layers, with its data. `parsing` gives the programs that are not labelled."""
    parsing._check(split)
    training, supervision = parsing._training, parsing.supervision
    if training is None or supervision is None:
        raise InputError("only a model that was trained by fit can be refitted")
    parsing._require_finished()
    lessons = parsing._lessons(split, training.options)
    if lessons.supervision.fingerprint != supervision.fingerprint:
        raise InputError(f"{parsing._origin}: it was fitted on other data than {split.source}")
    data = {"parser": parser_data(lessons, parsing._augments, options.seed)}
    if supervision.perception:
        predictive = parsing._predictive(seed=training.options.seed)
        data["perception"] = perception_data(lessons, predictive, options.examples, options.seed)
    network, kl_weight = model._predictive().model, model._options.kl_weight
    return {part: FrozenLayer(network, part, own, kl_weight) for part, own in data.items()}


def at_means(model: Model) -> Model:
    new = with_layers(model, Layers.of(None, Point(), False), 1.0, seed=0)
    for part in PARTS:
        with torch.no_grad(), seeded(model.device, "means", part):
            new._predictive().guide.get_submodule(part).loc.copy_(model._predictive().guide.moments(part)[0])
    if training := model._training:
        points = {site: replace(layer, point_estimate=True) for site, layer in training.random_layers.items()}
        new._training = replace(training, random_layers=points)
    new._refit = runs.Refit(_fitted_with(model), 0, None, {})
    return new


def with_layers(model: Model, layers: Layers, kl_weight: float | None, seed: int) -> Model:
    """Shares no tensor with `model`. Its guide is new."""
    vocabulary, state = model._predictive().model.parser.vocabulary, model._networks.state_dict()
    new, old = copy.copy(model), model._options
    new._layers, new._losses, new._origin = layers, {}, "the model"
    new._options = layers.options(old.kl_weight if kl_weight is None else kl_weight, old.backbone)
    new._build(vocabulary, seed, stored=state)
    kept = {name: tensor for name, tensor in state.items() if not name.startswith("guide.")}
    new._networks.load_state_dict(kept, strict=False)
    return new


def _fitted_with(model: "Method") -> ModelOptions:
    return model._refit.fitted_with if model._refit else model._options
