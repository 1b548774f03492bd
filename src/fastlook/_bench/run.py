"""One benchmark run, in the order that keeps each figure clean.

Start-up comes first, while the process is fresh, so heavy modules are imported only where they are timed.
Peak memory is read before the extras, the bandwidth probe and the peers take theirs.
"""

import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastlook._bench.report import Progress, Report
from fastlook._bench.settings import Settings
from fastlook._bench.speech_presets import SPEECH_PRESETS
from fastlook._bench.stopwatch import Stopwatch

if TYPE_CHECKING:
    from fastlook._bench.figures import Meter
    from fastlook._bench.memory import PeakMemory
    from fastlook._engine.model import Model


def run_benchmark(settings: Settings, progress: Progress) -> dict[str, Any]:
    """The result, as JSON data."""
    report = Report(settings, progress)
    if settings.loads:
        from fastlook._bench.loads import run_loads

        return run_loads(settings, report)
    if settings.preset in SPEECH_PRESETS:
        from fastlook._bench.speech_run import run_speech_benchmark

        return run_speech_benchmark(settings, report)
    if settings.video:
        from fastlook._bench.video_run import run_video_benchmark

        return run_video_benchmark(settings, report)
    return _Run(settings, report).complete()


class _Run:
    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings, self._report = settings, report
        self._startup = Stopwatch()

    def complete(self) -> dict[str, Any]:
        self._import_engine()
        from fastlook._bench.drafts import against_plain, drafting_figures
        from fastlook._bench.on_disk import checkpoint_location

        report = self._report
        with checkpoint_location(self._settings) as location:
            meter, memory = self._start(location)
            with meter.model as model:
                report.record(figures := meter.single_request(between_runs=memory.sample))
                report.record_memory(memory)
                if drafts := self._settings.loading.get("draft"):
                    report.record(drafted := drafting_figures(meter))
                self._measure_extras(meter, memory)
                report.record_reads(model._runner.decoder)
            if drafts:
                with self._load_without_drafts(location) as plain:
                    report.record(against_plain(figures | drafted, replace(meter, model=plain)))
            report.measure_bandwidth(model.device)
            if self._settings.peer:
                with report.optional("peer"):
                    from fastlook._bench.vision_peer import VisionPeer

                    is_preset = self._settings.preset is not None
                    load = partial(VisionPeer, location, meter.photos, model.device, is_preset=is_preset)
                    report.measure_peer(load, model.device, model.dtype)
                    report.measure_peer_startups(location, model.device)
        return report.as_json(model.device)

    def _load_without_drafts(self, location: str | Path) -> "Model":
        from fastlook._bench.timed_loading import load_timed, open_as_load_does

        loading = {
            name: value
            for name, value in self._settings.loading.items()
            if name not in ("draft", "speculate")
        }
        settings = replace(self._settings, loading=loading)
        return load_timed(open_as_load_does(location, settings), settings, Stopwatch())

    def _import_engine(self) -> None:
        fresh = not {"torch", "transformers"} & sys.modules.keys()
        torch_import = Stopwatch()
        with torch_import.running():
            import_module("torch")
        with self._startup.running():
            import_module("fastlook._engine.model")
        self._report.record({"fresh_process": fresh, "torch_import_s": torch_import.seconds})

    def _start(self, location: str | Path) -> tuple["Meter", "PeakMemory"]:
        from fastlook._bench.figures import Meter, timed_answer
        from fastlook._bench.memory import PeakMemory, survey_cards
        from fastlook._bench.timed_loading import load_timed, open_as_load_does
        from fastlook._bench.workload import GREEDY, QUESTION, photos
        from fastlook._engine.devices import choose_device

        settings, weights_time, images = self._settings, Stopwatch(), photos()
        photo, cards = next(images), survey_cards()
        with self._startup.running():
            checkpoint = open_as_load_does(location, settings)
            memory = PeakMemory(choose_device(settings.loading.get("device")), cards)
        with memory.sampling():
            with self._startup.running():
                model = load_timed(checkpoint, settings, weights_time)
            del checkpoint  # as `load` does: its mapped files would count as memory
            first = timed_answer(model, QUESTION, photo, settings.max_tokens, GREEDY)
        self._report.record_model(model.name, model.device, model.dtype, model.context)
        self._report.record(
            {
                "startup_s": self._startup.seconds - weights_time.seconds + first.second_s,
                "first_request_s": first.second_s,
                "load_s": weights_time.seconds,
            }
        )
        return Meter(model, images, settings.max_tokens, settings.runs), memory

    def _measure_extras(self, meter: "Meter", memory: "PeakMemory") -> None:
        from fastlook._bench.workload import GREEDY, SAMPLED, schema_for

        settings, report = self._settings, self._report
        if settings.sampled:
            with report.optional("sampled"):
                report.record({"sampled_decode_tok_s": meter.decode_rate(SAMPLED)})
        if settings.schema:
            with report.optional("schema"):
                rate = meter.decode_rate(GREEDY | {"json_schema": schema_for(meter.tokens)})
                report.record({"schema_decode_tok_s": rate})
        if settings.labels:
            with report.optional("labels"):
                report.record({"labels": settings.labels, "labels_ms": meter.labels_ms(settings.labels)})
        if settings.adapters:
            with report.optional("adapters"):
                rate = meter.decode_rate(GREEDY | {"adapter": meter.model.adapters[0]})
                report.record({"adapters": settings.adapters, "adapter_decode_tok_s": rate})
        if settings.http:
            with report.optional("http"):
                from fastlook._bench.over_http import http_figures

                report.record(http_figures(meter))
        if settings.requests:
            with report.optional("requests"):
                rate, peak = meter.images_per_s(settings.requests), memory.gib()
                report.record(
                    {"requests": settings.requests, "images_per_s": rate, "batch_peak_memory_gib": peak}
                )
        if settings.pages:
            with report.optional("pages"):
                from fastlook._bench.pages import page_figures

                for figures in page_figures(meter.model, settings.pages, meter.tokens):
                    report.record(figures)
        if settings.profile:  # last, since the profiler leaves launches slower
            with report.optional("profile"):
                meter.profile(settings.profile)
