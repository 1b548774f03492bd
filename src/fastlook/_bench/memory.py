"""The most memory that this process has held: on a GPU, as the driver counts it."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import pynvml
import torch

_INTERVAL_S = 0.05

Cards = dict[str, tuple[Any, int]]  # by UUID: the driver's handle, and the bytes in use


def survey_cards() -> Cards:
    """Call it before CUDA starts, so that the context counts as ours. Empty if there is no driver."""
    cards = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
            uuid = pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")
            cards[uuid] = handle, pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return cards


class PeakMemory:
    def __init__(self, device: torch.device, before: Cards) -> None:
        self.method = "resident set"
        self._device = device
        self._peak = self._peak_reserved = 0
        on_gpu = device.type == "cuda"
        self._card = before.get(str(torch.cuda.get_device_properties(device).uuid)) if on_gpu else None

    def gib(self) -> float:
        self.sample()
        return self._peak / 2**30

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Samples on a thread. That disturbs timed requests, so `sample` is called between those instead."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_INTERVAL_S):
                self.sample(quietly=True)

        thread = threading.Thread(target=watch, name="fastlook-bench-memory", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def sample(self, *, quietly: bool = False) -> None:
        """`quietly` makes no CUDA call, which could spoil another thread's graph capture."""
        if self._device.type != "cuda":
            self._peak = max(self._peak, _peak_resident_bytes())
            return
        reserved = torch.cuda.memory_reserved(self._device)
        held = self._held_by_nvml()
        if held is None:
            if quietly:
                return
            free, total = torch.cuda.mem_get_info(self._device)
            held, self.method = total - free, "all memory in use on the card"
        # PyTorch's own peak shows what was taken and given back between two samples.
        peak_reserved = torch.cuda.max_memory_reserved(self._device)
        if peak_reserved > self._peak_reserved:
            held += max(peak_reserved - max(reserved, torch.cuda.memory_reserved(self._device)), 0)
            self._peak_reserved = peak_reserved
        self._peak = max(self._peak, held)

    def _held_by_nvml(self) -> int | None:
        if self._card is None:
            return None
        handle, before = self._card
        with suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    self.method = "the driver's count for this process"
                    return process.usedGpuMemory
        with suppress(pynvml.NVMLError):  # in a container, the driver knows the process by another id
            held = pynvml.nvmlDeviceGetMemoryInfo(handle).used - before
            self.method = "growth of the driver's count for the card"
            return held
        return None


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
