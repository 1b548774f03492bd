"""The CPU operations as this processor runs them, and as a plainer one would."""

from dataclasses import replace

import torch

from fastlook._kernels.cpu.processor import this_processor
from fastlook._ops.cpu import CpuOps

CPU = torch.device("cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
VARIANTS = [(BF16, "native"), (BF16, "vectors"), (BF16, "plain"), (FP16, "native"), (FP32, "native")]


def processor(level):
    """A plain processor has AVX2, or Arm's NEON, and nothing later. "vectors" lacks only AMX."""
    native = this_processor()
    plain = native.features & {"avx2", "fma", "f16c", "neon", "fp-armv8"}
    levels = {"native": native.features, "vectors": native.features - {"amx-bf16"}, "plain": plain}
    return replace(native, features=levels[level])


def cpu_ops(dtype, level="native"):
    return CpuOps(CPU, dtype, processor(level))
