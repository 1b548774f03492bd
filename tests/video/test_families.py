"""Each family watches a clip as transformers does."""

import functools

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from PIL import Image, ImageDraw

import fastlook
from fastlook._models.video import Video
from tests.support.oracle import random_image, reference_model, with_forced
from tests.support.tracing import trace_logits
from tests.video.clips import SETTINGS, all_frames, encode, reference_inputs, scenes, video_checkpoint

pytestmark = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="5.17 doubles the borders of Qwen3-VL's clips, and lets text overlap Qwen2-VL's in time",
)
QUESTION, FORCED = "What happens?", [40, 41, 42]


@functools.cache
def loaded(family):
    return fastlook.load(video_checkpoint(family), device="cpu", dtype="float32", context=1024)


@torch.inference_mode()
def expected(family, frames, metadata, images=(), **options):
    folder = video_checkpoint(family)
    inputs = reference_inputs(folder, QUESTION, frames, metadata, images, **options)
    return reference_model(folder)(**with_forced(inputs, FORCED)).logits[0, -len(FORCED) :]


@pytest.fixture(autouse=True)
def lanczos_as_torch_rounds_it(request, monkeypatch):
    """Pillow's differs by a level here and there, which would hide the faults that these tests look for."""
    if request.node.get_closest_marker("hub"):
        return
    resize = Video.resize

    def by_torchvision(video, pixels, size):
        if video.pixels.filter != "lanczos":
            return resize(video, pixels, size)
        planes = torch.tensor(pixels).permute(2, 0, 1)[None]
        wanted = transformers.image_utils.SizeDict(width=size[0], height=size[1])
        theirs = transformers.BaseVideoProcessor().resize(planes, wanted, 1)[0].permute(1, 2, 0).numpy()
        assert np.abs(theirs.astype(int) - resize(video, pixels, size)).max() <= 2
        return theirs

    monkeypatch.setattr(Video, "resize", by_torchvision)


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_match_and_faults_in_order_and_timing_do_not(family):
    ours = trace_logits(loaded(family), QUESTION, videos=scenes(), forced=FORCED)
    frames, metadata = all_frames(scenes())
    assert (ours - expected(family, frames, metadata)).abs().max() < 1e-3
    assert (ours - expected(family, frames[::-1].copy(), metadata)).abs().max() > 1e-2
    if family not in ("qwen2_vl", "llava_onevision"):  # these know the frames' order alone
        slower = {"total_num_frames": len(frames), "fps": 5.0, "duration": 10.0}
        same_frames = {"fps": SETTINGS[family]["fps"] / 2} if "qwen" in family else {}
        assert (ours - expected(family, frames, slower, **same_frames)).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "gemma4_moe"])
def test_a_picture_beside_a_clip(family):
    images = [random_image(90, 60)]
    ours = trace_logits(loaded(family), QUESTION, images, videos=[scenes()], forced=FORCED)
    assert (ours - expected(family, *all_frames(scenes()), images)).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_fps_overrides_the_checkpoints_sampling(family):
    ours = trace_logits(loaded(family), QUESTION, videos=scenes(), fps=0.9, forced=FORCED)
    unset = {"num_frames": 4} if family == "llava_onevision" else {"fps": 0.9}
    assert (ours - expected(family, *all_frames(scenes()), **unset)).abs().max() < 1e-3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma4_moe"])
def test_a_follow_up_starts_after_the_clip_and_changes_nothing(family):
    model, turns = loaded(family), [{"role": "user", "content": "What happens in this clip, and where?"}]
    turns[0]["content"] = [{"type": "video", "video": scenes()}, turns[0]["content"]]
    model.clear_caches()
    first = model.generate(turns, max_tokens=1)
    turns += [{"role": "assistant", "content": "Much."}, {"role": "user", "content": "Why?"}]
    warm = model.generate(turns, max_tokens=6)
    model.clear_caches()
    assert warm.cached_tokens > first.prompt_tokens - 32
    assert warm.token_ids == model.generate(turns, max_tokens=6).token_ids


def test_the_same_frames_at_another_speed_share_no_prefix():
    model, frames = loaded("qwen2_5_vl"), list(all_frames(scenes())[0][:12])
    slow = trace_logits(model, QUESTION, videos=frames, fps=1, forced=FORCED)
    after_slow = trace_logits(model, QUESTION, videos=frames, fps=4, forced=FORCED)
    model.clear_caches()
    fast = trace_logits(model, QUESTION, videos=frames, fps=4, forced=FORCED)
    assert (fast - after_slow).abs().max() < 1e-4 < 1e-2 < (fast - slow).abs().max()


def rolling_ball():
    pictures = [Image.new("RGB", (320, 240), "white") for _ in range(20)]
    for at, picture in enumerate(pictures):
        ImageDraw.Draw(picture).ellipse((12 * at, 80, 12 * at + 80, 160), "red")
    return encode([np.array(picture) for picture in pictures])


@pytest.mark.hub
def test_real_smolvlm2_gives_transformers_greedy_tokens():
    name, clip = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", rolling_ball()
    with fastlook.load(name, device="cpu", dtype="float32", context=1024) as model:
        answer = model.generate("Describe this video.", videos=clip, max_tokens=10, temperature=0)
    inputs = reference_inputs(name, "Describe this video.", *all_frames(clip))
    output = reference_model.__wrapped__(name).generate(**inputs, max_new_tokens=10, do_sample=False)
    assert answer.prompt_tokens == inputs["input_ids"].shape[1]
    assert answer.token_ids == output[0, answer.prompt_tokens :].tolist() and "red" in answer.text
