"""Augmentation of images and of labelled questions."""
