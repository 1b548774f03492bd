"""A run's result as it grows, with the parts that every kind of run has."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlook._bench.settings import RESULT_FORMAT, Settings
from fastlook._kernels import disk_cache

if TYPE_CHECKING:  # importing torch is part of what a run times
    import torch

    from fastlook._bench.memory import PeakMemory
    from fastlook._bench.peer import Peer
    from fastlook._models.decoder import Decoder

Progress = Callable[[dict[str, Any]], None]
_COMPILED = "transformers compiled"


class Report:
    """Make it before any kernel is compiled. `progress` is shown each group of figures at once."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self._peers: dict[str, dict[str, Any]] = {}
        self._compiled_before = len(disk_cache.compiled)
        self._errors: dict[str, str] = {}
        self._result: dict[str, Any] = {
            "format": RESULT_FORMAT,
            "date": f"{datetime.now(UTC):%Y-%m-%d}",
            **({"loads": {}} if settings.loads else {}),
        }

    @property
    def _is_cold(self) -> bool:
        return len(disk_cache.compiled) > self._compiled_before

    def record(self, figures: dict[str, Any]) -> None:
        self._result |= figures
        self._progress(figures)

    @contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """A part that fails is reported, and the figures of the others are kept."""
        try:
            yield
        except Exception as error:
            self._errors[part] = f"{type(error).__name__}: {error}"

    def record_model(self, name: str, device: "torch.device", dtype: "torch.dtype", context: int) -> None:
        settings = self._settings
        self.record(
            {
                "model": name,
                "weights": "random" if settings.draws_weights else "from disk",
                "device": str(device),
                "dtype": str(dtype).removeprefix("torch."),
                **{
                    key: settings.loading.get(key)
                    for key in ("quantize", "group_size", "kv_dtype", "max_memory")
                },
                "context": context,
                **({} if settings.loads else {"max_tokens": settings.max_tokens, "runs": settings.runs}),
            }
        )

    def record_memory(self, memory: "PeakMemory") -> None:
        self.record({"peak_memory_gib": memory.gib(), "peak_memory_method": memory.method})

    def record_reads(self, decoder: "Decoder") -> None:
        """What a decoding step reads, half-way through the answer."""
        positions = self._result["prompt_tokens"] + self._settings.max_tokens // 2
        self.record({"bytes_per_token": decoder.weight_bytes + decoder.cache_bytes_read(positions)})

    def measure_bandwidth(self, device: "torch.device") -> None:
        from fastlook._bench.bandwidth import read_bandwidth

        with self.optional("bandwidth"):
            bandwidth = read_bandwidth(device)
            fraction = self._result["bytes_per_token"] * self._result["decode_tok_s"] / bandwidth
            self.record({"bandwidth_gb_s": bandwidth / 1e9, "bandwidth_fraction": fraction})

    def measure_peer(
        self, load: Callable[["torch.dtype"], "Peer"], device: "torch.device", dtype: "torch.dtype"
    ) -> None:
        from fastlook._bench.peer import InFasterDtype

        peer = InFasterDtype(load) if device.type == "cpu" else load(dtype)
        modes = {"transformers eager": peer.eager}
        if self._settings.peer == "transformers":
            modes[_COMPILED] = peer.compiled
        for name, measure in modes.items():
            with self.optional(name):
                self.record_peer(name, measure(self._settings.max_tokens, self._settings.runs))

    def measure_peer_startups(self, location: str | Path, device: "torch.device") -> None:
        """Each starts as cold as we did. Our own start-up needs a fresh process to be worth comparing."""
        from fastlook._bench.peer_startup import startup_figures
        from fastlook._runtime.memory import release_unused

        if not self._result["fresh_process"]:
            return
        gc.collect()
        release_unused(device)
        settings = self._settings
        for name, figures in self._peers.items():
            model = (
                location,
                bool(settings.preset),
                str(device),
                figures.get("ttft_dtype", self._result["dtype"]),
            )
            with self.optional(f"{name}'s start-up"):
                found = startup_figures(*model, settings.max_tokens, name == _COMPILED, self._is_cold)
                figures.update(found)
                self._progress({"peer": name, **found})

    def record_peer(self, name: str, figures: dict[str, float]) -> None:
        self._peers[name] = figures
        self._progress({"peer": name, **figures})

    def record_load(self, name: str, figures: dict[str, float]) -> None:
        self._result["loads"][name] = figures
        self._progress({"load": name, **figures})

    def as_json(self, device: "torch.device | None") -> dict[str, Any]:
        """With no device, the model ran elsewhere."""
        about: dict[str, Any] = {}
        if device:
            from fastlook._bench.machine import hardware, versions

            about = {"hardware": hardware(device), "versions": versions()}
        about["kernel_cache"] = "cold" if self._is_cold else "warm"
        return self._result | about | {"peers": self._peers, "errors": self._errors}
