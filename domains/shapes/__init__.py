"""SHAPES' reader, and a generator of grid worlds."""
