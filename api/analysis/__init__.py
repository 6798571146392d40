"""Evaluation, checks, comparisons, reports and plots."""
