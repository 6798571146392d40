"""Approximate posteriors over weights."""
