"""Metrics, their intervals, and the reference baselines."""
