"""Approximate posteriors over weights."""

from cbns.guides.families import NUTS, LowRank, MeanField, Mixture, Point, VariationalDropout

__all__ = ["NUTS", "LowRank", "MeanField", "Mixture", "Point", "VariationalDropout"]
