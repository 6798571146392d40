"""Training, augmentation, decoding, posterior prediction and its metrics."""
