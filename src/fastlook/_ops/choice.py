"""Picks the fastest operations that a device can run."""

import warnings
from collections.abc import Iterable
from importlib.util import find_spec

import torch

from fastlook._errors import FastlookWarning
from fastlook._ops.reference import Ops


def choose_ops(device: torch.device, dtype: torch.dtype, widths: Iterable[int]) -> Ops:
    """`widths` are the decoder's hidden, intermediate and head sizes."""
    if device.type == "cpu":
        return Ops(device, dtype)
    if obstacle := _obstacle_to_kernels(device, dtype, widths):
        message = f"fastlook's kernels {obstacle}, so this model runs on PyTorch's own, which is slower."
        warnings.warn(message, FastlookWarning, stacklevel=4)
        return Ops(device, dtype)
    from fastlook._ops.cuda import CudaOps

    return CudaOps(device, dtype)


def _obstacle_to_kernels(device: torch.device, dtype: torch.dtype, widths: Iterable[int]) -> str | None:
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
