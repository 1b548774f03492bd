"""The OpenAI-compatible HTTP server and its page, built on the public Model."""
