"""Approximate posteriors over weights."""

from cbns.guides.weights import MeanField, VariationalDropout

__all__ = ["MeanField", "VariationalDropout"]
