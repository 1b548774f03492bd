"""Speculative decoding: guesses at the next tokens, checked in the ordinary step."""
