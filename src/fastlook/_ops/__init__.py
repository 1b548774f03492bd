"""The fused operations that models call: a PyTorch reference each, and fast versions."""
