"""Image plans at the published models' sizes: transformers' token counts, and sense where it has none."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import LlavaNextProcessor, LlavaOnevisionProcessor
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.llava_next.modeling_llava_next import unpad_image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from fastlook._models.families.llava_next import reading_order
from fastlook._models.registry import family_of
from tests.models.loading import FULL_SIZE, full_size
from tests.support.tokens import IMAGE

lengths = st.one_of(st.integers(1, 64), st.integers(64, 1500), st.integers(1500, 20000))


def any_size(test):
    for size in [
        (161, 184),
        (184, 161),
        (342, 304),
        (304, 342),
        (1024, 768),
        (1, 1),
        (313, 1),
        (3, 200),
        (20000, 1),
    ]:
        test = example(width=size[0], height=size[1])(test)
    return settings(max_examples=200)(given(width=lengths, height=lengths)(test))


@functools.cache
def vision_of(family):
    return family_of(full_size(family)).vision


def processor_count(processor_class, family, width, height, tile, **attributes):
    processor = object.__new__(processor_class)
    grids = SimpleNamespace(image_grid_pinpoints=full_size(family).config.image_grid_pinpoints)
    vars(processor).update(image_processor=grids, **attributes)
    return processor._get_number_of_features(height, width, tile, tile)


@any_size
def test_llava_next_plans_match_transformers(width, height):
    plan = vision_of("llava_next").plan(width, height, None, 1)
    attributes = {"patch_size": 14, "num_additional_image_tokens": 0}
    assert plan.tokens == processor_count(LlavaNextProcessor, "llava_next", width, height, 336, **attributes)

    canvas = select_best_resolution((height, width), full_size("llava_next").config.image_grid_pinpoints)
    shape_only = np.broadcast_to(0, (3, height, width))
    assert plan.content[::-1] == get_patch_output_size(shape_only, canvas, "channels_first")

    rows, columns = canvas[0] // 336, canvas[1] // 336
    numbered = 577 + torch.arange(rows * columns * 576).view(rows, columns, 24, 24)
    kept = unpad_image(numbered.transpose(1, 2).reshape(1, rows * 24, columns * 24), (height, width))[0]
    lines = [index for line in kept.tolist() for index in (*line, 0)]
    assert reading_order(24, plan.grid, plan.kept).tolist() == [*range(1, 577), *lines]


def test_the_reference_job_has_2340_image_tokens():
    assert vision_of("llava_next").plan(1024, 768, None, 1).tokens == 2340


@any_size
def test_onevision_plans_match_transformers(width, height):
    attributes = {"num_image_tokens": 729, "vision_aspect_ratio": "anyres_max_9"}
    expected = processor_count(LlavaOnevisionProcessor, "llava_onevision", width, height, 384, **attributes)
    assert vision_of("llava_onevision").plan(width, height, None, 1).tokens == expected
    assert vision_of("llava_onevision").plan(width, height, None, 2).tokens == 730


@any_size
def test_smolvlm_plans_match_transformers(width, height):
    vision = vision_of("smolvlm")
    plan = vision.plan(width, height, None, 1)
    resized = get_resize_output_image_size(np.broadcast_to(0, (3, height, width)), 2048)
    sizes_only = SimpleNamespace(resize=lambda image, size, resample: size)
    filled = Idefics3ImageProcessorPil.resize_for_vision_encoder(sizes_only, np.broadcast_to(0, resized), 512)
    assert (plan.resized[::-1], plan.columns * 512, plan.rows * 512) == (resized, filled.width, filled.height)

    text = get_image_prompt_string(
        plan.rows, plan.columns, 64, "<fake_token_around_image>", IMAGE, "<global-img>"
    )
    ids = [token for token, repeats in vision.expand(plan) for _ in range(repeats)]
    assert ids == full_size("smolvlm").tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "cell", "least", "most"),
    [("qwen2_5_vl", 28, 3136, 12845056), ("qwen3_vl", 32, 65536, 16777216)],
)
@any_size
def test_qwen_plans_match_transformers(family, cell, least, most, width, height):
    plan = vision_of(family).plan(width, height, None, 1)
    canvas = plan.rows * cell, plan.columns * cell
    if max(width, height) <= 200 * min(width, height):
        assert canvas == plan.content[::-1] == smart_resize(height, width, cell, least, most)
    else:  # which transformers refuses
        padded = max(height, -(-width // 200)), max(width, -(-height // 200))
        assert canvas == smart_resize(*padded, cell, least, most)
        assert min(plan.content) < min(canvas) and max(plan.content) == max(canvas)


@pytest.mark.parametrize("family", FULL_SIZE)
@settings(max_examples=150)
@given(width=lengths, height=lengths, cap=st.one_of(st.integers(1, 70), st.integers(70, 9000)))
@example(width=20000, height=1, cap=3)
@example(width=1170, height=16000, cap=1200)
def test_plans_keep_within_max_tokens(family, width, height, cap):
    vision = vision_of(family)
    native, capped, smallest = (vision.plan(width, height, limit, 1) for limit in (None, cap, 1))
    assert 0 < smallest.tokens <= capped.tokens <= max(cap, smallest.tokens)
    assert capped == native or native.tokens > cap
    assert sum(n for token, n in vision.expand(capped) if token == vision.image_token_id) == capped.tokens
    assert hash(capped) == hash(vision.plan(width, height, cap, 1))


@pytest.mark.parametrize(
    ("family", "tokens_by_cap"),
    [
        ("llava", {1: 576, 5000: 576}),
        ("llava_next", {1: 577, 1000: 577, 1400: 1368, 2339: 1368}),
        ("llava_onevision", {1: 730, 2000: 1728, 3000: 2929}),
        ("smolvlm", {1: 64, 64: 64, 320: 320, 831: 640, 832: 832}),
        ("qwen2_5_vl", {1: 1, 64: 54, 256: 234, 999: 999}),
        ("qwen3_vl", {1: 1, 64: 54, 768: 768}),
    ],
)
def test_a_photo_gets_what_its_cap_allows(family, tokens_by_cap):
    assert {cap: vision_of(family).plan(1024, 768, cap, 1).tokens for cap in tokens_by_cap} == tokens_by_cap
