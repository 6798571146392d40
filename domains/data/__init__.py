"""Splits, batches, images and text, whatever layout they were read from."""
