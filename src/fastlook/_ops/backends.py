"""Picks the fastest operations that a device can run."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from fastlook._errors import FastlookWarning
from fastlook._kernels.cpu.processor import obstacle_to_cpu_kernels
from fastlook._ops.reference import Ops

_TOY_WIDTH = 256  # a narrower float32 model would take longer to compile for than to run


def choose_ops(
    device: torch.device,
    dtype: torch.dtype,
    widths: Sequence[int],
    quantized: bool = False,
    compile: bool = False,
    fp8_cache: bool = False,
) -> Ops:
    """`widths` are the decoder's hidden size, and then those of its parts."""
    if compile:
        from fastlook._ops.compiled import CompiledOps

        return CompiledOps(device, dtype)
    on_cpu = device.type == "cpu"
    if on_cpu and dtype == torch.float32 and not quantized and widths[0] < _TOY_WIDTH:
        return Ops(device, dtype)
    obstacle = obstacle_to_cpu_kernels() if on_cpu else _obstacle_to_kernels(device, dtype, widths)
    if on_cpu and fp8_cache:
        obstacle = 'take kv_dtype="fp8" only on a GPU'
    if obstacle:
        message = f"fastlook's kernels {obstacle}, so this model runs on PyTorch's own, which is slower."
        warnings.warn(message, FastlookWarning, stacklevel=4)
        return Ops(device, dtype)
    if on_cpu:
        from fastlook._ops.cpu import CpuOps

        return CpuOps(device, dtype)
    from fastlook._ops.cuda import CudaOps

    return CudaOps(device, dtype)


def _obstacle_to_kernels(device: torch.device, dtype: torch.dtype, widths: Sequence[int]) -> str | None:
    if device.type != "cuda" or not torch.version.cuda:
        return "need an NVIDIA GPU"
    capability = torch.cuda.get_device_capability(device)
    if capability < (7, 5):
        return "need sm_75 or later"
    if dtype == torch.float32 or (dtype == torch.bfloat16 and capability < (8, 0)):
        return 'need dtype="float16", or "bfloat16" from sm_80 on'
    if any(width % 16 for width in widths):
        return "need layer widths that are multiples of 16"
    if not find_spec("cuda") or not find_spec("cuda.bindings"):
        return "need `pip install cuda-bindings`"
    return None
