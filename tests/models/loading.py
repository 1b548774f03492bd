"""Families, encoders and models of the tiny checkpoints, each made once."""

import functools
import json

import numpy as np
import torch

from fastlook._checkpoint import metadata
from fastlook._checkpoint.checkpoint import Checkpoint
from fastlook._checkpoint.sources import TensorSource
from fastlook._checkpoint.weights import Weights
from fastlook._engine.model import load_checkpoint
from fastlook._models.family import finish
from fastlook._models.registry import family_of
from fastlook._ops.reference import Ops
from tests.support.checkpoints import opened
from tests.support.tokens import IMAGE, tiny_tokenizer, token_id

CPU = torch.device("cpu")


# The published widths, tiles and limits, with few blocks: settings of the model and its image processor.
_CLIP = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
    "num_hidden_layers": 3,
}
_SIGLIP = _CLIP | {
    "model_type": "siglip_vision_model",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "image_size": 384,
    "num_hidden_layers": 2,
}
_SMOL = {"hidden_size": 768, "image_size": 512, "patch_size": 16, "num_hidden_layers": 2}
FULL_SIZE = {
    "llava": ({"vision_config": _CLIP}, {}),
    "llava_next": ({"vision_config": _CLIP}, {}),
    "llava_onevision": ({"vision_config": _SIGLIP}, {}),
    "smolvlm": (
        {"vision_config": _SMOL, "scale_factor": 4, "image_token_id": token_id(IMAGE)},
        {"size": {"longest_edge": 2048}},
    ),
    "qwen2_5_vl": (
        {"vision_config": {"hidden_size": 1280, "depth": 2}},
        {"min_pixels": 3136, "max_pixels": 12845056},
    ),
    "qwen3_vl": (
        {"vision_config": {"depth": 4, "deepstack_visual_indexes": [0, 1, 2]}},
        {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    ),
}


@functools.cache
def vision_of(family):
    return family_of(opened(family)).vision


def load_model(checkpoint, **options):
    return load_checkpoint(checkpoint, device="cpu", dtype="float32", context=1024, **options)


def load_encoder(checkpoint, dtype=torch.float32, device=CPU, ops=Ops):
    """A function from a PIL image to its features."""
    vision = family_of(checkpoint).vision
    operations = ops(device, dtype)
    encoder = vision.load(Weights(checkpoint.weights, device, dtype), operations)

    def encode(image, max_tokens=None, images=1):
        return finish(encoder([(np.array(image), vision.plan(*image.size, max_tokens, images))]))[0]

    return encode


def pixels_of(image):
    return torch.from_numpy(np.array(image))


def described(config, image_config=None, weights=None, tokenizer=None):
    """A checkpoint that is little more than the settings of its config.json."""
    return Checkpoint(
        name="described",
        config=metadata.parse_config(config, "described"),
        image_config=image_config or {},
        processor_config={},
        tokenizer=tokenizer,
        chat_template=None,
        eos_token_ids=frozenset(),
        sampling_defaults={},
        dtype=None,
        scheme=None,
        weights=weights or TensorSource({}),
    )


@functools.cache
def full_size(family):
    config, images = FULL_SIZE[family]
    return described({"model_type": family, **config}, images, tokenizer=tiny_tokenizer())


def read_json(folder, name):
    return json.loads((folder / name).read_text()) if (folder / name).exists() else {}
