"""Priors over the random layers' weights."""

from cbns.models.priors import Horseshoe, Laplace, LogUniform, Normal, Posterior, ScaleMixture, StudentT

__all__ = ["Horseshoe", "Laplace", "LogUniform", "Normal", "Posterior", "ScaleMixture", "StudentT"]
