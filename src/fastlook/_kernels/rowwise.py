"""Launches the kernels that give each row a block: rows.cu, add_normed.cu, rotate.cu and sample.cu."""

from collections.abc import Sequence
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
def _add_normed_kernel(width: int, branches: bool) -> Kernel:
    threads = min(-(-width // 512) * 32, 1024)
    return Kernel(
        Program.of("add_normed.cu", WIDTH=width, THREADS=threads, BRANCHES=branches), "add_normed", threads
    )


def add_normed(
    launcher: Launcher,
    residual: Tensor,
    results: Sequence[Tensor],
    weights: Sequence[Tensor],
    eps: float,
    scale: Tensor | None,
) -> None:
    """`weights` are those of the last norm, and then of each result's own if there are two."""
    branches = (weights[1], results[1], weights[2]) if len(results) > 1 else (None,) * 3
    kernel = _add_normed_kernel(residual.shape[1], len(results) > 1)
    launcher(kernel, (len(residual),), residual, scale, float(eps), weights[0], results[0], *branches)


@cache
def _rotate_kernel(
    heads: int,
    all_heads: int,
    source_heads: int,
    head_dim: int,
    pairs: int,
    qk_norm: bool,
    v_norm: bool,
    fp8_cache: bool = False,
) -> Kernel:
    warp_heads = max(min(512 // head_dim, 4), -(-all_heads // 16))
    shape = {"HEADS": heads, "KV_HEADS": (all_heads - heads) // 2, "EXTRA_HEADS": source_heads - all_heads}
    shape |= {"HEAD_DIM": head_dim, "PAIRS": pairs, "WARP_HEADS": warp_heads}
    program = Program.of("rotate.cu", **shape, QK_NORM=qk_norm, V_NORM=v_norm, FP8_CACHE=fp8_cache)
    return Kernel(program, "rotate", 32 * -(-all_heads // warp_heads))


def rotate(
    launcher: Launcher,
    x: Tensor,
    table: Tensor,
    out: Tensor,
    heads: int,
    norms: Sequence[Tensor | None] = (None, None, None),
    eps: float = 0,
    slots: Tensor | None = None,
    cache: Tensor | None = None,
) -> None:
    """`out` [rows, all heads, head_dim] has `heads` queries, then keys and values. `norms` are theirs."""
    has_norms = norms[0] is not None, norms[2] is not None
    is_fp8 = cache is not None and cache.itemsize == 1
    kernel = _rotate_kernel(heads, out.shape[1], x.shape[1], x.shape[2], table.shape[1], *has_norms, is_fp8)
    launcher(kernel, (len(x),), out, out.stride(0), x, x.stride(0), table, *norms, float(eps), slots, cache)


def sample(launcher: Launcher, logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    part_size = max(4096, -(-vocab_size // 32))  # a warp compares the parts
    parts = -(-vocab_size // part_size)
    leaders, out = logits.new_empty(rows, parts, dtype=torch.int64), logits.new_empty(rows, dtype=torch.int32)
    launcher(_FIND_LEADERS, (rows, parts), logits, vocab_size, part_size, leaders)
    launcher(_SAMPLE, (rows,), logits, vocab_size, leaders, parts, settings, out)
    return out
