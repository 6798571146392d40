"""Priors over the random layers' weights."""

from cbns.models.priors import LogUniform, Normal

__all__ = ["LogUniform", "Normal"]
