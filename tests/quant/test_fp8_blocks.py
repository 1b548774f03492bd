"""fp8 with a scale for each block, under Qwen's names and compressed-tensors'."""

import pytest
import torch
import torch.nn.functional as F

import fastlook
from fastlook import LoadError
from fastlook._kernels.packing import pack
from fastlook._quant.concat import stack_rows
from fastlook._quant.shards import take_columns, take_rows
from tests.checkpoint.folders import tensors_of
from tests.quant.packing import copy_with
from tests.quant.test_published import CPU, assert_runs_like, compressed, opened
from tests.support.oracle import random_image

QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMPRESSED = compressed("float-quantized", type="float", strategy="block", block_structure=[128, 128])
LEFT_IN_16_BITS = "layers.1.self_attn"


def in_blocks(matrix):
    """Codes, scales that differ severalfold between blocks, and the matrix that they stand for."""
    rows, columns = matrix.shape
    blocks = (
        F.pad(matrix, (0, -columns % 128, 0, -rows % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    )
    largest = blocks.abs().amax((1, 3))
    scales = largest / 448 * (1 + torch.arange(largest.numel()).view_as(largest))
    spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def read(tensors, shape, settings=QWEN):
    return opened(tensors, settings)[0].matrix("layer.weight", shape, CPU, torch.bfloat16)


def random_layer(*shape):
    codes, scales, dense = in_blocks(torch.randn(shape))
    return read({"layer.weight": codes, "layer.weight_scale_inv": scales}, shape), dense


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tensors in the published layout, and a folder with them dequantized."""
    dense = tensors_of("qwen3_vl")
    packed = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight") and LEFT_IN_16_BITS not in name]:
        packed[name], packed[f"{name}_scale_inv"], dense[name] = in_blocks(dense[name])
    assert any(LEFT_IN_16_BITS in name for name in packed)
    return packed, copy_with("qwen3_vl", tmp_path_factory.mktemp("fp8") / "dense", dense)


def test_a_model_matches_transformers_on_its_dequantized_weights(model, tmp_path):
    packed, dense = model
    assert_runs_like(copy_with("qwen3_vl", tmp_path / "fp8", packed, QWEN), dense, [random_image(60, 50)])


def test_scales_read_from_the_wrong_block_would_show(model, tmp_path):
    packed, dense = model
    name = next(name for name in packed if name.endswith("down_proj.weight_scale_inv"))
    faulty = copy_with("qwen3_vl", tmp_path / "fp8", packed | {name: packed[name].flip(1)}, QWEN)
    with pytest.raises(AssertionError, match="not close"):
        assert_runs_like(faulty, dense)


def test_it_is_not_quantized_again(model, tmp_path):
    with pytest.raises(fastlook.InputError, match="already fp8"):
        fastlook.load(copy_with("qwen3_vl", tmp_path / "fp8", model[0], QWEN), device="cpu", quantize="int4")


@pytest.mark.parametrize(("settings", "name"), [(QWEN, "weight_scale_inv"), (COMPRESSED, "weight_scale")])
def test_a_layer_with_short_last_blocks_keeps_its_stored_values(settings, name):
    codes, scales, dense = in_blocks(torch.randn(144, 320))
    tensors = {"layer.weight": codes, f"layer.{name}": scales}
    weight = read(tensors, (144, 320), settings)
    assert torch.equal(weight.dequantize(), dense)
    assert pack(weight).data.nbytes == opened(tensors, settings)[1].matrix_bytes(144, 384)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(256, 256), (512, 256), (320, 96)])
def test_fused_experts_are_read_as_tall_matrices(hidden, width, transposed):
    tensors, expected = {}, {}
    for name, shape in ("experts.gate_up_proj", (2 * width, hidden)), ("experts.down_proj", (hidden, width)):
        codes, scales, dense = map(torch.stack, zip(*map(in_blocks, torch.randn(3, *shape)), strict=True))
        tensors[name], tensors[f"{name}_scale_inv"] = (codes.mT, scales.mT) if transposed else (codes, scales)
        expected[name] = dense.flatten(0, 1)
    source, _ = opened(tensors, QWEN)
    for name, dense in expected.items():
        assert source.has(f"{name}.weight") and not source.has(name)
        assert torch.equal(source.matrix(f"{name}.weight", dense.shape, CPU, torch.half).dequantize(), dense)


def test_stacks_and_shards_may_end_inside_a_block():
    (first, top), (second, bottom) = random_layer(160, 384), random_layer(160, 384)
    whole, dense = stack_rows([first, second]), torch.cat((top, bottom))
    assert torch.equal(whole.dequantize(), dense)
    assert torch.equal(take_rows(whole, slice(80, 240), CPU, torch.float32).dequantize(), dense[80:240])
    for span in slice(128, 256), slice(192, 384), slice(96, 192):
        assert torch.equal(take_columns("down", whole, span, CPU, torch.float32).dequantize(), dense[:, span])
    with pytest.raises(LoadError, match=r"48 columns of down.*tensor_parallel"):
        take_columns("down", whole, slice(96, 144), CPU, torch.float32)


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "has no weight_scale_inv"), (torch.ones(2, 1), "has shape"), (torch.ones(1, 2).byte(), "uint8")],
)
def test_scales_that_do_not_fit_are_refused(scales, message):
    tensors = {"layer.weight": torch.ones(128, 256).to(torch.float8_e4m3fn)}
    with pytest.raises(LoadError, match=message):
        read(tensors if scales is None else tensors | {"layer.weight_scale_inv": scales}, (128, 256))
