"""Text to speech with Higgs Audio v2, on the same decoder, kernels and paged cache."""
