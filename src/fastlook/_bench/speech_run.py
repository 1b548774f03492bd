"""The benchmark of a speech preset. A token here is a frame, and the codec is left out for every side."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from fastlook._bench.figures import profile_every_thread
from fastlook._bench.folder import write_folder
from fastlook._bench.memory import PeakMemory, survey_cards
from fastlook._bench.random_weights import RandomSource
from fastlook._bench.report import Report
from fastlook._bench.settings import Settings
from fastlook._bench.speech_presets import SPEECH_PRESETS, SPEECH_TEXT
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.config import EngineConfig
from fastlook._engine.devices import choose_device
from fastlook._errors import InputError
from fastlook._limits import Limits
from fastlook._speech.frames import FrameModel
from fastlook._speech.prompt import Parts, SpeechPrompts
from fastlook._speech.sampler import Draws

_GREEDY = Draws(redraw_repeats=False)
_SAMPLED = Draws(temperature=1.0, top_k=50, top_p=0.95)
_PROFILED_FRAMES = 32


@contextmanager
def preset_checkpoint(name: str) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory(prefix="fastlook-bench-") as folder:
        write_folder(SPEECH_PRESETS[name], Path(folder))
        yield replace(open_checkpoint(folder), name=name, weights=RandomSource())


def run_speech_benchmark(settings: Settings, report: Report) -> dict[str, Any]:
    assert settings.preset
    cards = survey_cards()
    memory = PeakMemory(choose_device(settings.loading.get("device")), cards)
    with preset_checkpoint(settings.preset) as checkpoint:
        options = {name: value for name, value in settings.loading.items() if name != "limits"}
        model = FrameModel(EngineConfig(checkpoint, **options), Limits())
    prompt, device = SpeechPrompts(checkpoint, model.context).build(SPEECH_TEXT), model.device
    if model._room_after(prompt) <= settings.max_tokens:
        raise InputError(
            "The frames do not fit. Use a larger --context or a smaller --max-tokens.", "context"
        )
    report.record_model(settings.preset, device, model.dtype, model.context)
    measure = partial(_measure, model, prompt, settings.max_tokens, settings.runs)
    report.record({"prompt_tokens": len(prompt[0]), **measure(_GREEDY)})
    report.record_memory(memory)
    if settings.sampled:
        with report.optional("sampled"):
            report.record({"sampled_decode_tok_s": measure(_SAMPLED)["decode_tok_s"]})
    report.record_reads(model._runner.decoder)
    report.measure_bandwidth(device)
    if settings.peer:
        with report.optional("peer"):
            from fastlook._bench.speech_peer import SpeechPeer

            report.measure_peer(
                partial(SpeechPeer, checkpoint.config, prompt[0], device), device, model.dtype
            )
    if settings.profile:  # last, since the profiler leaves launches slower
        with report.optional("profile"):
            with profile_every_thread() as profiler:
                model._start_frames(prompt, _SAMPLED, _PROFILED_FRAMES, ignore_end=True).result()
            profiler.export_chrome_trace(str(settings.profile))
    return report.as_json(device)


def _measure(model: FrameModel, prompt: Parts, frames: int, runs: int, draws: Draws) -> dict[str, float]:
    """Times frames as they reach the host. The fixed frame that opens a stream is not counted."""

    def arrivals(count: int) -> list[float]:
        start, times = time.perf_counter(), []
        model._start_frames(
            prompt, draws, count + 1, lambda: times.append(time.perf_counter() - start), ignore_end=True
        ).result()
        return times

    arrivals(min(frames, 8))
    timed = [arrivals(frames) for _ in range(runs)]
    return {
        "ttft_ms": 1e3 * median(times[0] for times in timed),
        "decode_tok_s": median((len(times) - 1) / (times[-1] - times[0]) for times in timed),
    }
