"""Runs a transformers model that is already in memory, on the weights that it holds."""
