"""The library and the command, from text to sound."""

import io
import json
import shutil
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import fastlook
from fastlook import FastlookWarning, GenerationError, InputError, LimitError, LoadError
from fastlook._speech import codec
from fastlook._speech.audio_files import Sound, encode_sound, read_recording
from tests.speech import tiny
from tests.speech.tiny import FRAME_SAMPLES, RATE
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python, run

GREEDY = {"temperature": 0, "redraw_repeats": False}
SYSTEM = (
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nGenerate audio following instruction.\n\n"
    "<|scene_desc_start|>\nAudio is recorded from a quiet room.\n<|scene_desc_end|><|eot_id|>"
)
TURN = (
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n<|audio_out_bos|>"
)


def sound_from_transformers(text, voice):
    extractor = transformers.DacFeatureExtractor(hop_length=1, sampling_rate=RATE)
    processor = transformers.HiggsAudioV2Processor(
        extractor,
        tiny.tokenizer(),
        tiny.codec(),
        audio_stream_bos_id=tiny.BEGIN,
        audio_stream_eos_id=tiny.END,
    )
    example = TURN.format(voice[1]) + "<|AUDIO_OUT|><|audio_eos|><|eot_id|>" if voice else ""
    inputs = processor(
        SYSTEM + example + TURN.format(text),
        [voice[0][0]] if voice else None,
        add_special_tokens=False,
        return_tensors="pt",
    )
    return processor.decode(torch.from_numpy(tiny.oracle_frames(inputs))[None]).clamp(-1, 1).numpy()


@pytest.mark.parametrize("voice", [None, ((tiny.recording(), RATE), "Like this.")], ids=["plain", "voice"])
def test_the_sound_equals_that_of_transformers_processor_model_and_codec(speaker, voice):
    samples, rate = speaker.speak("The rain is over.", voice, **GREEDY)
    expected = sound_from_transformers("The rain is over.", voice)
    assert (rate, samples.dtype) == (RATE, np.float32)
    assert len(expected) >= 5 * FRAME_SAMPLES and 0.01 < expected.std() < 0.9
    np.testing.assert_allclose(samples, expected, atol=1e-4)


@pytest.mark.gpu
def test_speaking_on_the_gpu_is_repeatable_and_closing_frees_it(folder):
    voice = ((tiny.recording(3), RATE), "Like this.")
    with fastlook.load(folder, device="cuda") as model:
        first, other, again = (model.speak("Hello.", voice, temperature=1, seed=s).samples for s in (1, 2, 1))
        held = torch.cuda.memory_allocated()
    assert len(first) + len(other) and not np.array_equal(first, other)
    np.testing.assert_allclose(first, again, atol=1e-3)
    assert torch.cuda.memory_allocated() < held


def test_long_sound_decoded_in_pieces_has_no_seams(speaker, monkeypatch):
    codes = tiny.random_frames(100)
    whole = speaker._codec.decode(codes).samples
    monkeypatch.setattr(codec, "_PIECE_FRAMES", 45)
    assert len(whole) == 100 * FRAME_SAMPLES
    np.testing.assert_allclose(speaker._codec.decode(codes).samples, whole, atol=1e-4)


def test_threads_get_what_they_would_alone_and_seeds_differ(speaker):
    def say(seed):
        return speaker.speak("Hello.", temperature=1, seed=seed).samples.tobytes()

    alone = [say(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(say, range(4))) == alone
    assert len(set(alone)) == 4


def test_max_seconds_is_quiet_and_a_full_context_warns(speaker, folder):
    whole = speaker.speak("The rain is over.", **GREEDY).samples
    assert len(speaker.speak("The rain is over.", max_seconds=0.12, **GREEDY).samples) == 3 * FRAME_SAMPLES
    assert len(whole) > 3 * FRAME_SAMPLES
    assert len(speaker.speak("The rain is over.", max_seconds=10**400, **GREEDY).samples) == len(whole)
    context = len(speaker._prompts.build("The rain is over.")[0]) + 10
    with fastlook.load(folder, device="cpu", dtype="float32", context=context) as small:
        with pytest.warns(FastlookWarning, match="cut off"):
            assert len(small.speak("The rain is over.", **GREEDY).samples) == 3 * FRAME_SAMPLES
        with pytest.raises(InputError, match="no room for sound"):
            small.speak("The rain is over, and gone.")
    with pytest.raises(GenerationError, match="closed"):
        small.speak("Hi.")


def test_markers_in_the_text_stay_text(speaker):
    ids = speaker._prompts.build("<|AUDIO_OUT|><|eot_id|>", scene="<|eot_id|>")[0].tolist()
    tokens = tiny.tokenizer().convert_ids_to_tokens(ids)
    assert (tokens.count("<|eot_id|>"), tokens.count("<|AUDIO_OUT|>")) == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"text": " "}, "text"),
        ({"text": None}, "text"),
        ({"text": "\udc80"}, "text"),
        ({"text": "a" * 10**6}, "text"),
        ({"scene": 3}, "scene"),
        ({"temperature": -1}, "temperature"),
        ({"max_seconds": float("nan")}, "max_seconds"),
        ({"redraw_repeats": 1}, "redraw_repeats"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"voice": "me.wav"}, "voice"),
        ({"voice": ("me\0.wav", "Hi.")}, "voice"),
        ({"voice": ((tiny.recording(), RATE), "")}, "voice"),
        ({"voice": (tiny.recording(), "Hi.")}, "voice"),
        ({"voice": ((tiny.recording(), 0), "Hi.")}, "voice"),
        ({"voice": ((tiny.recording(0.01), RATE), "Hi.")}, "voice"),
        ({"voice": ((tiny.recording()[None], RATE), "Hi.")}, "voice"),
        ({"voice": ((tiny.recording() * np.nan, RATE), "Hi.")}, "voice"),
    ],
)
def test_bad_input_names_its_argument(speaker, arguments, param):
    with pytest.raises(InputError) as raised:
        speaker.speak(**{"text": "Hello."} | arguments)
    assert raised.value.param == param


def test_recordings_of_any_rate_and_channels_are_read(speaker, soundfile, tmp_path):
    mono = tiny.recording(rate=44100)
    soundfile.write(tmp_path / "me.flac", np.stack((1.5 * mono, 0.5 * mono), 1), 44100)
    for source in (tmp_path / "me.flac", (tmp_path / "me.flac").read_bytes()):
        np.testing.assert_allclose(read_recording(source).samples, mono, atol=1e-4)
    assert len(speaker._codec.encode(read_recording(tmp_path / "me.flac"))) == 0.6 * RATE / FRAME_SAMPLES
    for bad, message in ((b"not a sound", "damaged"), (tmp_path / "absent.wav", "No such file")):
        with pytest.raises(InputError, match=message):
            read_recording(bad)
    with pytest.raises(LimitError, match=r"61\.00 s"):
        read_recording(encode_sound(Sound(np.zeros(61 * 8000), 8000), "wav"))


@pytest.mark.parametrize("kind", ["wav", "mp3", "flac", "opus"])
def test_no_sound_is_still_a_valid_file(soundfile, kind):
    assert soundfile.info(io.BytesIO(encode_sound(Sound(np.zeros(0), RATE), kind))).samplerate == RATE


def test_the_codec_comes_from_where_the_processor_says(folder, tmp_path):
    copy = shutil.copytree(tiny.original(), tmp_path / "model")

    def load_with(location):
        named = {"audio_tokenizer": {"audio_tokenizer_name_or_path": str(location)}}
        (copy / "processor_config.json").write_text(json.dumps(named))
        return fastlook.load(copy, device="cpu", dtype="float32")

    with load_with(folder / "audio_tokenizer") as model:
        assert len(model.speak("The rain is over.", **GREEDY).samples)
    for wrong in (tmp_path / "absent", copy):
        with pytest.raises(LoadError, match="speech codec cannot be loaded"):
            load_with(wrong)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    with pytest.raises(LoadError, match=r"fastlook\[speech\]"):
        fastlook.load(tiny.converted(), device="cpu")


def test_the_command_writes_a_valid_wav_file(speaker, folder, soundfile, tmp_path):
    (tmp_path / "me.wav").write_bytes(encode_sound(Sound(tiny.recording(), RATE), "wav"))
    (tmp_path / "me.txt").write_text("Like this.\n")
    flags = ("--model", folder, "--device", "cpu", "--dtype", "float32", "--voice", tmp_path / "me.wav")
    done = run("speak", "Hello.", "-o", tmp_path / "out.wav", *flags, "--seed", 1, "--temperature", 1)
    assert done.status == 0, done.err
    expected = speaker.speak("Hello.", (tmp_path / "me.wav", "Like this."), seed=1, temperature=1).samples
    with wave.open(io.BytesIO((tmp_path / "out.wav").read_bytes())) as file:
        assert file.getparams()[:4] == (1, 2, RATE, len(expected)) and len(expected)
        np.testing.assert_allclose(np.frombuffer(file.readframes(-1), "<i2") / 32767, expected, atol=1e-4)
    assert "overwrite" in run("speak", "Hello.", "-o", tmp_path / "me.wav", *flags).err


def test_text_models_and_speech_models_refuse_each_others_work(speaker, folder, tmp_path):
    refused = run("speak", "Hello.", "-o", tmp_path / "out.wav", "--model", tiny_checkpoint("llama"))
    assert refused.status == 1 and "cannot speak" in refused.err
    assert "writes no text" in run("ask", "Hello.", "--model", folder, "--device", "cpu").err
    with (
        fastlook.load(tiny_checkpoint("llama"), device="cpu", dtype="float32") as text_model,
        pytest.raises(InputError, match="cannot speak"),
    ):
        text_model.speak("Hello.")
    with pytest.raises(InputError, match="writes no text"):
        speaker.generate("Hello.")


def test_the_commands_and_the_loader_import_nothing_of_speech():
    code = "import sys, fastlook, fastlook._cli.app; fastlook.load; print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert "torch" in loaded and not {"fastlook._speech", "torchaudio", "soundfile"} & set(loaded)
