"""Priors, networks and the Pyro models."""
