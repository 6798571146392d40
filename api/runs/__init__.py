"""What a model has learned, and how it is stored."""
