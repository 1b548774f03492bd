"""The check that is run at full size on a GPU, here at a small one."""

from dataclasses import replace

import pytest
import torch

from fastlook._bench.presets import PRESETS
from tests.support.full_size import FullSize, cut_down, logits_error, tiny_preset


def narrowed(name):
    """Two layers, two heads and small images: a family's tensors, all under their true names."""
    preset = PRESETS[name]
    text, tower = preset.text_config, preset.config["vision_config"]
    hidden = 2 * text.get("head_dim", 128)
    vision = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "num_attention_heads": 2,
        "out_hidden_size": hidden,
    }
    preset = cut_down(
        preset,
        text={
            "hidden_size": hidden,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        },
        vision={key: value for key, value in vision.items() if key in tower},
    )
    size = preset.image_config["size"]
    smaller = (
        {"size": size | {"longest_edge": size["longest_edge"] // 128 if "qwen" in name else 512}}
        if "longest_edge" in size
        else {}
    )
    return replace(preset, image_config=preset.image_config | smaller)


@pytest.mark.parametrize("name", ["llava-1.5-7b", "smolvlm-256m", "qwen3-vl-2b", "qwen2.5-vl-7b"])
def test_both_sides_draw_the_same_weights(name):
    check = FullSize(narrowed(name), "cpu", forced=3)
    with check.load(dtype="float32", context=1024) as model:
        assert (check.engine_logits(model) - check.oracle_logits()).abs().max() < 1e-3


def test_sixteen_bit_logits_pass_the_check_and_a_planted_fault_fails_it():
    check = FullSize(tiny_preset(), "cpu")
    exact = check.oracle_logits()
    allowed = 1.5 * logits_error(check.oracle_logits(torch.bfloat16), exact)
    assert exact.shape == (64, 4096) and allowed < 0.1
    for dtype in ("bfloat16", "float16"):
        with check.load(dtype=dtype) as model:
            assert logits_error(check.engine_logits(model), exact) <= allowed

    def lose_the_newline(model):
        model.model.image_newline.zero_()

    assert logits_error(check.oracle_logits(edit=lose_the_newline), exact) > allowed
