"""Measures how fast a device reads its memory, which is the limit on decoding."""

import time
from collections.abc import Callable
from functools import partial

import torch

from fastlook._kernels.elementwise import for_each
from fastlook._kernels.launcher import Card, Launcher
from fastlook._runtime.memory import GIB, MIB, release_unused

_GPU_PROBE_S = 1.0


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of several passes over a buffer far larger than any cache."""
    if device.type == "cuda":
        size = min(8 * GIB, torch.cuda.mem_get_info(device)[0] // 2 // MIB * MIB)
    else:
        size = 512 * MIB
    data = torch.rand(size // 4, device=device)
    read: Callable[[], object] = data.sum
    if device.type == "cuda":
        launcher = Launcher(Card.of(data.device), data.device, torch.float16, pdl=False)
        read = partial(for_each, launcher, "read_through", size // 64, data, data)
    # For long enough to outlast the driver, which is still wiping the memory that was just given back.
    seconds, end = (
        _seconds(read, device),
        time.perf_counter() + (_GPU_PROBE_S if device.type == "cuda" else 0.2),
    )
    while time.perf_counter() < end:
        seconds = min(seconds, _seconds(read, device))
    del data, read
    release_unused(device)
    return size / seconds


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the device busy while the timed pass is launched
    begin.record()
    work()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3
