"""Tensor parallelism: from the graph of a whole model to one rank's share of it."""
