"""Launches the kernels that give each row a block: rows.cu, rotate.cu and sample.cu."""

from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu")  # as common.cuh numbers them
_FIND_LEADERS = Kernel(Program("sample.cu"), "find_leaders", 1024)
_SAMPLE = Kernel(Program("sample.cu"), "sample", 1024)


class Source(IntEnum):
    AS_IS = 0
    NORMALIZED = 1
    GATED = 2
    STANDARDIZED = 3  # a layer norm


@cache
def _rows_kernel(width: int, source: Source, to_fp8: bool, activation: str = "silu") -> Kernel:
    threads = min(-(-width // 1024) * 32, 1024)
    program = Program.of("rows.cu", WIDTH=width, THREADS=threads, SOURCE=source, TO_FP8=to_fp8)
    return Kernel(program.extended(ACTIVATION=ACTIVATIONS.index(activation)), "rows", threads)


def transform_rows(
    launcher: Launcher,
    x: Tensor,
    source: Source,
    weight: Tensor | None = None,
    eps: float = 0,
    to_fp8: bool = False,
    bias: Tensor | None = None,
    activation: str = "silu",
) -> tuple[Tensor, Tensor | None]:
    """The result for x [rows, width], and with `to_fp8` each row's scale. A gate's overwrites half of x."""
    rows, width = len(x), x.shape[1] // (2 if source == Source.GATED else 1)
    if source == Source.GATED and not to_fp8:
        out = x[:, :width]
    else:
        out = x.new_empty(rows, width, dtype=torch.float8_e4m3fn if to_fp8 else x.dtype)
    scales = x.new_empty(rows, 1, dtype=torch.float32) if to_fp8 else None
    arguments = (x, x.stride(0), weight, float(eps), out, out.stride(0), scales, bias)
    launcher(_rows_kernel(width, source, to_fp8, activation), (rows,), *arguments)
    return out, scales


@cache
def _rotate_kernel(
    heads: int, kv_heads: int, head_dim: int, pairs: int, qk_norm: bool, gated: bool = False
) -> Kernel:
    all_heads = heads + 2 * kv_heads
    warp_heads = max(4, -(-all_heads // 16))
    program = Program.of(
        "rotate.cu", HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim, QK_NORM=qk_norm, WARP_HEADS=warp_heads
    )
    return Kernel(program.extended(PAIRS=pairs, GATED=gated), "rotate", 32 * -(-all_heads // warp_heads))


def rotate(
    launcher: Launcher,
    x: Tensor,
    table: Tensor,
    norms: tuple[Tensor, Tensor, float] | None = None,
    slots: Tensor | None = None,
    cache: Tensor | None = None,
    gated: Tensor | None = None,
) -> None:
    """With a cache, x [rows, heads, head_dim] ends in its keys and values, which are written there."""
    kv_heads = 0 if cache is None else cache.shape[2]
    kernel = _rotate_kernel(
        x.shape[1] - 2 * kv_heads, kv_heads, x.shape[2], table.shape[1], norms is not None, gated is not None
    )
    launcher(kernel, (len(x),), x, x.stride(0), table, *(norms or (None, None, 0.0)), slots, cache, gated)


def sample(launcher: Launcher, logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    part_size = max(4096, -(-vocab_size // 32))  # a warp compares the parts
    parts = -(-vocab_size // part_size)
    leaders, out = logits.new_empty(rows, parts, dtype=torch.int64), logits.new_empty(rows, dtype=torch.int32)
    launcher(_FIND_LEADERS, (rows, parts), logits, vocab_size, part_size, leaders)
    launcher(_SAMPLE, (rows,), logits, vocab_size, leaders, parts, settings, out)
    return out
