"""CLEVR and SHAPES, data sets and batches, readers and generators."""
