"""Clips: what they hold, and the few frames of them that a model sees."""
