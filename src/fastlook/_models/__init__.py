"""One decoder, one vision transformer, and a small file per family."""
