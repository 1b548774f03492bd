"""Find, read, map and save weights."""
