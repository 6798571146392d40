"""Posterior prediction, with its reasons, confidence and calibration."""
