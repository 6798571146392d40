"""Intervals for the mean score of several runs, and for the difference between two such means."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from cbns.inference.randomness import seed_of
from cbns.inference.scoring.metrics import (
    RESAMPLES,
    Clusters,
    Estimate,
    percentile_interval,
    resampled_clusters,
)
from cbns.inference.scoring.weighted_scores import Score


@dataclass(frozen=True)
class Resampled:
    """A mean over runs, and what it is when both the runs and the clusters of questions are resampled."""

    value: float
    resamples: Float[np.ndarray, "resamples"]
    count: int

    @classmethod
    def of(cls, runs: Sequence[Score], seeds: Sequence[int], clusters: Clusters) -> "Resampled":
        """Every method meets the same clusters. Those with the same `seeds` meet the same seeds too, as one
        seed gives them the same programs. A run whose score is undefined is left out."""
        runs = [runs[row] for row in np.argsort(seeds, kind="stable")]
        scores = np.array([[run.weighted(counts) for run in runs] for counts in resampled_clusters(clusters)])
        rng = np.random.default_rng(seed_of(sorted(seeds)))
        chosen = np.take_along_axis(scores, rng.integers(len(runs), size=(RESAMPLES, len(runs))), 1)
        value = _mean_of_defined(np.array([run.value for run in runs]))
        return cls(float(value), _mean_of_defined(chosen), len(clusters))

    def __sub__(self, other: "Resampled") -> "Resampled":
        return Resampled(self.value - other.value, self.resamples - other.resamples, self.count)

    def estimate(self) -> Estimate | None:
        return None if np.isnan(self.value) else percentile_interval(self.value, self.resamples, self.count)


def _mean_of_defined(scores: Float[np.ndarray, "... runs"]) -> Float[np.ndarray, "..."]:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(scores, -1) / (~np.isnan(scores)).sum(-1))
