"""Quantized experts, against transformers on their dequantized weights."""

import pytest
import torch

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._quant.gptq import quantize_gptq
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from tests.checkpoint.folders import FORCED, QUESTION, gap, logits, tensors_of
from tests.quant.packing import copy_with, packed_and_dense
from tests.quant.test_fp8_blocks import QWEN, in_blocks
from tests.quant.test_published import assert_runs_like, compressed
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.oracle import reference_logits

FAMILY = "qwen3_moe"  # stores its experts one by one


def matrices_of(tensors):
    names = [name for name in tensors if name.endswith("_proj.weight")]
    assert sum(".experts." in name for name in names) == 18
    return names


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_experts_are_quantized_while_loading(kind, tmp_path):
    dense, quantizer = tensors_of(FAMILY), make_quantizer(Scheme(kind))
    dense |= {name: quantizer(dense[name]).dequantize() for name in matrices_of(dense)}
    expected = reference_logits(copy_with(FAMILY, tmp_path / "dense", dense), QUESTION, None, forced=FORCED)
    assert gap(logits(tiny_checkpoint(FAMILY), quantize=kind), expected) < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "gptq", "bits": 4, "desc_act": False},
        compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    ],
    ids=lambda settings: settings["quant_method"],
)
@pytest.mark.parametrize("family", [FAMILY, "qwen3_5_moe_text", "gemma4_text"])
def test_packed_experts_and_other_new_layers(settings, family, tmp_path):
    assert_runs_like(*packed_and_dense(family, tmp_path, settings | {"group_size": 32}))


def test_experts_in_activation_order_are_refused(tmp_path):
    packed, _ = packed_and_dense(FAMILY, tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(fastlook.LoadError, match=r"experts\.0.*desc_act"):
        logits(packed)


def test_experts_in_blocks_of_fp8(tmp_path):
    packed, dense = tensors_of(FAMILY), tensors_of(FAMILY)
    for name in matrices_of(dense):
        packed[name], packed[f"{name}_scale_inv"], dense[name] = in_blocks(dense[name])
    assert_runs_like(
        copy_with(FAMILY, tmp_path / "fp8", packed, QWEN), copy_with(FAMILY, tmp_path / "dense", dense)
    )


def test_gptq_rounds_a_stack_as_it_would_each_expert():
    torch.manual_seed(0)
    stack, inputs = torch.randn(3, 16, 160), torch.randn(3, 200, 160) * torch.rand(3, 1, 160)
    inputs[2] = 0  # an expert that no row chose
    moments = inputs.mT @ inputs
    together = quantize_gptq(stack.flatten(0, 1), moments, Scheme("int4")).codes
    apart = [quantize_gptq(*each, Scheme("int4")).codes for each in zip(stack, moments, strict=True)]
    assert (together != torch.cat(apart)).float().mean() < 0.01
    assert torch.equal(together[32:], make_quantizer(Scheme("int4"), "rtn")(stack[2]).codes)


def test_calibration_reaches_the_experts_and_spares_the_router(manifest, tmp_path):
    model, out = tiny_checkpoint(FAMILY), tmp_path / "out"
    examples = manifest({"prompt": QUESTION, "answer": "A red dog sits by the door. " * 8})
    options = "--calibration", examples, "--device", "cpu", "--dtype", "float32"
    assert run("quantize", model, out, "--to", "int4", *options).status == 0

    source, scope = open_checkpoint(out).weights, "model.layers.1.mlp."
    tensors, place = tensors_of(FAMILY), (torch.device("cpu"), torch.float32)
    assert torch.equal(source.tensor(f"{scope}gate.weight", (6, 128), *place), tensors[f"{scope}gate.weight"])
    for kind in ("gate_up", "down"):
        parts = (f"{scope}experts.{n}.{half}_proj.weight" for n in range(6) for half in kind.split("_"))
        stack = torch.cat([tensors[name] for name in parts])
        saved = source.matrix(f"{scope}experts.{kind}_proj.weight", stack.shape, *place)
        assert not torch.equal(saved.codes, make_quantizer(Scheme("int4"), "rtn")(stack).codes)
        assert (saved.dequantize() - stack).norm() < 0.2 * stack.norm()
    exact = logits(model)
    assert (logits(out) - exact).norm() < 0.5 * exact.norm()
