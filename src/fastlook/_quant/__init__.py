"""Quantizers and packed weights."""
