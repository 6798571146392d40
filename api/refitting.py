"""New models from a fitted one: the same feature networks, with other random layers."""

import copy
from typing import TypeVar

import torch
from msgspec.structs import replace

from cbns import runs
from cbns.domains.dataset import Split
from cbns.executors.errors import InputError
from cbns.guides.weights import NUTS, Point
from cbns.inference.fitted_data import FittedData
from cbns.inference.randomness import seeded
from cbns.inference.refit import STEPS, FrozenLayer, fit_guide, run_chains
from cbns.inference.refit_data import parser_data, perception_data
from cbns.layer_options import GuideChoice, Layers, PriorChoice
from cbns.models.question_answering import PARTS
from cbns.options import ModelOptions, RefitOptions
from cbns.trainable_model import TrainableModel

Model = TypeVar("Model", bound=TrainableModel)


def refitted(
    model: Model,
    split: Split,
    prior: PriorChoice,
    guide: GuideChoice,
    kl_weight: float | None,
    options: RefitOptions,
) -> tuple[Model, Split | None]:
    """The new model, and the questions that the fit had kept for calibration."""
    model._check(split)
    training, supervision = model._training, model.supervision
    if training is None or supervision is None:
        raise InputError("only a model that was trained by fit can be refitted")
    model._require_finished()
    old = model._predictive(seed=training.options.seed)
    layers = model._layers.changed(prior, guide, model._random_by_default)
    layers.require_trainable({part: old.model.head(part).weight_shape for part in PARTS})
    new = _with_layers(model, layers, kl_weight, training.options.seed)
    new._warn_of_light_kl()

    fitted_on, reserved = model._reserve(split, training.options)
    lessons = model._lessons(fitted_on, training.options)
    if lessons.supervision.fingerprint != supervision.fingerprint:
        raise InputError(f"{model._origin}: it was fitted on other data than {split.source}")
    data = {"parser": parser_data(lessons, old.model.parser.vocabulary, model._augments, options.seed)}
    if supervision.perception:
        data["perception"] = perception_data(lessons, old, options.examples, options.seed)
        new._fitted = FittedData.of(lessons.images, data["perception"].answered)

    record, (network, guided) = {}, new._model_and_guide()
    for part, examples in data.items():
        layer, family = FrozenLayer(network, part, examples, new._options.kl_weight), layers.guides[part]
        if isinstance(family, NUTS):
            guided.get_submodule(part).draws, divergences = run_chains(layer, family, options.seed)
            found, steps = runs.RefittedLayer(divergences=divergences), family.warmup + family.draws
        else:
            steps = options.steps or STEPS
            new._losses[f"{part} layer"], elbo = fit_guide(layer, guided, steps, options.seed)
            found = runs.RefittedLayer(elbo)
        record[f"{part}.weight"] = found
        training = new._note_layer(training, part, examples.examples, steps, steps)
    new._training, new._refit = (
        training,
        runs.Refit(_fitted_with(model), options.seed, options.examples, record),
    )
    return new, reserved


def at_means(model: Model) -> Model:
    new = _with_layers(model, Layers.of(None, Point(), False), 1.0, seed=0)
    for part in PARTS:
        with torch.no_grad(), seeded(model.device, "means", part):
            mean = model._predictive().guide.moments(part)[0]
            new._predictive().guide.get_parameter(f"{part}.loc").copy_(mean)
    if training := model._training:
        model._require_finished()
        points = {site: replace(layer, point_estimate=True) for site, layer in training.random_layers.items()}
        new._training = replace(training, random_layers=points)
    new._refit = runs.Refit(_fitted_with(model), model._refit.seed if model._refit else 0, None, {})
    return new


def _with_layers(model: Model, layers: Layers, kl_weight: float | None, seed: int) -> Model:
    """Shares no parameter with `model`. Its guide is as it would be at the start of a fit with `seed`."""
    vocabulary, state = model._predictive().model.parser.vocabulary, model._networks.state_dict()
    new, old = copy.copy(model), model._options
    new._layers, new._losses, new._calibration, new._origin = layers, {}, None, "the model"
    new._options = layers.options(old.kl_weight if kl_weight is None else kl_weight, old.backbone)
    new._build(vocabulary, seed, stored=state)
    kept = {name: tensor for name, tensor in state.items() if not name.startswith("guide.")}
    new._networks.load_state_dict(kept, strict=False)
    return new


def _fitted_with(model: TrainableModel) -> ModelOptions:
    return model._refit.fitted_with if model._refit else model._options
