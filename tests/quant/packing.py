"""The tiny checkpoints as GPTQ and AWQ would store them."""

import re
import shutil

import torch
from safetensors.torch import save_file

from tests.checkpoint.folders import edit_json, tensors_of
from tests.support.checkpoints import tiny_checkpoint


def _words(codes, places=range(8)):
    """Packs the last axis, putting code places[i] of each eight in bits 4i and up."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., place] << 4 * i for i, place in enumerate(places)).int()


def _packed_and_rounded(matrix, method, group_size, act_order):
    rows, columns = matrix.shape
    generator = torch.Generator().manual_seed(columns)  # matrices that share an input share their order
    group = (
        torch.randperm(columns, generator=generator) if act_order else torch.arange(columns)
    ) // group_size
    scales = (
        matrix.std() * (0.3 + 0.1 * torch.rand(rows, columns // group_size, generator=generator))
    ).half()
    zeros = torch.randint(7, 10, scales.shape, generator=generator)
    codes = (matrix / scales[:, group] + zeros[:, group]).round().clamp(0, 15)
    if method == "gptq":
        tensors = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1), "g_idx": group.int()}
    elif method == "compressed-tensors":
        tensors = {"weight_packed": _words(codes), "weight_zero_point": _words(zeros.T).T}
    else:
        places = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _words(codes.T, places), "qzeros": _words(zeros.T, places)}
    tensors |= {"weight_scale": scales} if method == "compressed-tensors" else {"scales": scales.T}
    return tensors, (codes - zeros[:, group]) * scales[:, group]


def copy_with(family, folder, tensors, settings=None):
    shutil.copytree(tiny_checkpoint(family), folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if settings:
        edit_json(folder / "config.json", quantization_config=settings)
    return folder


def packed_and_dense(family, root, settings):
    """A folder with every `_proj` matrix packed as `settings` say, and one with them dequantized."""
    dense = tensors_of(family)
    packed, method, group_size = dict(dense), settings["quant_method"], settings["group_size"]
    act_order = settings.get("desc_act", method == "gptq")
    for name in [name for name in dense if re.search(r"(_proj|in_proj_qkv|in_proj_z)\.weight$", name)]:
        tensors, dense[name] = _packed_and_rounded(packed.pop(name), method, group_size, act_order)
        packed |= {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
    return copy_with(family, root / "packed", packed, settings), copy_with(family, root / "dense", dense)
