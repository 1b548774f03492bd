"""Clips through `generate`."""

import base64
import io
import warnings

import numpy as np
import pytest
from PIL import Image

import fastlook
from fastlook import FastlookWarning, InputError
from fastlook._media.video.movie import Movie
from fastlook._models.video import FrameSampling
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python
from tests.video.clips import all_frames, scenes, video_checkpoint

SHORT = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def scores(answer):
    return [token.logprob for token in answer.logprobs]


@pytest.fixture
def decodings(monkeypatch):
    calls, decode = [], Movie._decode
    monkeypatch.setattr(Movie, "_decode", lambda *given: calls.append(1) or decode(*given))
    return calls


def test_every_way_to_give_a_clip(watcher, tmp_path):
    (path := tmp_path / "clip").write_bytes(clip := scenes())
    expected = pytest.approx(scores(watcher.generate("Well?", videos=clip, **SHORT)), abs=1e-4)
    url = f"data:video/mp4;base64,{base64.b64encode(clip).decode()}"
    requests = [{"prompt": "Well?", "videos": each} for each in (path, [str(path)], io.BytesIO(clip), url)]
    parts = [{"type": "video", "video": clip}, {"type": "video_url", "video_url": {"url": url}}]
    requests += [{"prompt": [user(part, "Well?")]} for part in parts]
    requests += [{"prompt": [user({"type": "video"}, "Well?")], "videos": [clip]}]
    for answer in watcher.generate_many(request | SHORT for request in requests):
        assert scores(answer) == expected
    assert scores(watcher.generate("Well?", videos=scenes(seed=1), **SHORT)) != expected


def test_a_list_of_frames_is_a_clip_at_the_rate_given(watcher):
    frames = all_frames(scenes(6))[0]
    expected = pytest.approx(scores(watcher.generate("Well?", videos=scenes(6), fps=10, **SHORT)), abs=1e-4)
    pictures = list(map(Image.fromarray, frames))
    requests = (
        {"prompt": "Well?", "videos": each, "fps": 10} | SHORT for each in (frames, pictures, [pictures])
    )
    assert all(scores(answer) == expected for answer in watcher.generate_many(requests))


def test_few_requests_with_clips_are_begun_at_once(watcher):
    requests = iter([{"prompt": "?", "videos": scenes(6), "max_tokens": 1}] * 50)
    next(watcher.generate_each(requests))
    assert 40 <= len(list(requests)) < 49


def test_two_clips_and_a_picture_keep_their_places_and_settings(watcher):
    first, second = ({"type": "video", "video": scenes(), "max_frames": count} for count in (2, 4))
    media = watcher._prompts.build([user(first, {"type": "image"}, second)], [Image.new("RGB", (9, 9))]).media
    assert [item.data.ndim for item in media] == [4, 3, 4, 4]


def test_a_follow_up_decodes_and_encodes_nothing(watcher, decodings):
    watcher.clear_caches()
    turns = [user({"type": "video"}, "What happens in it?")]
    first, encoded = watcher.generate(turns, videos=scenes(), **SHORT), watcher.stats().image_cache_misses
    turns += [{"role": "assistant", "content": "Much."}, user("Why?")]
    second = watcher.generate(turns, videos=bytearray(scenes()), **SHORT)
    assert len(decodings) == 1 and watcher.stats().image_cache_misses == encoded
    assert second.cached_tokens > first.prompt_tokens - 32


def test_a_long_clip_is_fitted_and_stays_so_as_the_chat_grows(watcher, decodings):
    watcher.clear_caches()
    lengths = []
    for question in ("Well?", "Well, and then?"):
        with pytest.warns(FastlookWarning, match="max_video_tokens"):
            answer = watcher.generate(question, videos=scenes(200), fps=10, max_tokens=1)
        lengths.append(answer.prompt_tokens)
    assert 400 < lengths[0] < lengths[1] <= 768 and len(decodings) == 1


@pytest.mark.parametrize("most", [1, 7, 20])
def test_max_video_tokens(watcher, most):
    with warnings.catch_warnings(action="error"):
        media = watcher._prompts.build(
            "?", videos=scenes(), frames=FrameSampling(max_video_tokens=most)
        ).media
    assert most / 2 < sum(item.plan.tokens for item in media) <= most


def test_other_answers_go_on_while_a_clip_is_encoded(watcher, monkeypatch):
    watcher.clear_caches()
    media, written = watcher._runner.media, []
    encode = media.encode

    def watched(items):
        written.append(watcher.stats().generated_tokens)
        return encode(items)

    monkeypatch.setattr(media, "encode", watched)
    clip = watcher._prompts.clips.reader.open(scenes(200))
    watcher._prompts.build("Well?", videos=clip, frames=FrameSampling(fps=3))
    with watcher.stream("Count.", max_tokens=900, ignore_eos=True) as other:
        next(other)
        watcher.generate("Well?", videos=clip, fps=3, max_tokens=1)
    assert len(written) > 1 and all(np.diff(written) > 0)


@pytest.mark.parametrize("draft", ["int4", "qwen2_vl", "qwen3"])
def test_a_draft_model_changes_nothing(watcher, draft):
    draft = draft if draft == "int4" else tiny_checkpoint(draft)
    with fastlook.load(video_checkpoint("qwen3_vl"), dtype="float32", context=512, draft=draft) as model:
        answer = model.generate("Well?", videos=scenes(), max_tokens=6)
    assert answer.token_ids == watcher.generate("Well?", videos=scenes(), max_tokens=6).token_ids


def test_a_placeholder_in_a_users_text_stays_text():
    with fastlook.load(video_checkpoint("smolvlm"), dtype="float32", context=512) as model:
        assert len(model._prompts.build("Is <video> a tag?", videos=scenes()).media) == 2


@pytest.mark.parametrize(
    ("given", "param", "words"),
    [
        ({"videos": "missing.mp4"}, "videos", "Video 'missing.mp4' does not exist"),
        ({"videos": b"text"}, "videos", "not a video"),
        ({"videos": 5}, "videos", "not int"),
        ({"videos": [[]]}, "videos", "empty"),
        ({"videos": [["missing.png"]]}, "videos", "frame 1"),
        ({"videos": Image.new("RGB", (9, 9))}, "videos", "One picture"),
        ({"videos": b"x", "raw": True}, "videos", "placeholder"),
        ({"fps": 0}, "fps", "above 0"),
        ({"fps": float("nan")}, "fps", "above 0"),
        ({"max_frames": 10**6}, "max_frames", "4,096"),
        ({"max_frames": 1.5}, "max_frames", "whole"),
        ({"prompt": [user({"type": "video"})]}, "videos", "slot"),
        ({"prompt": [user({"type": "video", "video": b"x", "video_start": 3})]}, "prompt", "video_start"),
    ],
)
def test_bad_input_is_refused_by_name(watcher, given, param, words):
    with pytest.raises(InputError, match=words) as caught:
        watcher.generate(**{"prompt": "?"} | given)
    assert caught.value.param == param


def test_a_family_with_no_video_training_refuses_by_name():
    model = fastlook.load(tiny_checkpoint("idefics3"), dtype="float32", context=256)
    with model, pytest.raises(InputError, match="tiny-idefics3 was not trained on video"):
        model.generate("?", videos=scenes())


def test_pyav_is_imported_only_for_a_clip():
    python("-c", "import sys, fastlook._media.video.reader; assert 'av' not in sys.modules")
