"""The parts of a decoder. Each has a config, which gives its sizes and loads it."""
