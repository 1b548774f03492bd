"""Other tools' checkpoints. pack_with_libraries.py makes the layers in published/."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import fastlook
from fastlook import LoadError
from fastlook._checkpoint.quantized import unpack
from fastlook._checkpoint.sources import TensorSource
from fastlook._quant.scheme import WHOLE_ROW, Scheme
from tests.quant.packing import copy_with, packed_and_dense
from tests.support.checkpoints import published, tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.tracing import trace_logits

HERE = Path(__file__).parent
CPU = torch.device("cpu")
SCHEMES = {
    "awq": Scheme("int4", 128),
    "gptq-4": Scheme("int4", 64),
    "gptq-4-act-order": Scheme("int4", 64),
    "gptq-4-no-groups": Scheme("int4", WHOLE_ROW),
    "gptq-8-act-order": Scheme("int8", 128),
    **{f"gptqmodel-{bits}-{v}": Scheme(f"int{bits}", 32) for bits in (4, 8) for v in ("v1", "v2")},
    "w4a16": Scheme("int4", 128),
    "w4a16-actorder": Scheme("int4", 128),
    "w4a16-asymmetric": Scheme("int4", 128),
    "w8a16-channel": Scheme("int8"),
    "fp8-channel": Scheme("fp8"),
    "fp8-tensor": Scheme("fp8"),
}


def packed_layer(name):
    path = HERE / "published" / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["settings"])


def opened(tensors, settings):
    return unpack(TensorSource(tensors), {"quantization_config": settings}, HERE)


def layer(tensors, settings, device=CPU):
    shape = (len(tensors["product"]), len(tensors["probe"]))
    return opened(tensors, settings)[0].matrix("layer.weight", shape, device, torch.bfloat16)


def gap(weight, tensors):
    return (weight.dequantize().cpu() @ tensors["probe"] - tensors["product"]).norm() / tensors[
        "product"
    ].norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SCHEMES)
def test_a_layer_reads_as_its_own_library_reads_it(name, device):
    tensors, settings = packed_layer(name)
    weight = layer(tensors, settings, torch.device(device))
    assert gap(weight, tensors) < 1e-5
    assert opened(tensors, settings)[1] == SCHEMES[name]
    parts = [part for field, part in vars(weight).items() if field in ("codes", "scales", "zeros")]
    assert all(part.is_contiguous() for part in parts)
    assert sum(part.nbytes for part in parts) == SCHEMES[name].matrix_bytes(*weight.shape)
    assert (getattr(weight, "order", None) is not None) == ("order" in name or "gptqmodel" in name)


def test_the_wrong_zero_convention_would_show():
    tensors, settings = packed_layer("gptq-4")
    assert gap(layer(tensors, settings | {"checkpoint_format": "gptq_v2"}), tensors) > 0.05


@pytest.mark.parametrize("name", ["awq", "gptq-4-act-order", "w4a16", "fp8-tensor"])
def test_a_packed_matrix_asked_for_as_a_tensor_is_dequantized(name):
    tensors, settings = packed_layer(name)
    source, _ = opened(tensors, settings)
    assert source.has("layer.weight") and not source.has("other.weight")
    dense = source.tensor("layer.weight", (32, len(tensors["probe"])), CPU, torch.float64)
    torch.testing.assert_close(
        dense @ tensors["probe"].double(), tensors["product"].double(), atol=1e-4, rtol=0
    )


def test_early_compressed_tensors_left_zeros_unpacked():
    tensors, settings = packed_layer("w4a16-asymmetric")
    signed = (layer(tensors, settings).zeros - 8).to(torch.int8)
    assert gap(layer(tensors | {"layer.weight_zero_point": signed}, settings), tensors) < 1e-5


def test_early_releases_keep_their_settings_in_a_file_of_their_own(tmp_path):
    source = TensorSource({})
    assert unpack(source, {}, tmp_path) == (source, None)
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}')
    assert unpack(source, {}, tmp_path)[1] == Scheme("int4", 64)
    (tmp_path / "quantize_config.json").write_text('{"bits": 8, "group_size": 32}')
    assert unpack(source, {}, tmp_path)[1] == Scheme("int8", 32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq-4", {"layer.g_idx": torch.zeros(160, dtype=torch.int32)}, "does not make the groups"),
        ("gptq-4", {"layer.scales": torch.ones(2, 32)}, "has shape"),
        ("awq", {"layer.qweight": torch.ones(256, 4)}, "stores torch.int32"),
        ("fp8-channel", {"layer.weight": torch.ones(32, 256)}, "stores torch.float8_e4m3fn"),
    ],
)
def test_tensors_that_do_not_fit_the_settings_are_refused(name, changes, message):
    tensors, settings = packed_layer(name)
    with pytest.raises(LoadError, match=message):
        layer(tensors | changes, settings)


def compressed(layout="pack-quantized", inputs=None, **weights):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


W4A16 = compressed(num_bits=4, group_size=128)
TWO_GROUPS = W4A16["config_groups"] | {"group_1": {"weights": {"num_bits": 8}}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes' fp4"),
        ({"load_in_8bit": True}, "8-bit bitsandbytes"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "fp8"}, "blocks of no stated size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 16]}, "blocks of .128, 16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "awq", "bits": 8}, "8-bit AWQ"),
        (compressed("int-quantized", {"num_bits": 8}, num_bits=8), "w8a8"),
        (compressed(inputs={"num_bits": 8}, num_bits=4, group_size=128), "w4a8"),
        (compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32), "mxfp4"),
        (compressed("float-quantized", type="float", strategy="group"), "per group"),
        (compressed(num_bits=2, group_size=128), "2-bit"),
        (W4A16 | {"config_groups": TWO_GROUPS}, "several"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, name):
    with pytest.raises(LoadError, match=f"{name}.*--quantize int4"):
        opened({}, settings)


def test_real_configs():
    def scheme(name):
        folder = published(name)
        return unpack(TensorSource({}), json.loads((folder / "config.json").read_text()), folder)[1]

    for name in ("Qwen2-VL-2B-Instruct-AWQ", "Qwen-7B-Chat-Int4", "Qwen3-0.6B-W4A16"):
        assert scheme(name) == Scheme("int4", 128)
    assert scheme("Llama-4-Scout-17B-16E-Instruct-FP8-dynamic") == Scheme("fp8")
    assert str(scheme("Qwen3-VL-32B-Thinking-FP8")) == "fp8 (groups of 128)"
    with pytest.raises(LoadError, match="3-bit GPTQ"):
        scheme("Genz-70b-GPTQ")


def assert_runs_like(folder, dense_folder, images=None):
    forced = [40, 41, 42]
    with fastlook.load(folder, device="cpu", dtype="float32", context=512) as model:
        assert not isinstance(model._runner.decoder.blocks[0].ffn.linears[-1].weight, torch.Tensor)
        logits = trace_logits(model, "What is it?", images, forced=forced)
    expected = reference_logits(dense_folder, "What is it?", images, forced=forced)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_model_packed_with_its_tower_matches_transformers_on_its_dequantized_weights(method, tmp_path):
    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    assert_runs_like(*packed_and_dense("llava", tmp_path, settings), [random_image(60, 50)])


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8_DYNAMIC"])
def test_a_whole_model_saved_by_compressed_tensors(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("qwen3")).requires_grad_(False)
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    dense = load_file(tiny_checkpoint("qwen3") / "model.safetensors")
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments = module.quantization_scheme.weights
            groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
            module.weight_scale.copy_(scales.half())
            module.weight_zero_point.copy_(zeros)
            dense[f"{name}.weight"] = fake_quantize(module.weight, module.weight_scale, zeros, arguments)
    folder = shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "packed")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert_runs_like(folder, copy_with("qwen3", tmp_path / "dense", dense))
