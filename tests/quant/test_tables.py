"""nf4 and NVFP4. pack_with_libraries.py makes the layers in published/."""

import json

import pytest
import torch

from fastlook import LoadError
from fastlook._bench.random_nf4 import to_nf4
from fastlook._checkpoint.quantized import unpack
from fastlook._checkpoint.sources import TensorSource
from fastlook._kernels.linear import unpack as unpack_on_device
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import TableWeight
from tests.checkpoint.folders import tensors_of
from tests.kernels.conftest import fast_ops  # noqa: F401
from tests.parallel.test_sharding import DOWN, UP, packed, shards
from tests.quant.packing import copy_with
from tests.quant.test_experts import FAMILY
from tests.quant.test_published import CPU, assert_runs_like, gap, layer, opened, packed_layer
from tests.support.batches import moved
from tests.support.checkpoints import published
from tests.support.oracle import random_image


@pytest.mark.parametrize("name", ["nf4", "nf4-double", "nf4-straddling", "nf4-tower"])
def test_nf4_equals_what_bitsandbytes_dequantizes(name):
    tensors, settings = packed_layer(name)
    expected, (source, scheme) = tensors["dequantized"], opened(tensors, settings)
    assert torch.equal(source.tensor("layer.weight", expected.shape, CPU, torch.bfloat16), expected)
    assert isinstance(layer(tensors, settings), torch.Tensor if name == "nf4-tower" else TableWeight)
    assert scheme.kind == "nf4"


def test_the_kernel_unpacks_nf4_as_bitsandbytes_does(fast_ops):  # noqa: F811
    ops, (tensors, settings) = fast_ops(torch.bfloat16), packed_layer("nf4-double")
    matrix, expected = ops.prepare(moved(layer(tensors, settings), ops.device)).weight, tensors["dequantized"]
    space = torch.empty(expected.numel(), dtype=ops.dtype, device=ops.device)
    assert torch.equal(unpack_on_device(ops.launcher, matrix, space).cpu(), expected)


@pytest.mark.parametrize("name", ["nvfp4-modelopt", "nvfp4"])
def test_nvfp4_reads_as_its_own_library_reads_it(name):
    tensors, settings = packed_layer(name)
    weight = layer(tensors, settings)
    assert gap(weight, tensors) < 1e-6
    held = weight.codes.nbytes + weight.scales.nbytes + weight.row_scales.nbytes
    assert held == opened(tensors, settings)[1].matrix_bytes(*weight.shape)


@pytest.mark.parametrize("name", ["nf4-double", "nvfp4"])
@pytest.mark.parametrize(("matrix", "axis"), [(UP, 0), (DOWN, 1)])
def test_shards_are_exactly_the_parts(name, matrix, axis):
    whole = layer(*packed_layer(name))
    parts = shards(matrix, packed(whole), whole.dequantize().chunk(2, axis)[0].shape)
    assert torch.equal(torch.cat([part.dequantize() for part in parts], axis), whole.dequantize())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "nf4",
            {"layer.weight.quant_state.bitsandbytes__nf4": torch.zeros(3, dtype=torch.uint8)},
            "quant_state",
        ),
        ("nf4", {"product": torch.ones(4, 2), "probe": torch.ones(384, 2)}, "matrix of .4, 384"),
        ("nf4", {"layer.weight.absmax": None}, "packed codes, but has no weight.absmax"),
        ("nvfp4-modelopt", {"layer.pre_quant_scale": torch.ones(1)}, "AWQ"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(name, changes, message):
    tensors, settings = packed_layer(name)
    with pytest.raises(LoadError, match=message):
        layer({key: value for key, value in (tensors | changes).items() if value is not None}, settings)


def test_real_configs():
    for name, kind in ("aya-vision-32b-bnb-4bit", "nf4"), ("Qwen3.6-35B-A3B-NVFP4", "nvfp4"):
        config = json.loads((published(name) / "config.json").read_text())
        assert unpack(TensorSource({}), config, published(name))[1].kind == kind


def test_a_model_in_nf4_with_its_tower_and_some_matrices_skipped(tmp_path):
    stored, dense = tensors_of("llava"), tensors_of("llava")
    for name in [name for name in dense if name.endswith("_proj.weight") and "1.mlp.up_proj" not in name]:
        weight = to_nf4(dense[name].view(-1, 64), 64)
        state = json.dumps({"blocksize": 64, "shape": dense[name].shape}).encode()
        stored[name] = (weight.codes << 4 | weight.codes >> 4).view(-1, 1)
        stored[f"{name}.absmax"] = weight.scales.flatten()
        stored[f"{name}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(state), dtype=torch.uint8)
        dense[name] = weight.dequantize().view_as(dense[name])
    folder = copy_with("llava", tmp_path / "nf4", stored, packed_layer("nf4")[1])
    assert_runs_like(folder, copy_with("llava", tmp_path / "dense", dense), [random_image(60, 50)])


def test_modelopt_with_experts_and_head_in_nvfp4_and_attention_in_fp8(tmp_path):
    torch.manual_seed(0)
    stored, dense = tensors_of(FAMILY), tensors_of(FAMILY)
    for name in [name for name in dense if name.endswith(("_proj.weight", "lm_head.weight"))]:
        rows, columns = dense[name].shape
        if "attn" in name:
            weight = make_quantizer(Scheme("fp8"))(dense[name])
        else:
            codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
            scales = (200 + 200 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_2"] = dense[name].std() / 900
            weight = TableWeight(codes, scales, 16, stored[f"{name}_scale_2"].expand(rows))
        stored[name], stored[f"{name}_scale"], dense[name] = weight.codes, weight.scales, weight.dequantize()
    assert any(".experts.0." in name and "scale_2" in name for name in stored)
    folder = copy_with(FAMILY, tmp_path / "nvfp4", stored)
    layers = {"mlp": {"quant_algo": "W4A16_NVFP4"}, "self_attn": {"quant_algo": "FP8"}}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_runs_like(folder, copy_with(FAMILY, tmp_path / "dense", dense))
