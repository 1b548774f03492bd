"""Logits and codes against transformers, with no codec."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastlook import GenerationError, LoadError
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.metadata import parse_config
from fastlook._checkpoint.original_higgs import converted_config
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights, WeightSource
from fastlook._models.layers.loader import Loader
from fastlook._ops.reference import Ops
from fastlook._speech.family import speech_family
from fastlook._speech.prompt import EncodedVoice, SpeechPrompts
from fastlook._speech.sampler import Draws, FrameChooser, Repeats
from tests.speech import tiny
from tests.speech.tiny import BEGIN, BOOKS, CODEBOOKS, END, load_generator
from tests.support.checkpoints import published
from tests.support.full_size import logits_error

GREEDY = Draws(redraw_repeats=False)
VOICE = EncodedVoice("This is how I sound.", CODEBOOKS.delayed(tiny.random_frames(70)))
TEXTS = ("Hello there.", "The rain is over.", "Ça va ?")


def prompt(text=TEXTS[0], voice=None):
    return SpeechPrompts(open_checkpoint(tiny.converted()), 1024).build(text, voice)


def assert_greedy_frames_match(generator, voice):
    lengths = []
    for text in TEXTS:
        parts = prompt(text, voice)
        expected = tiny.oracle_frames(tiny.oracle_inputs(tiny.oracle(), parts))
        assert (expected[0] == BEGIN).all() and (expected[-1] == END).all()
        np.testing.assert_array_equal(generator._start_frames(parts, GREEDY, 200).result(), expected)
        lengths.append(len(expected))
    assert max(lengths) > 3 * BOOKS  # some frames lie between the pattern's start and its end


@pytest.mark.parametrize("voice", [None, VOICE], ids=["plain", "voice"])
@pytest.mark.parametrize("layout", [tiny.converted, tiny.original])
def test_greedy_codes_equal_transformers_from_the_first_frame_to_the_last(layout, voice):
    assert_greedy_frames_match(tiny.tiny_generator(layout()), voice)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::fastlook.FastlookWarning")
@pytest.mark.parametrize("voice", [None, VOICE], ids=["plain", "voice"])
def test_greedy_codes_from_a_graph_equal_transformers(voice):
    assert_greedy_frames_match(tiny.tiny_generator(device="cuda"), voice)


def test_logits_match_when_the_prompt_is_read_in_chunks_and_a_text_norm_on_audio_rows_shows():
    parts, frames = prompt(voice=VOICE), tiny.random_frames(20, seed=1)
    expected = tiny.oracle_logits(tiny.oracle(), parts, frames)
    generator = tiny.tiny_generator(chunk_rows=26)
    assert (tiny.our_logits(generator, parts, frames, GREEDY) - expected).abs().max() < 1e-3

    text, audio = (decoder.blocks for decoder in generator._runner.decoders)
    audio[0] = replace(audio[0], norms=(text[0].norms[0], audio[0].norms[1]))
    assert (tiny.our_logits(generator, parts, frames, GREEDY) - expected).abs().max() > 0.1


@pytest.mark.gpu
def test_the_cuda_kernels_give_the_logits_and_the_draws(fast_ops, monkeypatch):
    ops = fast_ops(torch.float16)
    generator = tiny.tiny_generator(device=ops.device, dtype=ops.dtype, ops=lambda *_: ops)
    ids = prompt()[0]
    parts, frames = [ids[:70], VOICE.frames[:11], ids[-9:]], tiny.random_frames(4, seed=1)
    expected = tiny.oracle_logits(tiny.oracle(), parts, frames)
    assert logits_error(tiny.our_logits(generator, parts, frames, GREEDY), expected) < 0.01

    draws, reference = Draws(0.8, 20, 0.9, seed=3), Ops(torch.device("cpu"), torch.float32)
    chooser, earlier = FrameChooser(CODEBOOKS, Repeats(), reference), parts[1]
    chooser.reset(draws, earlier)
    sampler, expected = generator._runner.sampler, []

    def watched(logits, sequences):
        chooser.choose(logits.cpu().view(BOOKS, -1))
        expected.append(chooser.frame.tolist())
        return sampler(logits, sequences)

    monkeypatch.setattr(generator._runner, "sampler", watched)
    assert generator._start_frames(parts, draws, 41, ignore_end=True).result()[1:].tolist() == expected


@pytest.mark.parametrize(("options", "bound"), [({"dtype": "bfloat16"}, 0.05), ({"quantize": "int8"}, 0.05)])
def test_narrower_weights_stay_close(options, bound):
    parts, frames = prompt(voice=VOICE), tiny.random_frames(4, seed=1)
    actual = tiny.our_logits(tiny.tiny_generator(**options), parts, frames, GREEDY)
    assert 1e-4 < logits_error(actual, tiny.oracle_logits(tiny.oracle(), parts, frames)) < bound


def test_frames_stop_where_the_context_ends():
    parts = prompt()
    generator = tiny.tiny_generator(context=len(parts[0]) + 5)
    expected = tiny.oracle_frames(tiny.oracle_inputs(tiny.oracle(), parts), most=6)
    np.testing.assert_array_equal(generator._start_frames(parts, GREEDY, 200).result(), expected)


def test_logits_that_are_not_finite_are_an_error():
    tensors = dict(tiny.oracle().state_dict())
    tensors["model.norm.weight"] = torch.full((128,), torch.nan)
    checkpoint = replace(open_checkpoint(tiny.converted()), weights=TensorSource(tensors))
    with pytest.raises(GenerationError, match="not finite"):
        load_generator(checkpoint, device="cpu", dtype="float32")._start_frames(
            prompt(), Draws(), 20
        ).result()


@pytest.mark.parametrize(
    ("saved", "repeats"),
    [
        ({}, (7, 2)),
        ({"ras_win_len": 4, "ras_win_max_num_repeat": 3}, (4, 3)),
        ({"ras_win_len": None}, (0, 2)),
    ],
)
def test_the_checkpoint_sets_what_counts_as_a_repeat(tmp_path, saved, repeats):
    folder = shutil.copytree(tiny.converted(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(saved))
    assert tiny.tiny_generator(folder)._runner.sampler.chooser._repeats == repeats


def test_a_variant_of_the_original_layout_is_refused_by_name():
    raw = json.loads((tiny.original() / "config.json").read_text())
    with pytest.raises(LoadError, match="audio_dual_ffn_layers"):
        converted_config(raw | {"audio_dual_ffn_layers": [1]}, "it")


class Indexed(WeightSource):
    def __init__(self, names):
        self.names, self.read = set(names), {}

    def has(self, name):
        return name in self.names

    def tensor(self, name, shape, device, dtype):
        self.read[name] = torch.empty(shape, device=device, dtype=dtype)
        return self.read[name]


def test_every_published_tensor_maps_and_the_sizes_add_up():
    folder = published("higgs-audio-v2-generation-3B-base")
    raw, index = (
        json.loads((folder / name).read_text()) for name in ("config.json", "model.safetensors.index.json")
    )
    config = parse_config(converted_config(raw, "it"), "it")
    source, meta = Indexed(index["weight_map"]), torch.device("meta")
    checkpoint = replace(open_checkpoint(tiny.original()), config=config, weights=source)
    weights, ops = Weights(source, meta, torch.bfloat16), Ops(meta, torch.bfloat16)
    family = speech_family(checkpoint)
    family.load_decoders(Loader(weights, ops))
    family.load_encoder(weights, ops)
    assert source.names ^ source.read.keys() == {"audio_decoder_proj.text_lm_head.weight"}
    text_head = source.read["embed_tokens.weight"].nbytes
    assert (
        sum(tensor.nbytes for tensor in source.read.values()) + text_head == index["metadata"]["total_size"]
    )
