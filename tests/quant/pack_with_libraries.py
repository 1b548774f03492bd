"""Writes published/: one small layer for each format, packed by the format's own library.

The libraries want versions of torch and transformers that we do not, so install one apart and name it:

    pip install --no-deps --target /tmp/packers autoawq==0.2.9
    PYTHONPATH=/tmp/packers python tests/quant/pack_with_libraries.py autoawq

Each file's metadata gives the library, its version and the `quantization_config`.
"""

import importlib.metadata
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

ROWS = 32


def write(name, settings, tensors, unpacked, **more):
    """`product` is the matrix that was packed times `probe`: as telling as the matrix, and smaller."""
    probe = torch.randn(unpacked.shape[1], 2)
    stored = {f"layer.{key}": value for key, value in tensors.items() if value is not None}
    stored |= {"probe": probe, "product": unpacked.float() @ probe} | more
    library = f"{sys.argv[1]} {importlib.metadata.version(sys.argv[1])}"
    save_file(
        {key: value.detach().contiguous() for key, value in stored.items()},
        Path(__file__).parent / "published" / f"{name}.safetensors",
        {"library": library, "settings": json.dumps(settings)},
    )


def skip_init(package):
    """A package's __init__ imports model code that today's transformers breaks. Its packing code works."""
    module = types.ModuleType(package)
    module.__path__ = list(importlib.util.find_spec(package).submodule_search_locations)
    sys.modules[package] = module


def on_a_grid(columns, bits, group_size, shuffled=False, least_zero=0):
    """A linear layer that is already rounded, as the packers expect, and its scales, zeros and groups."""
    group = torch.arange(columns) // (columns if group_size == -1 else group_size)
    group = group[torch.randperm(columns)] if shuffled else group
    scales = (0.01 + 0.02 * torch.rand(ROWS, int(group.max()) + 1)).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    linear = torch.nn.Linear(columns, ROWS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (ROWS, columns)) - zeros[:, group]) * scales[:, group]
    return linear, scales, zeros, group.int()


def autoawq():
    skip_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = on_a_grid(256, 4, 128)
    layer = WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    unpacked = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 128).T
    write("awq", settings, layer.state_dict(), unpacked)


def auto_gptq():
    skip_init("auto_gptq")
    skip_init("auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, group_size, shuffled in [
        ("gptq-4", 4, 64, False),
        ("gptq-4-act-order", 4, 64, True),
        ("gptq-4-no-groups", 4, -1, True),
        ("gptq-8-act-order", 8, 128, True),
    ]:
        linear, scales, zeros, group = on_a_grid(160, bits, group_size, shuffled, least_zero=1)
        layer = QuantLinear(bits, group_size, 160, ROWS, bias=False)
        layer.pack(linear, scales, zeros, group)
        settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": shuffled}
        write(name, settings, layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(160)).T)


def gptqmodel():
    skip_init("gptqmodel")
    skip_init("gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for bits in (4, 8):
        linear, scales, zeros, group = on_a_grid(128, bits, 32, shuffled=True)
        linear.weight.data[::3] += (zeros * scales)[::3, group]
        zeros[::3] = 0  # the first format stores these as -1
        layer = TorchLinear(bits, 32, False, True, 128, ROWS, bias=False, register_buffers=True)
        layer.pack_original(linear, scales, zeros, group)
        settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True, "sym": False}
        write(
            f"gptqmodel-{bits}-v2",
            settings | {"checkpoint_format": "gptq_v2"},
            layer.state_dict(),
            linear.weight,
        )
        convert_gptq_v2_to_v1_format_module(layer, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        write(
            f"gptqmodel-{bits}-v1",
            settings | {"checkpoint_format": "gptq"},
            layer.state_dict(),
            linear.weight,
        )


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def pack(name, layout, tensors, **weights):
        arguments = QuantizationArgs(**weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        if "weight_g_idx" in tensors:
            compressor = BaseCompressor.load_from_registry(layout)
            parts = (tensors[key] for key in ("weight", "weight_scale"))
            stored = {key: tensors[key] for key in ("weight_scale", "weight_g_idx")}
            stored |= compressor.compress_weight(*parts, arguments, g_idx=tensors["weight_g_idx"])
            unpacked = compressor.decompress_weight(stored, arguments)
        else:
            compressor = BaseCompressor.get_value_from_registry(layout)
            stored = compressor.compress(tensors, scheme)
            unpacked = compressor.decompress(stored, scheme)["weight"]
        groups = {"group_0": scheme.model_dump(mode="json")}
        write(
            name,
            {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups},
            stored,
            unpacked,
        )

    def layer(*shape, scale):
        scales = (scale * (1 + torch.rand(shape))).half().float()
        return {"weight": 0.1 * torch.randn(ROWS, 256), "weight_scale": scales}

    w4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
    if hasattr(BaseCompressor, "compress_weight"):  # 0.12.2; later releases no longer write scattered groups
        scattered = {"weight_g_idx": (torch.randperm(256) // 128).int()}
        pack(
            "w4a16-actorder", "pack-quantized", layer(ROWS, 2, scale=0.03) | scattered, **w4, actorder="group"
        )
        return
    zeros = {"weight_zero_point": torch.randint(-8, 8, (ROWS, 2), dtype=torch.int8)}
    pack("w4a16", "pack-quantized", layer(ROWS, 2, scale=0.03), **w4)
    pack("w4a16-asymmetric", "pack-quantized", layer(ROWS, 2, scale=0.03) | zeros, **w4, symmetric=False)
    pack("w8a16-channel", "pack-quantized", layer(ROWS, 1, scale=0.002), num_bits=8, strategy="channel")
    pack("fp8-channel", "float-quantized", layer(ROWS, 1, scale=0.001), type="float", strategy="channel")
    pack("fp8-tensor", "float-quantized", layer(1, scale=0.001), type="float", strategy="tensor")
    # Global scales are powers of two here, since this library dequantizes in bfloat16.
    scales = (100 + 300 * torch.rand(ROWS, 16)).to(torch.float8_e4m3fn).float()
    nvfp4 = layer(1, scale=1) | {"weight_scale": scales, "weight_global_scale": torch.tensor([8192.0])}
    pack(
        "nvfp4",
        "nvfp4-pack-quantized",
        nvfp4,
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=16,
    )


def bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for name, shape, double, storage in (
        ("nf4", (8, 192), False, torch.uint8),
        ("nf4-double", (88, 192), True, torch.uint8),  # more than 256 scales
        ("nf4-straddling", (8, 96), True, torch.bfloat16),
        ("nf4-tower", (7, 43), True, torch.uint8),
    ):
        matrix = (0.1 * torch.randn(shape)).bfloat16()
        codes, state = quantize_4bit(
            matrix, blocksize=64, compress_statistics=double, quant_type="nf4", quant_storage=storage
        )
        stored = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        dense = dequantize_4bit(codes, state)
        write(name, settings, stored | {"weight": codes}, dense, dequantized=dense)


def modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, scale = NVFP4QTensor.quantize(0.1 * torch.randn(ROWS, 256), 16)
    dense = packed.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale}
    write("nvfp4-modelopt", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, stored, dense)


if __name__ == "__main__":
    torch.manual_seed(0)
    packers = {"autoawq": autoawq, "auto-gptq": auto_gptq, "gptqmodel": gptqmodel}
    packers |= {"bitsandbytes": bitsandbytes, "nvidia-modelopt": modelopt}
    (packers | {"compressed-tensors": compressed_tensors})[sys.argv[1]]()
