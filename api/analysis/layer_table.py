"""What each random layer's posterior is like."""

import math

import pandas as pd

from cbns.guides.model_guides import RandomLayers
from cbns.inference.randomness import seeded
from cbns.runs.record import Run

_DROPPED = math.exp(3)  # the noise ratio above which Molchanov et al. (2017) remove a weight


def layer_table(run: Run, guide: RandomLayers) -> pd.DataFrame:
    rows = {}
    for part in run.layers:
        with seeded(guide.model.device, "means", part):
            mean, variance = guide.moments(part)
        (prior, family), ratio = run.options.of_layer(part), (variance / mean.square()).nan_to_num(0)
        fitted = run.training and run.training.random_layers.get(f"{part}.weight")
        rows[part] = {
            "prior": str(prior or "flat"),
            "guide": str(family or "Point()"),
            "weights": mean.numel(),
            "examples": fitted.examples if fitted else None,
            "mean_rms": mean.square().mean().sqrt().item(),
            "noise_rms": variance.mean().sqrt().item(),
            "median_noise_ratio": ratio.median().item(),
            "sparsity": (ratio > _DROPPED).float().mean().item(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")
