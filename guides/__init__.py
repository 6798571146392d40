"""Approximate posteriors over weights."""

from cbns.guides.families import NUTS, LowRank, MeanField, Point, VariationalDropout

__all__ = ["NUTS", "LowRank", "MeanField", "Point", "VariationalDropout"]
