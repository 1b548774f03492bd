"""Read images safely."""
