"""The video job: from the bytes of a 30-second 720p H.264 clip to the first token, beside transformers."""

import io
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import av
import numpy as np
import torch
import transformers
from PIL import Image

from fastlook._bench.on_disk import checkpoint_location
from fastlook._bench.report import Report
from fastlook._bench.settings import Settings
from fastlook._bench.stopwatch import Stopwatch
from fastlook._bench.timed_loading import load_timed, open_as_load_does
from fastlook._bench.vision_peer import load_peer
from fastlook._bench.workload import FOLLOW_UP, GREEDY, QUESTION, photos
from fastlook._engine.model import Model
from fastlook._engine.options import Options
from fastlook._errors import GenerationError, InputError

SIZE, SECONDS, RATE = (1280, 720), 30, 30
_ENCODING = {"preset": "veryfast", "g": "60", "b": "4M", "profile": "high"}
_ONE_TOKEN = GREEDY | Options(max_tokens=1)


def run_video_benchmark(settings: Settings, report: Report) -> dict[str, Any]:
    with checkpoint_location(settings) as location:
        with load_timed(open_as_load_does(location, settings), settings, Stopwatch()) as model:
            if not model.supports_video:
                raise InputError(f"{model.name} was not trained on video. Try --preset qwen3-vl-2b.", "video")
            report.record_model(model.name, model.device, model.dtype, model.context)
            clip = make_clip()
            ours, indices = _measure(model, clip, settings.runs)
            report.record({"max_tokens": 1, "clip_bytes": len(clip), **ours})
        with report.optional("peer"):
            peer = _Peer(location, model, is_preset=settings.preset is not None)
            theirs = peer.measure(clip, indices, settings.runs)
            report.record_peer("transformers eager", theirs)
            if theirs["prompt_tokens"] != ours["prompt_tokens"]:
                raise GenerationError("The prompts differ in length. Use a larger --context.")
            report.record({"ttft_speedup": theirs["ttft_ms"] / ours["ttft_ms"]})
    return report.as_json(model.device)


def make_clip() -> bytes:
    """A camera that circles over the reference photo, with a keyframe every two seconds."""
    (width, height), file = SIZE, io.BytesIO()
    scene = Image.open(io.BytesIO(next(photos()))).resize((2 * width, 2 * height)).convert("YCbCr")
    luma, *chroma = (np.asarray(plane) for plane in scene.split())
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", RATE, options=_ENCODING)
        stream.width, stream.height, stream.thread_type = width, height, "FRAME"
        for angle in np.linspace(0, 5, SECONDS * RATE):
            left, top = int(width / 2 * (1 + np.cos(angle))), int(height / 2 * (1 + np.sin(angle)))
            rows, columns = slice(top, top + height), slice(left, left + width)
            planes = [luma[rows, columns], *(plane[rows, columns][::2, ::2] for plane in chroma)]
            packed = np.concatenate([plane.ravel() for plane in planes]).reshape(-1, width)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(packed, format="yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()


def _timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*arguments, **options), 1e3 * (time.perf_counter() - start)


def _measure(model: Model, clip: bytes, runs: int) -> tuple[dict[str, Any], list[int]]:
    """The figures, and the frames that were taken. The first run warms up."""
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [{"type": "text", "text": "You are a helpful assistant."}]},
        {"role": "user", "content": [{"type": "text", "text": FOLLOW_UP}]},
    ]
    times = []
    for _ in range(1 + runs):
        model.clear_caches()
        _, reading = _timed(model._prompts.build, QUESTION, videos=clip)
        model.clear_caches()
        answer, first = _timed(model.generate, turns[:1], videos=clip, **_ONE_TOKEN)
        sent_again = bytes(bytearray(clip))  # as a server gets it: equal, but not the same object
        follow_up, second = _timed(model.generate, turns, videos=sent_again, **_ONE_TOKEN)
        times.append((reading, first, second))
    clips = model._prompts.clips
    frames = clips.reader.open(clip).kept if clips else None
    assert frames
    names = "video_decode_ms", "ttft_ms", "followup_ttft_ms"
    figures = dict(zip(names, map(median, zip(*times[1:], strict=True)), strict=True))
    counts = {"prompt_tokens": answer.prompt_tokens, "followup_cached_tokens": follow_up.cached_tokens}
    return {"frames": len(frames.indices), **counts, **figures}, list(frames.indices)


class _Peer:
    """It decodes as transformers' PyAV backend does, but on every core."""

    def __init__(self, location: str | Path, ours: Model, is_preset: bool) -> None:
        self._device, self._dtype = ours.device, ours.dtype
        self._processor, self._model = load_peer(location, ours.device, ours.dtype, is_preset)

    def measure(self, clip: bytes, indices: list[int], runs: int) -> dict[str, float]:
        times = []
        for _ in range(1 + runs):
            frames, reading = _timed(self._decode, clip, indices)
            tokens, answering = _timed(self._first_token, frames, indices)
            times.append((reading, reading + answering))
        reading, first = map(median, zip(*times[1:], strict=True))
        return {"ttft_ms": first, "video_decode_ms": reading, "prompt_tokens": tokens}

    def _decode(self, clip: bytes, indices: list[int]) -> np.ndarray:
        with av.open(io.BytesIO(clip), "r") as container:
            container.streams.video[0].thread_type = "AUTO"
            numbered = zip(range(indices[-1] + 1), container.decode(video=0), strict=False)
            found = {at: frame.to_ndarray(format="rgb24") for at, frame in numbered if at in indices}
        return np.stack([found[at] for at in indices])

    def _first_token(self, frames: np.ndarray, indices: list[int]) -> int:
        """Returns the prompt's length."""
        processor, tokenizer = self._processor, self._processor.tokenizer
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        if type(processor).__name__.startswith("Qwen3"):  # transformers 5.17 would leave these borders in
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        metadata = transformers.video_utils.VideoMetadata(
            SECONDS * RATE, fps=RATE, duration=SECONDS, frames_indices=list(indices)
        )
        inputs = processor(
            text=[text],
            videos=[frames],
            video_metadata=[metadata],
            do_sample_frames=False,
            add_special_tokens=not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)),
            return_tensors="pt",
        )
        inputs = {
            name: value.to(self._device, self._dtype if name.startswith("pixel_values") else value.dtype)
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor)
        }
        output = self._model.generate(
            **inputs, do_sample=False, max_new_tokens=1, pad_token_id=tokenizer.pad_token_id
        )
        tokenizer.decode(output[0, -1:].tolist())
        return inputs["input_ids"].shape[1]
