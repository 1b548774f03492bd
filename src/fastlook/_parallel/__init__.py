"""Tensor parallelism. Rank 0 is an ordinary engine, and the others run only their share of its layers."""
