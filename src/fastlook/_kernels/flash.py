"""Launches flash.cu, flash_causal.cu, flash_split.cu and flash_patches.cu."""

from functools import cache

import torch
from torch import Tensor

from fastlook._kernels.attention import LOG2_E
from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Card, Kernel, Launcher

_THREADS, _QUERIES = 256, 128  # of a block
_MOST_SPLITS = 16
_TOWER_GROUPS, _PANEL_BYTES = 3, 128 * 128
WIDEST_TOWER_HEAD = 80
WIDEST_WHOLE_HEAD = 256  # a wider one takes several blocks, which flash_split.cu does not offer


def serves(card: Card, head_dim: int) -> bool:
    return card.architecture == 90 and head_dim in (16, 64, 72, 80, 128, 256, 512)


def _shared_bytes(head_dim: int) -> int:
    panels = -(-head_dim // 64)
    return (
        6 * panels if head_dim <= WIDEST_WHOLE_HEAD else 3 * panels + WIDEST_WHOLE_HEAD // 64
    ) * 8192 + 1024


def _partial_bytes(head_dim: int) -> int:
    return 4 * head_dim + 32


def _program(file: str, heads: int, kv_heads: int, head_dim: int, window: int | None) -> Program:
    shape = Program.of(file, HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=head_dim)
    return shape.extended(WINDOW=window or 0, SHARED_BYTES=_shared_bytes(head_dim))


@cache
def _kernel(heads: int, kv_heads: int, head_dim: int, window: int | None, two_way: bool) -> Kernel:
    program = _program("flash.cu", heads, kv_heads, head_dim, window).extended(TWO_WAY=two_way)
    return Kernel(program, "flash", _THREADS, _shared_bytes(head_dim))


@cache
def _causal_kernel(heads: int, kv_heads: int) -> Kernel:
    shared = 14 * _PANEL_BYTES + 1024
    program = Program.of("flash_causal.cu", HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=128)
    return Kernel(program.extended(GROUPS=2, SHARED_BYTES=shared), "flash_causal", _THREADS, shared)


@cache
def _split_kernels(heads: int, kv_heads: int, head_dim: int, window: int | None) -> tuple[Kernel, Kernel]:
    program = _program("flash_split.cu", heads, kv_heads, head_dim, window)
    program = program.extended(MOST_SPLITS=_MOST_SPLITS, PARTIAL_BYTES=_partial_bytes(head_dim))
    attend = Kernel(program, "attend_splits", _THREADS, _shared_bytes(head_dim))
    return attend, Kernel(program, "merge_splits", _THREADS)


def _blocks(heads: int, head_dim: int) -> int:
    return heads * -(-head_dim // WIDEST_WHOLE_HEAD)


def over_pages(
    launcher: Launcher,
    queries: Tensor,
    cache: Tensor,
    pages: Tensor,
    length: int,
    window: int | None,
    scale: float,
    ahead: Tensor | None,
    out: Tensor,
) -> None:
    """Causal attention of the last rows [rows, heads, head_dim] of a sequence of `length` cached tokens."""
    rows, heads, head_dim = queries.shape
    is_plain = head_dim == 128 and not window and ahead is None
    launcher(
        _causal_kernel(heads, cache.shape[2])
        if is_plain
        else _kernel(heads, cache.shape[2], head_dim, window, ahead is not None),
        (_blocks(heads, head_dim), -(-rows // _QUERIES)),
        *(queries, cache, queries.stride(0), pages, rows, length, LOG2_E * scale, out, ahead),
    )


def over_split_pages(
    launcher: Launcher,
    queries: Tensor,
    cache: Tensor,
    lengths: Tensor,
    tables: Tensor,
    page_table: Tensor,
    window: int | None,
    scale: float,
    out: Tensor,
) -> None:
    """`over_pages` for one short run and its padding, whose rows of `out` are left unwritten."""
    (rows, heads, head_dim), kv_heads = queries.shape, cache.shape[2]
    attend, merge = _split_kernels(heads, kv_heads, head_dim, window)
    query_blocks = -(-rows * heads // (kv_heads * _QUERIES))
    splits = min(max(launcher.card.multiprocessors // (kv_heads * query_blocks), 1), _MOST_SPLITS)
    parts = queries.new_empty(splits, rows, heads, _partial_bytes(head_dim), dtype=torch.uint8)
    launcher(
        attend,
        (kv_heads, splits, query_blocks),
        *(queries, queries.stride(0), rows, cache, lengths, tables, page_table, page_table.stride(0)),
        *(LOG2_E * scale, parts),
    )
    launcher(merge, (-(-rows * heads * head_dim // (2 * _THREADS)),), parts, splits, rows, lengths, out)


@cache
def _patches_kernel(heads: int, head_dim: int, stride: int) -> Kernel:
    shared = 4 * (2 + (head_dim > 64)) * _PANEL_BYTES + 64 * _TOWER_GROUPS * 128 + 1024
    shape = Program.of("flash_patches.cu", HEADS=heads, HEAD_DIM=head_dim, STRIDE=stride)
    program = shape.extended(GROUPS=_TOWER_GROUPS, SHARED_BYTES=shared)
    return Kernel(program, "flash_patches", 128 * _TOWER_GROUPS, shared)


def within_tiles(launcher: Launcher, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Two-way attention. The three are [tiles, rows, heads, head_dim] slices of one contiguous tensor."""
    tiles, rows, heads, head_dim = queries.shape
    out, grid = queries.new_empty(queries.shape), (-(-rows // (64 * _TOWER_GROUPS)), heads, tiles)
    arguments = queries, keys, values, rows, LOG2_E * head_dim**-0.5, out
    launcher(_patches_kernel(heads, head_dim, queries.stride(1)), grid, *arguments)
    return out
