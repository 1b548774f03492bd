"""The benchmark of a speech preset. A token here is a frame, and the codec is left out for every side."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from fastlook._bench.folder import write_folder
from fastlook._bench.machine import hardware, versions
from fastlook._bench.memory import PeakMemory, survey_cards
from fastlook._bench.random_weights import RandomSource
from fastlook._bench.settings import RESULT_FORMAT, Settings
from fastlook._bench.speech_presets import SPEECH_PRESETS, SPEECH_TEXT
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.opening import open_checkpoint
from fastlook._engine.devices import choose_device
from fastlook._errors import InputError
from fastlook._kernels import disk_cache
from fastlook._runtime.bandwidth import read_bandwidth
from fastlook._speech.chooser import Draws
from fastlook._speech.generator import FrameGenerator
from fastlook._speech.loading import load_generator
from fastlook._speech.prompt import Parts, SpeechPrompts

_GREEDY = Draws(redraw_repeats=False)
_SAMPLED = Draws(temperature=1.0, top_k=50, top_p=0.95)
_PROFILED_FRAMES = 32


@contextmanager
def preset_checkpoint(name: str) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory(prefix="fastlook-bench-") as folder:
        write_folder(SPEECH_PRESETS[name], Path(folder))
        yield replace(open_checkpoint(folder), name=name, weights=RandomSource())


def run_speech_benchmark(settings: Settings, progress: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    assert settings.preset
    result: dict[str, Any] = {"format": RESULT_FORMAT, "date": f"{datetime.now(UTC):%Y-%m-%d}"}
    result["kernel_cache"] = "warm" if disk_cache.is_warm() else "cold"
    peers: dict[str, dict[str, float]] = {}
    errors: dict[str, str] = {}

    def record(figures: dict[str, Any]) -> None:
        result.update(figures)
        progress(figures)

    @contextmanager
    def optional(part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors[part] = f"{type(error).__name__}: {error}"

    cards = survey_cards()
    memory = PeakMemory(choose_device(settings.loading.get("device")), cards)
    with preset_checkpoint(settings.preset) as checkpoint:
        generator = load_generator(checkpoint, **{k: v for k, v in settings.loading.items() if k != "limits"})
    prompt, device = SpeechPrompts(checkpoint, generator.context).build(SPEECH_TEXT), generator.ops.device
    if generator.room_after(prompt) <= settings.max_tokens:
        raise InputError(
            "The frames do not fit. Use a larger --context or a smaller --max-tokens.", "context"
        )
    record(_description(settings, generator) | {"prompt_tokens": len(prompt[0])})
    measure = partial(_measure, generator, prompt, settings.max_tokens, settings.runs)
    record(measure(_GREEDY))
    record({"peak_memory_gib": memory.gib(), "peak_memory_method": memory.method})
    if settings.sampled:
        with optional("sampled"):
            record({"sampled_decode_tok_s": measure(_SAMPLED)["decode_tok_s"]})
    with optional("bandwidth"):
        audio, bandwidth = generator.network.audio, read_bandwidth(device)
        read = audio.weight_bytes + audio.kv_bytes_per_token * (len(prompt[0]) + settings.max_tokens // 2)
        fraction = read * result["decode_tok_s"] / bandwidth
        record({"bytes_per_token": read, "bandwidth_gb_s": bandwidth / 1e9, "bandwidth_fraction": fraction})
    if settings.peer:
        with optional("peer"):
            from fastlook._bench.speech_peer import SpeechPeer

            peer = SpeechPeer(checkpoint.config, prompt[0], device, generator.ops.dtype)
            modes = {"transformers eager": peer.eager, "transformers compiled": peer.compiled}
            for name in list(modes)[: 2 if settings.peer == "transformers" else 1]:
                with optional(name):
                    peers[name] = modes[name](settings.max_tokens, settings.runs)
                    progress({"peer": name, **peers[name]})
    if settings.profile:  # last, since the profiler leaves launches slower
        with optional("profile"):
            with torch.profiler.profile() as profiler:
                generator.generate(prompt, _SAMPLED, _PROFILED_FRAMES, ignore_end=True)
            profiler.export_chrome_trace(str(settings.profile))
    return result | {"hardware": hardware(device), "versions": versions(), "peers": peers, "errors": errors}


def _description(settings: Settings, generator: FrameGenerator) -> dict[str, Any]:
    return {
        "model": settings.preset,
        "weights": "random",
        "device": str(generator.ops.device),
        "dtype": str(generator.ops.dtype).removeprefix("torch."),
        **{name: settings.loading.get(name) for name in ("quantize", "group_size", "max_memory")},
        "context": generator.context,
        "max_tokens": settings.max_tokens,
        "runs": settings.runs,
    }


def _measure(
    generator: FrameGenerator, prompt: Parts, frames: int, runs: int, draws: Draws
) -> dict[str, float]:
    """Times frames as they reach the host. The fixed frame that opens a stream is not counted."""

    def arrivals(count: int) -> list[float]:
        start, times = time.perf_counter(), []
        generator.generate(
            prompt, draws, count + 1, lambda: times.append(time.perf_counter() - start), ignore_end=True
        )
        return times

    arrivals(min(frames, 8))
    timed = [arrivals(frames) for _ in range(runs)]
    return {
        "ttft_ms": 1e3 * median(times[0] for times in timed),
        "decode_tok_s": median((len(times) - 1) / (times[-1] - times[0]) for times in timed),
    }
