"""Launches flash.cu."""

import math
from functools import cache

from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Card, Kernel, Launcher


def serves(card: Card, head_dim: int) -> bool:
    return card.architecture == 90 and head_dim in (16, 64, 72, 80, 128)


@cache
def _kernel(heads: int, kv_heads: int, head_dim: int, paged: bool, window: int | None = None) -> Kernel:
    shared_bytes = 6 * -(-head_dim // 64) * 8192 + 1024
    shape = Program.of("flash.cu", HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim)
    program = shape.extended(PAGED=paged, WINDOW=window or 0, SHARED_BYTES=shared_bytes)
    return Kernel(program, "flash", 256, shared_bytes)


def _scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)


def over_pages(
    launcher: Launcher,
    queries: Tensor,
    cache: Tensor,
    pages: Tensor,
    length: int,
    window: int | None,
    out: Tensor,
) -> None:
    """Causal attention of the last rows [rows, heads, head_dim] of a sequence of `length` cached tokens."""
    rows, heads, head_dim = queries.shape
    launcher(
        _kernel(heads, cache.shape[2], head_dim, True, window),
        (heads, -(-rows // 128)),
        *(queries, cache, None, queries.stride(0), pages, rows, length, _scale(head_dim), out),
    )


def within_tiles(launcher: Launcher, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Two-way attention. The three are [tiles, rows, heads, head_dim] slices of one contiguous tensor."""
    tiles, rows, heads, head_dim = queries.shape
    out = queries.new_empty(queries.shape)
    launcher(
        _kernel(heads, heads, head_dim, False),
        (heads, -(-rows // 128), tiles),
        *(queries, keys, values, queries.stride(1), None, rows, rows, _scale(head_dim), out),
    )
    return out
