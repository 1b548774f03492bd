"""Launches attention.cu."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher

LOG2_E = math.log2(math.e)
_NO_WINDOW = 2**30
_MAX_SPLITS = 16
MOST_SHORT_ROWS = 5


class _Variant(NamedTuple):
    kernel: Kernel
    head_blocks: int  # the blocks that one row's heads need
    block_rows: int
    blocks_per_sm: int


class PagedAttention:
    """For one shape of heads. Owns the mailboxes through which a row's blocks merge their parts."""

    def __init__(
        self,
        launcher: Launcher,
        heads: int,
        kv_heads: int,
        head_dim: int,
        is_dense: bool = False,
        is_fp8: bool = False,
    ) -> None:
        """`is_dense` tells of 16-bit products around it, two of whose blocks should fit beside its own."""
        self._launcher = launcher
        self._shape, self._is_fp8 = (heads, kv_heads, head_dim), is_fp8
        self._any_rows = self._variant(warps=8 if head_dim <= 128 else 12, tiles=1)
        self._one_row = self._variant(warps=8 if is_dense or is_fp8 else 12, tiles=1, prefetch=is_dense)
        self._short_run = self._variant(warps=6, tiles=3, prefetch=True)  # small, to fit beside the products
        self._long_run = self._variant(warps=12, tiles=4)
        self._most_blocks = 8 * launcher.card.multiprocessors
        self._mailboxes = torch.zeros(
            self._most_blocks, 8, head_dim // 2, 4, device=launcher.device, dtype=torch.float32
        )

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        lengths: Tensor,
        cached: Tensor,
        tables: Tensor,
        page_table: Tensor,
        window: int | None,
        scale: float,
        one_run: bool,
        out: Tensor,
    ) -> None:
        """Padding rows of `out` are left unwritten."""
        rows, multiprocessors = len(queries), self._launcher.card.multiprocessors
        variant, row_step = (self._one_row if rows == 1 else self._any_rows), 1
        if one_run and rows > 1:
            variant = self._short_run if rows <= MOST_SHORT_ROWS else self._long_run
            row_step = variant.block_rows
        tasks = -(-rows // row_step) * variant.head_blocks
        # One run's blocks must all be resident at once, or the next kernel cannot start loading.
        blocks = multiprocessors if one_run or rows == 1 else self._most_blocks
        splits = min(max(blocks // tasks, 1), _MAX_SPLITS, multiprocessors)  # they wait for one another
        # Merging costs more than it gains once the card is full.
        usual_splits = max(variant.blocks_per_sm * multiprocessors // tasks, 1)
        self._launcher(
            variant.kernel,
            (max(splits * tasks, multiprocessors),),
            *(queries, queries.stride(0), rows, row_step, splits, usual_splits, cache),
            *(lengths, cached, tables, page_table, page_table.stride(0)),
            *(window or _NO_WINDOW, LOG2_E * scale, self._mailboxes, out),
        )

    def _variant(self, warps: int, tiles: int, prefetch: bool = False) -> _Variant:
        card, (heads, kv_heads, head_dim) = self._launcher.card, self._shape
        warp_bytes = 2 * 16 * ((head_dim + 4 if self._is_fp8 else 2 * head_dim) + 16)
        blocks_per_sm = 2 if card.shared_bytes > 128 * 1024 and head_dim <= 128 and tiles < 4 else 1
        warps = min(warps, (card.shared_bytes // blocks_per_sm - 2048) // warp_bytes)
        tiles = min(tiles, warps)
        warps, columns = warps // tiles * tiles, 8 * tiles
        program = Program.of(
            "attention.cu",
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            WARPS=warps,
            TILES=tiles,
            PREFETCH=prefetch,
            FP8_CACHE=self._is_fp8,
            BLOCKS_PER_SM=blocks_per_sm,
            SHARED_BYTES=warps * warp_bytes,
        )
        group = heads // kv_heads
        kernel = Kernel(program, "attention", 32 * warps, warps * warp_bytes)
        return _Variant(kernel, kv_heads * -(-group // columns), max(columns // group, 1), blocks_per_sm)
