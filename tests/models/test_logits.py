"""Every family against transformers, through the engine's prefill and cached decoding."""

import functools
import json
import shutil
import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.streams import final_answer
from fastlook._ops.reference import Ops
from tests.models.loading import load_model, read_json
from tests.quant.packing import packed_and_dense
from tests.support.checkpoints import opened, save_checkpoint, tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs, reference_logits, reference_model
from tests.support.recipes import FAMILIES, TEXT_FORMS, VISION_FAMILIES
from tests.support.tracing import start_trace, trace_logits

TOLERANCE = 1e-3
QUESTION = "What is the weather like there, and is the café open?"
FORCED = [40, 41, 77, 200, 13, 99]
WIDE, TALL = random_image(250, 170), random_image(90, 200)
THREE_AXES = [family for family in VISION_FAMILIES if family.startswith(("qwen", "glm", "paddle"))]


class WatchedOps(Ops):
    """Records the steps, and holds them back while `running` is clear."""

    def __init__(self, device, dtype):
        super().__init__(device, dtype)
        self.steps = []
        self.running = threading.Event()
        self.running.set()

    def attend(self, qkv, attention, cache, step):
        assert self.running.wait(60)
        self.steps.append((step.tables[: step.short_rows].tolist(), step.long_runs))
        return super().attend(qkv, attention, cache, step)


@pytest.fixture(scope="module")
def model_of():
    with ExitStack() as models:
        yield functools.cache(lambda family: models.enter_context(load_model(opened(family), ops=WatchedOps)))


def error_of(logits, folder, prompt, images=None, forced=FORCED):
    return (logits - reference_logits(folder, prompt, images, forced=forced)).abs().max().item()


def traced_error(model, folder, images):
    return error_of(trace_logits(model, QUESTION, images, forced=FORCED), folder, QUESTION, images)


@pytest.mark.parametrize("family", FAMILIES + TEXT_FORMS)
def test_text_alone(family, model_of):
    model, folder = model_of(family), tiny_checkpoint(family)
    assert (
        model._prompts.build(QUESTION, None).token_ids
        == reference_inputs(folder, QUESTION)["input_ids"][0].tolist()
    )
    assert traced_error(model, folder, None) < TOLERANCE


@pytest.mark.parametrize("images", [[WIDE], [TALL, WIDE, random_image(60, 60)]], ids=["one", "several"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images(family, images, model_of):
    model, folder = model_of(family), tiny_checkpoint(family)
    prompt, inputs = model._prompts.build(QUESTION, images), reference_inputs(folder, QUESTION, images)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    positions = np.tile(np.arange(len(prompt.token_ids)), (3, 1))
    if family in THREE_AXES:
        del inputs["pixel_values"]
        positions = reference_model(folder).model.get_rope_index(**inputs)[0][:, 0]
    assert prompt.positions.tolist() == positions.tolist()
    assert traced_error(model, folder, images) < TOLERANCE


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_follow_up_from_the_prefix_cache(family, model_of):
    model = model_of(family)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    first = model.generate(messages, [TALL], max_tokens=1)
    messages += [{"role": "assistant", "content": "Rain."}, {"role": "user", "content": "And tomorrow?"}]
    stream, trace = start_trace(model, messages, [TALL], FORCED)
    assert final_answer(stream).cached_tokens > first.prompt_tokens - 16
    assert error_of(torch.stack(trace.logits), tiny_checkpoint(family), messages, [TALL]) < TOLERANCE


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_prefill_chunk_ends_inside_an_image_unless_that_is_two_way(family):
    model = load_model(opened(family), ops=WatchedOps, chunk_rows=16)
    ops, images = model._runner.ops, [WIDE, TALL]
    ops.steps.clear()
    assert traced_error(model, tiny_checkpoint(family), images) < TOLERANCE
    ends = {run.cached + run.rows for _, runs in ops.steps for run in runs}
    for image in model._prompts.build(QUESTION, images).media:
        is_cut = any(image.rows[0] < end <= image.rows[-1] for end in ends)
        assert is_cut != bool(model._runner.family.vision.two_way_rows)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_two_requests_with_different_position_offsets_in_one_batch(family, model_of):
    model, forced = model_of(family), FORCED * 2
    model.clear_caches()
    ops = model._runner.ops
    ops.running.clear()
    ops.steps.clear()
    requests = [(QUESTION, [WIDE]), ("And this?", [TALL])]
    started = [start_trace(model, *request, forced) for request in requests]
    ops.running.set()
    for request, (stream, trace) in zip(requests, started, strict=True):
        final_answer(stream)
        assert error_of(torch.stack(trace.logits), tiny_checkpoint(family), *request, forced) < TOLERANCE
    assert any(len(set(decoding)) == 2 for decoding, _ in ops.steps)


def rotary(**settings):
    return {"config": {"rope_parameters": {"rope_theta": 1e4, **settings}}}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
SIGLIP = {"model_type": "siglip_vision_model", "vision_use_head": False}
VARIANTS = {
    "linear rotary": ("llama", rotary(rope_type="linear", factor=4.0)),
    "yarn": ("qwen2", rotary(**YARN)),
    "tuned yarn": (
        "llama",
        rotary(**YARN, beta_fast=8, beta_slow=2, truncate=False, mscale=2.0, mscale_all_dim=1.0),
    ),
    "biases": ("llama", {"config": {"attention_bias": True, "mlp_bias": True, "head_dim": 16}}),
    "several feature layers": (
        "llava_next",
        {"config": {"vision_feature_layer": [-1, 0, -3], "multimodal_projector_bias": False}},
    ),
    "padded square": ("llava", {"images": {"image_processor_type": "LlavaImageProcessor", "do_pad": True}}),
    "class token kept": (
        "llava",
        {
            "config": {"vision_feature_select_strategy": "full"},
            "images": {"size": {"shortest_edge": 64}, "resample": 2},
            "processor": {"vision_feature_select_strategy": "full"},
        },
    ),
    "SigLIP and Qwen3": (
        "llava",
        {
            "config": {
                "vision_config": SIGLIP,
                "text_config": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
                "vision_feature_select_strategy": "full",
            },
            "images": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 56, "width": 56}},
            "processor": {"vision_feature_select_strategy": "full", "num_additional_image_tokens": 0},
        },
    ),
    "no splitting": ("idefics3", {"images": {"do_image_splitting": False}}),
    "labels outside the vocabulary": ("idefics3", {"images": {"size": {"longest_edge": 160}}}),
    "LLaVA in today's nesting": ("llava_next", {"save_original_format": False}),
    "LightOnOCR with odd patches": (
        "lighton_ocr",
        {"images": {"patch_size": 14, "size": {"longest_edge": 238}}},
    ),
    "Mistral 3 with biases": (
        "mistral3",
        {"config": {"multimodal_projector_bias": True, "vision_feature_layer": -2}},
    ),
    "Qwen in today's nesting": ("qwen2_5_vl", {"save_original_format": False}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, tmp_path):
    family, changes = VARIANTS[variant]
    folder = save_checkpoint(family, tmp_path, **changes)
    images = [WIDE] if family in VISION_FAMILIES else None
    assert traced_error(load_model(open_checkpoint(folder)), folder, images) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_the_flat_config_that_qwen_publishes(family, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "flat")
    config = read_json(folder, "config.json")
    text = config.pop("text_config")
    nested = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": nested["mrope_section"]}
    flat = text | config | {"rope_theta": nested["rope_theta"], "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(flat))
    assert traced_error(load_model(open_checkpoint(folder)), tiny_checkpoint(family), [WIDE]) < TOLERANCE


def test_qwens_awq_layout(tmp_path):
    """A packed decoder beside a dense tower, against transformers on the unpacked matrices."""
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    packed, dense = packed_and_dense("qwen2_vl", tmp_path, awq | {"modules_to_not_convert": ["visual"]})
    checkpoint = open_checkpoint(packed)
    assert checkpoint.scheme.kind == "int4"
    assert traced_error(load_model(checkpoint), dense, [WIDE]) < TOLERANCE


class WrongAnglesInDecoding(Ops):
    def rotate(self, x, table):
        super().rotate(x, table.flip(-1) if len(x) == 1 else table)


class NoWindow(Ops):
    def attend(self, qkv, attention, cache, step):
        return super().attend(qkv, replace(attention, window=None), cache, step)


class WindowOneTooLong(Ops):
    def attend(self, qkv, attention, cache, step):
        return super().attend(qkv, replace(attention, window=attention.window + 1), cache, step)


class NoHeadNorms(Ops):
    def rotate_and_cache(self, y, attention, *rest):
        return super().rotate_and_cache(y, replace(attention, q_norm=None), *rest)


class NoValueNorm(Ops):
    def rotate_and_cache(self, y, attention, *rest):
        return super().rotate_and_cache(y, replace(attention, v_norm=None), *rest)


class NoOutputGate(Ops):
    def gate_heads(self, attended, gates):
        return attended / 2


class StateLostAtEachPage(Ops):
    def scan_delta(self, delta, piece):
        super().scan_delta(delta, piece._replace(before=0 * piece.before))


class ConvolutionForgetsInDecoding(Ops):
    def gated_delta(self, x, gates, delta, cache, batch):
        state, record = delta.layout(delta.key_heads, delta.heads, delta.head_dim)
        cache[:, state:].unflatten(1, (16, -1))[..., : record[0]] = 0
        return super().gated_delta(x, gates, delta, cache, batch)


class OneWayPictures(Ops):
    def attend(self, qkv, attention, cache, step):
        return super().attend(qkv, replace(attention, two_way=None), cache, step)


class TwoWayGlobalLayers(Ops):
    def attend(self, qkv, attention, cache, step):
        return super().attend(qkv, replace(attention, two_way="within"), cache, step)


class NoLayerScalar(Ops):
    def add_normed(self, residual, post, *results):
        return super().add_normed(residual, post._replace(scale=None), *results)


class NoPerLayerEmbedding(Ops):
    def epilogue(self, y, spec):
        return super().epilogue(
            y, spec if spec.factor is None else spec._replace(factor=spec.factor.roll(1, 0))
        )


class NoLogitCap(Ops):
    def cap_logits(self, logits, cap):
        return logits


class NoPatchHeadNorms(Ops):
    def norm_and_rotate(self, x, norm, table):
        self.rotate(x, table)


class OneAxis(Ops):
    def rotary_table(self, positions, frequencies, axes, gain):
        return super().rotary_table(positions, frequencies, axes * (len(positions) != 3), gain)


class TransposedPatches(Ops):
    def rotary_table(self, positions, frequencies, axes, gain):
        return super().rotary_table(
            positions.flip(0) if len(positions) == 2 else positions, frequencies, axes, gain
        )


class NoVisionWindows(Ops):
    def attend_windows(self, queries, keys, values, sizes):
        return super().attend_windows(queries, keys, values, [sum(sizes)])


class SwappedTiles(Ops):
    def attend_patches(self, queries, keys, values):
        return super().attend_patches(queries, keys, values).roll(1, 0)


class OtherFilter(Ops):
    def resize(self, pixels, width, height, kind):
        return super().resize(pixels, width, height, "bicubic" if kind == "lanczos" else "lanczos")


class OtherGelu(Ops):
    def activate(self, x, activation):
        return super().activate(x, "gelu")


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", WrongAnglesInDecoding),
        ("mistral", WindowOneTooLong),
        ("qwen2", NoWindow),
        ("qwen3", NoHeadNorms),
        ("llava", OtherGelu),
        ("llava_next", SwappedTiles),
        ("llava_onevision", SwappedTiles),
        ("idefics3", OtherFilter),
        ("smolvlm", SwappedTiles),
        ("qwen2_vl", TransposedPatches),
        ("qwen2_5_vl", NoVisionWindows),
        ("qwen3_vl", OneAxis),
        *(("glm_ocr", fault) for fault in (NoPatchHeadNorms, OneAxis, WrongAnglesInDecoding)),
        *(("paddleocr_vl", fault) for fault in (TransposedPatches, OneAxis)),
        *(("lighton_ocr", fault) for fault in (TransposedPatches, NoHeadNorms)),
        ("mistral3", OtherFilter),
        *(
            ("qwen3_5", fault)
            for fault in (NoOutputGate, StateLostAtEachPage, ConvolutionForgetsInDecoding, OneAxis)
        ),
        *(("gemma3", fault) for fault in (OneWayPictures, WrongAnglesInDecoding)),
        *(
            ("gemma4", fault)
            for fault in (NoValueNorm, NoLayerScalar, NoPerLayerEmbedding, NoLogitCap, NoWindow)
        ),
        ("gemma4", TransposedPatches),
        ("gemma4_moe", TwoWayGlobalLayers),
        ("gemma4_unified", OneWayPictures),
    ],
)
def test_a_planted_fault_fails_the_check(family, fault):
    images = [WIDE] if family in VISION_FAMILIES else None
    assert (
        traced_error(load_model(opened(family), ops=fault), tiny_checkpoint(family), images) > 3 * TOLERANCE
    )
