"""The configs, tensor names and vocabularies of published checkpoints, without their weights."""

import re
from dataclasses import astuple

import pytest
import torch
import transformers

from fastlook._bench.presets import PRESETS
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights
from fastlook._models.layers.loader import Loader
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from tests.models.loading import described, read_json
from tests.prompt.support import builder_for
from tests.support.checkpoints import published
from tests.support.oracle import random_image, reference_inputs

META = torch.device("meta")
# LLaVA reads the last block but one, and no norm after it.
PAST_THE_FEATURE_LAYER = r"vision_tower\.vision_model\.(encoder\.layers\.23\.|post_layernorm\.)"


def published_checkpoint(name, weights=None):
    folder = published(name)
    return described(read_json(folder, "config.json"), read_json(folder, "preprocessor_config.json"), weights)


def without_nesting(name):
    return re.sub(r"^(model\.|language_model\.)+|vision_model\.", "", name)


@pytest.mark.parametrize(
    ("name", "skipped", "skipped_count"),
    [
        ("llava-1.5-7b-hf", PAST_THE_FEATURE_LAYER, 18),
        ("Qwen2.5-VL-7B-Instruct", None, 0),
        ("Qwen3-VL-4B-Instruct", None, 0),
        ("Qwen3-VL-8B-Instruct", None, 0),
    ],
)
def test_every_tensor_is_used_or_knowingly_skipped(name, skipped, skipped_count):
    """Names come from the published index, and shapes from transformers' model of the published config."""
    index = read_json(published(name), "model.safetensors.index.json")
    with META:
        model = transformers.AutoModelForImageTextToText.from_config(published_checkpoint(name).config)
    shapes = {without_nesting(key): tensor for key, tensor in model.state_dict().items()}
    source = TensorSource({key: shapes[without_nesting(key)] for key in index["weight_map"]})

    family = family_of(published_checkpoint(name, source))
    weights, ops = Weights(source, META, torch.bfloat16), Ops(META, torch.bfloat16)
    family.load_decoders(Loader(weights, ops))
    family.vision.load(weights, ops)

    unused = set(index["weight_map"]) - source.used
    assert len(unused) == skipped_count
    assert all(re.match(skipped, key) for key in unused)


# Decoder: layers, width, MLP width, heads, KV heads, head size, vocabulary, epsilon, rotary base, tied head.
# Tower: blocks that run, width, MLP width, heads, activation, epsilon, RMS norms.
DIMENSIONS = {
    "llava-1.5-7b-hf": (
        (32, 4096, 11008, 32, 32, 128, 32064, 1e-5, 1e4, False),
        (23, 1024, 4096, 16, "quick_gelu", 1e-5, False),
    ),
    "llava-onevision-qwen2-7b-ov-chat-hf": (
        (28, 3584, 18944, 28, 4, 128, 152128, 1e-6, 1e6, False),
        (26, 1152, 4304, 16, "gelu_tanh", 1e-6, False),
    ),
    "llava-onevision-qwen2-72b-ov-hf": (
        (80, 8192, 29568, 64, 8, 128, 152128, 1e-6, 1e6, False),
        (26, 1152, 4304, 16, "gelu_tanh", 1e-6, False),
    ),
    "Qwen2-VL-2B-Instruct-AWQ": (
        (28, 1536, 8960, 12, 2, 128, 151936, 1e-6, 1e6, True),
        (32, 1280, 5120, 16, "quick_gelu", 1e-6, False),
    ),
    "Qwen2.5-VL-7B-Instruct": (
        (28, 3584, 18944, 28, 4, 128, 152064, 1e-6, 1e6, False),
        (32, 1280, 3420, 16, "silu", 1e-6, True),
    ),
    "Qwen3-VL-4B-Instruct": (
        (36, 2560, 9728, 32, 8, 128, 151936, 1e-6, 5e6, True),
        (24, 1024, 4096, 16, "gelu_tanh", 1e-6, False),
    ),
    "Qwen3-VL-8B-Instruct": (
        (36, 4096, 12288, 32, 8, 128, 151936, 1e-6, 5e6, False),
        (27, 1152, 4304, 16, "gelu_tanh", 1e-6, False),
    ),
    "Qwen3-0.6B-W4A16": ((28, 1024, 3072, 16, 8, 128, 151936, 1e-6, 1e6, True), None),
}


@pytest.mark.parametrize("name", DIMENSIONS)
def test_dimensions_and_epsilons(name):
    family = family_of(published_checkpoint(name))
    d = family.decoder
    (block,) = set(d.blocks)
    heads = block.mixer
    base = float(f"{heads.rotary.frequencies[32] ** -2:.3g}")
    widths = d.hidden_size, block.ffn.width, heads.heads, heads.kv_heads, heads.head_dim, d.vocab_size
    tower = family.vision and astuple(family.vision.tower.transformer)[1:-1]
    assert ((len(d.blocks), *widths, d.norm_eps, base, d.tied_head), tower) == DIMENSIONS[name]
    assert d.reaches == ((None, False),)


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", (0,) * 16 + (1,) * 24 + (2,) * 24),
        ("Qwen2.5-VL-7B-Instruct", (0,) * 16 + (1,) * 24 + (2,) * 24),
        ("Qwen3-VL-8B-Instruct", (0, 1, 2) * 20 + (0,) * 4),
    ],
)
def test_rotary_axes(name, axes):
    assert family_of(published_checkpoint(name)).decoder.blocks[0].mixer.rotary.axes == axes


@pytest.mark.parametrize("images", [0, 1, 2])
def test_llava_prompt_ids(images):
    folder, pictures = published("llava-1.5-7b-hf"), [random_image(90, 60)] * images
    builder = builder_for(open_checkpoint(folder))
    expected = reference_inputs(folder, "What is in the café?", pictures)["input_ids"][0].tolist()
    assert builder.build("What is in the café?", pictures).token_ids == expected
    assert expected.count(32000) == 576 * images


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-0.8B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.6-35B-A3B"),
        *(f"gemma-4-{size}-it" for size in ("E2B", "E4B", "26B-A4B", "31B")),
        "gemma-3-4b-it",
    ],
)
def test_todays_models_read_all_of_transformers_tensors_but_the_audio_towers(name):
    with META:
        model = transformers.AutoModelForImageTextToText.from_config(published_checkpoint(name).config)
    source = TensorSource(
        {
            key: x
            for key, x in model.state_dict().items()
            if key != "lm_head.weight" or not model.config.tie_word_embeddings
        }
    )
    family = family_of(published_checkpoint(name, source))
    weights, ops = Weights(source, META, torch.bfloat16), Ops(META, torch.bfloat16)
    family.load_decoders(Loader(weights, ops))
    family.vision.load(weights, ops)
    assert not [key for key in source.names() - source.used if "audio" not in key]
    if preset := PRESETS.get(name.lower().removesuffix("-it")):
        own = family_of(described(preset.config))
        assert (own.decoder, own.vision.tower) == (family.decoder, family.vision.tower)
