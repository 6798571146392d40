"""Each method's stages of training, and weak supervision."""
