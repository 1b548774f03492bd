"""One benchmark run, in the order that keeps each figure clean.

Start-up comes first, while the process is fresh, so heavy modules are imported only where they are timed.
Peak memory is read before the extras, the bandwidth probe and the peers take theirs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlook._bench.settings import RESULT_FORMAT, Settings
from fastlook._bench.speech_presets import SPEECH_PRESETS
from fastlook._bench.stopwatch import Stopwatch
from fastlook._kernels import disk_cache

if TYPE_CHECKING:
    from fastlook._bench.figures import Meter
    from fastlook._bench.memory import PeakMemory

Progress = Callable[[dict[str, Any]], None]


def run_benchmark(settings: Settings, progress: Progress) -> dict[str, Any]:
    """The result, as JSON data. `progress` is shown each group of figures as soon as it is known."""
    if settings.preset in SPEECH_PRESETS:
        from fastlook._bench.speech_run import run_speech_benchmark

        return run_speech_benchmark(settings, progress)
    return _Run(settings, progress).complete()


class _Run:
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress
        self._startup = Stopwatch()
        self._result: dict[str, Any] = {"format": RESULT_FORMAT, "date": f"{datetime.now(UTC):%Y-%m-%d}"}
        self._peers: dict[str, dict[str, float]] = {}
        self._errors: dict[str, str] = {}

    def complete(self) -> dict[str, Any]:
        self._import_engine()
        from fastlook._bench.machine import hardware, versions
        from fastlook._bench.on_disk import checkpoint_location

        with checkpoint_location(self._settings) as location:
            meter, memory = self._start(location)
            with meter.model as model:
                self._record(meter.single_request(between_runs=memory.sample))
                self._record({"peak_memory_gib": memory.gib(), "peak_memory_method": memory.method})
                self._measure_extras(meter, memory)
                bytes_per_token = self._bytes_per_token(meter)
            with self._optional("bandwidth"):
                self._measure_bandwidth(meter, bytes_per_token)
            if self._settings.peer:
                with self._optional("peer"):
                    self._measure_peers(location, meter)
        about = {"hardware": hardware(model.device), "versions": versions()}
        return self._result | about | {"peers": self._peers, "errors": self._errors}

    def _import_engine(self) -> None:
        fresh = not {"torch", "transformers"} & sys.modules.keys()
        torch_import = Stopwatch()
        with torch_import.running():
            import_module("torch")
        with self._startup.running():
            import_module("fastlook._engine.loading")
        cache = "warm" if disk_cache.is_warm() else "cold"
        self._result |= {
            "fresh_process": fresh,
            "kernel_cache": cache,
            "torch_import_s": torch_import.seconds,
        }

    def _start(self, location: str | Path) -> tuple["Meter", "PeakMemory"]:
        from fastlook._bench.figures import Meter, timed_answer
        from fastlook._bench.job import GREEDY, QUESTION, photos
        from fastlook._bench.memory import PeakMemory, survey_cards
        from fastlook._bench.timed_loading import load_timed
        from fastlook._engine.devices import choose_device

        settings, weights_time, images = self._settings, Stopwatch(), photos()
        photo, cards = next(images), survey_cards()
        with self._startup.running():
            memory = PeakMemory(choose_device(settings.loading.get("device")), cards)  # starts CUDA
        with memory.sampling():
            with self._startup.running():
                model = load_timed(location, settings, weights_time)
            first = timed_answer(model, QUESTION, photo, settings.max_tokens, GREEDY)
        self._record(
            {
                "model": model.name,
                "weights": "random" if settings.preset and not settings.from_disk else "from disk",
                "device": str(model.device),
                "dtype": str(model.dtype).removeprefix("torch."),
                **{name: settings.loading.get(name) for name in ("quantize", "group_size", "max_memory")},
                "context": model.context,
                "max_tokens": settings.max_tokens,
                "runs": settings.runs,
                "startup_s": self._startup.seconds - weights_time.seconds + first.second_s,
                "first_request_s": first.second_s,
                "load_s": weights_time.seconds,
            }
        )
        return Meter(model, images, settings.max_tokens, settings.runs), memory

    def _measure_extras(self, meter: "Meter", memory: "PeakMemory") -> None:
        from fastlook._bench.job import GREEDY, SAMPLED, schema_for

        settings = self._settings
        if settings.sampled:
            with self._optional("sampled"):
                self._record({"sampled_decode_tok_s": meter.decode_rate(SAMPLED)})
        if settings.schema:
            with self._optional("schema"):
                rate = meter.decode_rate(GREEDY | {"json_schema": schema_for(meter.tokens)})
                self._record({"schema_decode_tok_s": rate})
        if settings.http:
            with self._optional("http"):
                from fastlook._bench.over_http import http_figures

                self._record(http_figures(meter))
        if settings.requests:
            with self._optional("requests"):
                rate, peak = meter.images_per_s(settings.requests), memory.gib()
                self._record(
                    {"requests": settings.requests, "images_per_s": rate, "batch_peak_memory_gib": peak}
                )
        if settings.profile:  # last, since the profiler leaves launches slower
            with self._optional("profile"):
                meter.profile(settings.profile)

    def _bytes_per_token(self, meter: "Meter") -> int:
        """What a decoding step reads, half-way through the answer."""
        decoder = meter.model._runner.decoder
        positions = self._result["prompt_tokens"] + meter.tokens // 2
        return decoder.weight_bytes + decoder.kv_bytes_per_token * positions

    def _measure_bandwidth(self, meter: "Meter", bytes_per_token: int) -> None:
        from fastlook._runtime.bandwidth import read_bandwidth

        bandwidth = read_bandwidth(meter.model.device)
        self._record(
            {
                "bytes_per_token": bytes_per_token,
                "bandwidth_gb_s": bandwidth / 1e9,
                "bandwidth_fraction": bytes_per_token * self._result["decode_tok_s"] / bandwidth,
            }
        )

    def _measure_peers(self, location: str | Path, meter: "Meter") -> None:
        from fastlook._bench.peer import TransformersPeer

        model, is_preset = meter.model, self._settings.preset is not None
        peer = TransformersPeer(location, is_preset=is_preset, device=model.device, dtype=model.dtype)
        modes = {"transformers eager": peer.eager}
        if self._settings.peer == "transformers":
            modes["transformers compiled"] = peer.compiled
        for name, measure in modes.items():
            with self._optional(name):
                self._peers[name] = measure(meter.photos, meter.tokens, meter.runs)
                self._progress({"peer": name, **self._peers[name]})

    def _record(self, figures: dict[str, Any]) -> None:
        self._result |= figures
        self._progress(figures)

    @contextmanager
    def _optional(self, part: str) -> Iterator[None]:
        """A part that fails is reported, and the figures of the others are kept."""
        try:
            yield
        except Exception as error:
            self._errors[part] = f"{type(error).__name__}: {error}"
