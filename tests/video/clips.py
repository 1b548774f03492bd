"""Clips that the tests make, and what transformers makes of the same frames."""

import functools
import io
import json
import shutil
from fractions import Fraction

import av
import numpy as np
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from fastlook._models.vision.pixels import CLIP_STATISTICS
from tests.support.checkpoints import scratch_folder, tiny_checkpoint
from tests.support.oracle import random_image

BITS = 10


def numbered(number, size=(80, 48)):
    """Stripes that spell a number in binary, which survives any codec."""
    bits = np.array([number >> bit & 1 for bit in range(BITS)], np.uint8)
    stripes = Image.fromarray(255 * bits[None]).resize(size, Image.Resampling.NEAREST)
    return np.array(stripes.convert("RGB"))


def number_of(frame):
    middles = frame[len(frame) // 2, frame.shape[1] // (2 * BITS) :: frame.shape[1] // BITS, 1]
    return sum(int(value > 127) << bit for bit, value in enumerate(middles))


def encode(
    frames, rate=10, kind="mp4", codec="libx264", times=None, options=None, muxing=None, edit=None, file=None
):
    """`times` are in milliseconds, and `edit` may change the stream."""
    target = file or io.BytesIO()
    quiet = {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"} if codec == "libx265" else {}
    with av.open(target, "w", format=kind, options=muxing) as container:
        stream = container.add_stream(codec, rate, options=quiet | (options or {}))
        stream.height, stream.width = frames[0].shape[:2]
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if edit:
            edit(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            if times:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.read_bytes() if file else target.getvalue()


@functools.cache
def scenes(count=50, size=(100, 70), rate=10, seed=0):
    """Every frame differs everywhere."""
    return encode([np.array(random_image(*size, seed=1000 * seed + at)) for at in range(count)], rate)


def all_frames(clip):
    with av.open(io.BytesIO(clip)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        rate = float(container.streams.video[0].average_rate)
    return frames, VideoMetadata(len(frames), fps=rate, duration=len(frames) / rate)


_QWEN2 = {
    "video_processor_type": "Qwen2VLVideoProcessor",
    "size": {"shortest_edge": 3136, "longest_edge": 6000},
}
_QWEN3 = {
    "video_processor_type": "Qwen3VLVideoProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 65536},
}
SETTINGS = {
    "qwen2_vl": _QWEN2 | {"fps": 2},
    "qwen2_5_vl": _QWEN2 | {"fps": 1.3},
    "qwen3_vl": _QWEN3 | {"fps": 1.5, "image_mean": CLIP_STATISTICS[0], "image_std": CLIP_STATISTICS[1]},
    "llava_onevision": {
        "video_processor_type": "LlavaOnevisionVideoProcessor",
        "size": {"height": 60, "width": 60},
        "num_frames": 6,
    },
    "smolvlm": {
        "video_processor_type": "SmolVLMVideoProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "video_sampling": {"fps": 1, "max_frames": 2, "video_size": {"longest_edge": 64}},
    },
}
SETTINGS |= dict.fromkeys(("qwen3_vl_moe", "qwen3_5"), SETTINGS["qwen3_vl"])
_GEMMA = {"patch_size": 4, "num_frames": 3}
SETTINGS |= dict.fromkeys(("gemma4", "gemma4_moe"), _GEMMA | {"video_processor_type": "Gemma4VideoProcessor"})
SETTINGS["gemma4_unified"] = _GEMMA | {"video_processor_type": "Gemma4UnifiedVideoProcessor"}


@functools.cache
def video_checkpoint(family):
    """The family's tiny checkpoint with video settings, and a template that knows clips as its own does."""
    folder = shutil.copytree(tiny_checkpoint(family), scratch_folder() / f"tiny-{family}")
    (folder / "video_preprocessor_config.json").write_text(json.dumps(SETTINGS[family]))
    if "gemma" in family:  # the processor adds this token after the last
        config = json.loads((folder / "config.json").read_text())
        config["video_token_id"] = transformers.AutoProcessor.from_pretrained(folder).video_token_id
        (folder / "config.json").write_text(json.dumps(config))
    if family == "smolvlm":
        processor = {"processor_class": "SmolVLMProcessor", "image_seq_len": 4}
        (folder / "processor_config.json").write_text(json.dumps(processor))
    elif "video" not in (template := (folder / "chat_template.jinja").read_text()):
        written = "<|vision_start|><|video_pad|><|vision_end|>" if "qwen" in family else "<video>\n"
        written = "<|video|>" if "gemma" in family else written
        branch = f"{{% elif part['type'] == 'video' %}}{written}{{% else %}}{{{{ part"
        (folder / "chat_template.jinja").write_text(template.replace("{% else %}{{ part", branch))
    return folder


@functools.cache
def _processor(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor


def reference_inputs(folder, question, frames, metadata, images=(), **options):
    """transformers samples, resizes and lays out the whole clip by itself."""
    processor = _processor(folder)
    video = {"type": "video"}
    if "tiny-smolvlm" in str(folder):  # its processor would swap the template for the published model's
        video = {"type": "text", "text": "<video>"}
    content = [*({"type": "image"} for _ in images), video, {"type": "text", "text": question}]
    turns = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(
        text=[text],
        images=[list(images)] if images else None,
        videos=[frames],
        video_metadata=[VideoMetadata(**metadata)],
        do_sample_frames=True,
        add_special_tokens=False,
        return_tensors="pt",
        **options,
    )
    return {name: value for name, value in inputs.items() if hasattr(value, "shape")}
