"""A peer's start-up, over the span of ours: in a fresh process, from torch's import to the second token."""

import json
import sys
import tempfile
from pathlib import Path

import torch

from fastlook._bench.fresh_process import run_module
from fastlook._bench.stopwatch import Stopwatch
from fastlook._bench.workload import photos
from fastlook._errors import GenerationError


def startup_figures(
    location: str | Path, is_preset: bool, device: str, dtype: str, tokens: int, compiles: bool, cold: bool
) -> dict[str, float]:
    """A `cold` start finds the compilers' caches empty."""
    job = json.dumps([str(location), is_preset, device, dtype, tokens, compiles])
    with tempfile.TemporaryDirectory(prefix="fastlook-peer-") as empty:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") if cold else (), empty)
        printed = run_module(
            __name__,
            [job],
            lambda cause: GenerationError(f"transformers did not start in a fresh process: {cause}"),
            caches,
        )
    return json.loads(printed.splitlines()[-1])


def _measure(
    location: str, is_preset: bool, device: str, dtype: str, tokens: int, compiles: bool
) -> dict[str, float]:
    loading, weights_time = Stopwatch(), Stopwatch()
    with loading.running():
        from fastlook._bench.vision_peer import VisionPeer

        place, kind = torch.device(device), getattr(torch, dtype)
        peer = VisionPeer(location, photos(), place, kind, is_preset=is_preset, weights_time=weights_time)
    first_request = peer.second_token_s(tokens, compiles)
    return {
        "startup_s": loading.seconds - weights_time.seconds + first_request,
        "first_request_s": first_request,
        "load_s": weights_time.seconds,
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
