"""Tensor parallelism: the ranks, and each one's share of a model."""
