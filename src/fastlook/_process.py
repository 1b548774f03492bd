"""Shortcuts that change the whole process. Only the `fastlook` command takes them: a library is a guest."""

import os

is_ours = False


def claim() -> None:
    """Also lets transformers be imported the quick way, and CUDA graphs be captured when first needed."""
    global is_ours
    is_ours = True
    # oneDNN and PyTorch each keep a CPU kernel for every shape: about 2 MiB for each prompt length.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
