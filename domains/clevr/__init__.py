"""CLEVR's reader, and a generator and renderer of worlds like it."""
