"""Launches attention.cu."""

import math

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher

_MAX_SPLITS = 16
_NO_WINDOW = 2**30


class PagedAttention:
    """For one shape of heads. Owns the scratch memory through which a row's blocks merge their parts."""

    def __init__(self, launcher: Launcher, heads: int, kv_heads: int, head_dim: int, warps: int = 12) -> None:
        card = launcher.card
        warp_bytes = 2 * 16 * (2 * head_dim + 16)
        blocks_per_sm = 2 if card.shared_bytes > 128 * 1024 and head_dim <= 128 else 1
        warps = min(warps, (card.shared_bytes // blocks_per_sm - 2048) // warp_bytes)
        program = Program.of(
            "attention.cu",
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            WARPS=warps,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCKS_PER_SM=blocks_per_sm,
            SHARED_BYTES=warps * warp_bytes,
        )
        self._launcher = launcher
        self._kernel = Kernel(program, "attention", 32 * warps, warps * warp_bytes)
        self._head_blocks = kv_heads * -(-heads // kv_heads // 8)
        self._scale = math.log2(math.e) / math.sqrt(head_dim)
        self._most_blocks = 8 * card.multiprocessors
        self._parts = torch.empty(
            self._most_blocks, 8, head_dim + 4, device=launcher.device, dtype=torch.float32
        )
        self._arrivals = torch.zeros(self._most_blocks, dtype=torch.int32, device=launcher.device)

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        lengths: Tensor,
        cached: Tensor,
        tables: Tensor,
        page_table: Tensor,
        window: int | None,
    ) -> Tensor:
        """Padding rows of the result are left unwritten."""
        rows = len(queries)
        # One row's blocks must all be resident at once, or the next kernel cannot start loading.
        blocks = self._launcher.card.multiprocessors if rows == 1 else self._most_blocks
        splits = min(max(blocks // (rows * self._head_blocks), 1), _MAX_SPLITS)
        out = queries.new_empty(queries.shape)
        self._launcher(
            self._kernel,
            (max(splits * self._head_blocks * rows, self._launcher.card.multiprocessors),),
            *(
                queries,
                queries.stride(0),
                rows,
                splits,
                cache,
                lengths,
                cached,
                tables,
                page_table,
                page_table.stride(0),
            ),
            *(window or _NO_WINDOW, self._scale, self._parts, self._arrivals, out),
        )
        return out
