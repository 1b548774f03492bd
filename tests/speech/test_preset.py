"""The benchmark's speech preset."""

import json
from dataclasses import replace

import pytest
import torch

from fastlook._bench.speech_peer import random_speech_model
from fastlook._bench.speech_presets import SPEECH_PRESETS, SPEECH_TEXT
from fastlook._bench.speech_run import preset_checkpoint
from fastlook._speech.prompt import EncodedVoice, SpeechPrompts
from fastlook._speech.sampler import Draws
from tests.speech import tiny
from tests.support.command import run
from tests.support.full_size import logits_error

NAME = "higgs-audio-3b"


@pytest.fixture
def small(monkeypatch):
    preset = SPEECH_PRESETS[NAME]
    text = preset.text_config | tiny.TEXT_SHAPES | {"vocab_size": 2048, "max_position_embeddings": 16384}
    tokens = {token: number - 126000 for token, number in preset.special_tokens.items()}
    ids = {"audio_out_token_idx": 2016, "audio_out_bos_token_id": 2013, "pad_token_id": 2001}
    config = preset.config | ids | {"text_config": text}
    monkeypatch.setitem(SPEECH_PRESETS, "small", replace(preset, config=config, special_tokens=tokens))
    return "small"


def both_sides(name, device, dtype, voice_frames, steps):
    """Our logits, and a function that gives transformers' in a dtype."""
    with preset_checkpoint(name) as checkpoint:
        generator = tiny.load_generator(checkpoint, device=device, dtype=dtype)
    voice = EncodedVoice("Say it.", generator._books.delayed(tiny.random_frames(voice_frames, size=1024)))
    parts = SpeechPrompts(checkpoint, generator.context).build(SPEECH_TEXT, voice)
    frames = tiny.random_frames(steps, seed=1, size=1024)

    def theirs(dtype):
        return tiny.oracle_logits(random_speech_model(checkpoint.config, device, dtype), parts, frames)

    return tiny.our_logits(generator, parts, frames, Draws()), theirs


def test_the_peer_has_the_same_weights(small):
    ours, theirs = both_sides(small, torch.device("cpu"), torch.float32, 5, 3)
    assert ours.std() > 1 and (ours - theirs(torch.float32)).abs().max() < 1e-3


@pytest.mark.gpu
def test_logits_at_full_size_are_as_close_as_transformers_own_bfloat16():
    ours, theirs = both_sides(NAME, torch.device("cuda", 0), torch.bfloat16, 250, 48)
    exact = theirs(torch.float32)
    error, allowed = logits_error(ours, exact), 1.5 * logits_error(theirs(torch.bfloat16), exact)
    print(f"{NAME}: error {error:.4f}, allowed {allowed:.4f}")
    assert error <= allowed


def test_the_preset_has_the_published_size():
    with preset_checkpoint(NAME) as checkpoint:
        model = random_speech_model(checkpoint.config, torch.device("meta"), torch.bfloat16)
    text_head = model.model.embed_tokens.weight.numel()
    assert 2 * (model.num_parameters() + text_head) == 11_542_566_912


def test_the_command_reports_frames_a_second_beside_the_peers(small, monkeypatch):
    monkeypatch.setattr("fastlook._bench.bandwidth.read_bandwidth", lambda _: 1e9)
    flags = ("--device", "cpu", "--dtype", "float32", "--max-tokens", 12, "--runs", 1, "--sampled", "--json")
    done = run("bench", "--preset", small, "--peer", "transformers-eager", *flags)
    assert done.status == 0, done.err
    result = json.loads(done.out)
    weights = 2 * 128 * (128 + 2 * 64 + 128 + 3 * 256) + 8 * 1026 * 128  # no text feed-forward, no text head
    assert result["bytes_per_token"] == 4 * (weights + 2 * 2 * 64 * (result["prompt_tokens"] + 6))
    assert result["bandwidth_fraction"] == pytest.approx(
        result["bytes_per_token"] * result["decode_tok_s"] / 1e9
    )
    assert "sampled_decode_tok_s" in result and "decode_tok_s" in result["peers"]["transformers eager"]
    assert "does not apply" in run("bench", "--preset", small, "--schema").err
