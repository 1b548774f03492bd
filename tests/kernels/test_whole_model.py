"""Small models on the kernels, against transformers in float32."""

from dataclasses import replace

import pytest
import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from fastlook._kernels.packing import Format
from fastlook._models.registry import family_of
from fastlook._ops.cuda import CudaOps
from tests.kernels.emulator import Listing
from tests.support.batches import REFERENCE
from tests.support.checkpoints import opened, tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.recipes import FAMILIES, VISION_FAMILIES
from tests.support.tracing import trace_logits

FORCED = [40, 50, 60, 70, 80, 90]
EMULATED = ("llava_next", "qwen3_vl", "qwen3_5_moe", "gemma4")


def small_enough_for_float16(checkpoint):
    return replace(family_of(checkpoint), overflows_float16=False)


@pytest.mark.parametrize(
    "family", [name if name in EMULATED else pytest.param(name, marks=pytest.mark.gpu) for name in FAMILIES]
)
def test_logits_in_float16(fast_ops, family):
    folder, ops = tiny_checkpoint(family), fast_ops(torch.float16)
    images = [random_image(150, 91)] if family in VISION_FAMILIES else None  # on which no experts nearly tie
    prompt = "What is there to say of the things that are in here?"
    expected = reference_logits(folder, prompt, images, forced=FORCED)
    with load_checkpoint(
        open_checkpoint(folder),
        device=ops.device,
        dtype=ops.dtype,
        ops=lambda *_: ops,
        describe=small_enough_for_float16,
    ) as model:
        for _ in ("fresh", "from the prefix cache"):
            actual = trace_logits(model, prompt, images, forced=FORCED)
            assert (actual - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma4", marks=pytest.mark.gpu)])
def test_fp8_keys_and_values_cost_no_more_than_on_pytorch(fast_ops, family):
    def run(ops, **options):
        options |= {"device": ops.device, "dtype": ops.dtype, "describe": small_enough_for_float16}
        with load_checkpoint(opened(family), ops=lambda *_: ops, **options) as model:
            return trace_logits(model, "Go on", forced=FORCED)

    exact = run(REFERENCE)
    loss, own_loss = (
        (run(ops, kv_dtype="fp8") - exact).norm() for ops in (REFERENCE, fast_ops(torch.float16))
    )
    assert 0.6 * loss < own_loss < 1.4 * loss


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_vl", marks=pytest.mark.gpu)])
def test_an_int4_models_head_is_held_in_int8(fast_ops, family):
    def run(rounded):
        ops = fast_ops(torch.float16)
        ops.rounds_int4_head &= rounded
        options = {"device": ops.device, "dtype": ops.dtype, "ops": lambda *_: ops}
        with load_checkpoint(open_checkpoint(tiny_checkpoint(family)), quantize="int4", **options) as model:
            assert model._runner.decoder.head.linear.weight.format == (
                Format.INT8 if rounded else Format.DENSE
            )
            return trace_logits(model, "Go on", forced=FORCED[:2])

    exact = run(rounded=False)
    assert (run(rounded=True) - exact).norm() / exact.norm() < 0.015


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_warm_up_meets_the_products_of_any_number_of_rows(quantize):
    ops = CudaOps(torch.device("cpu"), torch.bfloat16, launcher := Listing())
    options = {"device": "cpu", "dtype": ops.dtype, "ops": lambda *_: ops, "quantize": quantize}
    with load_checkpoint(opened("qwen3_vl"), **options) as model:
        decoder = model._runner.decoder
        for rows in (1, 3, 7, 12, 24, 40, 100, 200, 300, 512):
            x = torch.zeros(rows, decoder.config.hidden_size, dtype=ops.dtype)
            decoder.blocks[0].ffn(ops, x, decoder.blocks[0].norms[1], x)
            decoder.logits(x)
    assert "linear_gated.cu" in {program.file for program in launcher.launched}
    assert launcher.launched <= launcher.modules.keys()
