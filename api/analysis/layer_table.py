"""Every layer of a model, and what each random one's posterior is like."""

import math

import pandas as pd
import torch

from cbns.guides.mixture import Components
from cbns.guides.model_guides import RandomLayers
from cbns.inference.randomness import seeded
from cbns.models.bayesian import network_of, weight_site
from cbns.runs.record import Run

_DROPPED = math.exp(3)  # the noise ratio above which Molchanov et al. (2017) remove a weight


def layer_table(run: Run, components: Components) -> pd.DataFrame:
    """Of a mixture, the figures are within each component, over them all."""
    rows = {}
    for layer in dict.fromkeys([*run.layers, *components.guides[0].model.inner_layers()]):
        guides, is_random = components.owners_of(network_of(layer)), layer in run.layers
        with seeded(guides[0].model.device, "means", layer):
            mean, variance = map(torch.stack, zip(*(_moments(guide, layer) for guide in guides), strict=True))
            scales = [guide.prior_scale(layer) for guide in guides if is_random]
        prior, family = run.options.of_layer(layer) if is_random else (None, None)
        ratio = (variance / mean.square()).nan_to_num(0)
        fitted = run.training and run.training.random_layers.get(weight_site(layer))
        rows[layer] = {
            "prior": str(prior or "flat"),
            "guide": str(family or "Point()"),
            "weights": mean[0].numel(),
            "examples": fitted.examples if fitted else None,
            "mean_rms": mean.square().mean().sqrt().item(),
            "noise_rms": variance.mean().sqrt().item(),
            "median_noise_ratio": ratio.median().item(),
            "sparsity": (ratio > _DROPPED).float().mean().item(),
            "prior_scale": sum(scales) / len(scales) if scales else math.nan,
            "components": len(guides),
            "random": is_random and layer not in guides[0].points,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


def _moments(guide: RandomLayers, layer: str) -> tuple[torch.Tensor, torch.Tensor]:
    if layer in guide.model.priors:
        return guide.moments(layer)
    return (point := guide.model.initial_weight(layer)), torch.zeros_like(point)
