"""The loop and the public Model."""
