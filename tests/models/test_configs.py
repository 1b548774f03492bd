"""What configs are read as, and what is refused."""

from dataclasses import replace

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._checkpoint.sources import TensorSource
from fastlook._errors import LoadError
from fastlook._models import registry
from fastlook._models.registry import family_of
from tests.models.loading import described
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python
from tests.support.recipes import RECIPES

LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def test_every_family_has_a_tiny_checkpoint():
    assert set(RECIPES) - {"gemma4_moe"} == set(registry.FAMILIES)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        {"rope_type": "llama3", **LLAMA3},
        YARN,
        {**YARN, "attention_factor": 1.5},
    ],
)
def test_scaled_frequencies_in_the_old_spelling(scaling):
    settings = {"model_type": "llama", "max_position_embeddings": 131072, "rope_theta": 5e5}
    checkpoint = described({**settings, "rope_scaling": scaling})
    frequencies, gain = ROPE_INIT_FUNCTIONS[checkpoint.config.rope_parameters["rope_type"]](checkpoint.config)
    rotary = family_of(checkpoint).decoder.blocks[0].mixer.rotary
    torch.testing.assert_close(torch.tensor(rotary.frequencies), frequencies, atol=0, rtol=1e-6)
    assert rotary.gain == pytest.approx(gain)


def test_yarn_lengthens_the_context():
    checkpoint = described({"model_type": "qwen2", "max_position_embeddings": 32768, "rope_scaling": YARN})
    assert family_of(checkpoint).decoder.max_positions == 131072


def test_a_mistral_that_lists_its_windowed_layers():
    kinds = ["full_attention", "sliding_attention"]
    config = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 99, "layer_types": kinds}
    assert [block.mixer.window for block in family_of(described(config)).decoder.blocks] == [None, 99]


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_head_tied_in_the_text_config_alone(stores_head):
    weights = TensorSource({"language_model.lm_head.weight": torch.zeros(1)} if stores_head else {})
    config = {"model_type": "llava_next", "text_config": {"model_type": "qwen2", "tie_word_embeddings": True}}
    assert family_of(described(config, weights=weights)).decoder.tied_head is not stores_head


@pytest.mark.parametrize(
    ("config", "images", "message"),
    [
        ({"model_type": "gpt2"}, {}, "'gpt2'.*llava_next.*qwen3_vl.*mistral"),
        ({"model_type": "llava", "text_config": {"model_type": "gemma"}}, {}, "'gemma'.*llama, mistral"),
        ({"model_type": "llava", "vision_config": {"model_type": "pixtral"}}, {}, "'pixtral'.*clip_vision"),
        (
            {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            {},
            "'dynamic'.*'yarn'",
        ),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, {}, "partial_rotary_factor=0.5"),
        ({"model_type": "llama", "hidden_act": "relu"}, {}, "'relu'.*'silu'"),
        ({"model_type": "llava", "projector_hidden_act": "relu"}, {}, "'relu'.*gelu"),
        ({"model_type": "llava", "vision_feature_layer": 40}, {}, "vision_feature_layer=40"),
        ({"model_type": "llava"}, {"resample": 0}, "resample=0.*bicubic"),
        ({"model_type": "llava_next", "image_grid_pinpoints": [[336, 500]]}, {}, "multiples of 336"),
        ({"model_type": "llava_next", "vision_feature_select_strategy": "full"}, {}, "need 'default'"),
        ({"model_type": "llava_onevision", "vision_aspect_ratio": "pad"}, {}, "'pad'.*anyres_max_N"),
        ({"model_type": "qwen2_5_vl", "vision_config": {"hidden_act": "gelu"}}, {}, "'gelu'.*'silu'"),
        (
            {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [8, 8]}},
            {},
            "add up to 64",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(config, images, message):
    with pytest.raises(LoadError, match=message):
        family_of(described(config, images))


def test_families_import_nothing_of_transformers():
    program = "import sys, fastlook._models.registry; print('transformers' in sys.modules)"
    assert python("-c", program).stdout == "False\n"


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
def test_an_image_setting_of_the_wrong_kind_is_a_load_error(kind):
    checkpoint = open_checkpoint(tiny_checkpoint(kind))
    with pytest.raises(LoadError, match="preprocessor_config"):
        family_of(replace(checkpoint, image_config={"size": 224}))


def test_a_count_of_zero_is_refused_by_name():
    with pytest.raises(LoadError, match="num_key_value_heads=0"):
        family_of(described({"model_type": "llama", "num_key_value_heads": 0}))
