"""What the families share to see: pixel handling, the transformer and the towers built on it."""
