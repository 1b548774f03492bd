"""Attention on CUDA: our paged kernel for short runs; for long ones, ours on Hopper or else PyTorch's."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fastlook._kernels import flash
from fastlook._kernels.attention import MOST_SHORT_ROWS, PagedAttention
from fastlook._kernels.elementwise import for_each
from fastlook._kernels.launcher import Launcher
from fastlook._kernels.packing import Format
from fastlook._ops.fp8_cache import is_fp8
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Attention, Batch, Run

_WIDEST_TORCH_HEAD = 256


class CudaAttention(Ops):
    """The attention half of `CudaOps`."""

    short_run = 64
    reads_whole_page_table = False

    def __init__(self, device: torch.device, dtype: torch.dtype, launcher: Launcher) -> None:
        super().__init__(device, dtype)
        self.launcher = launcher
        self._paged: dict[tuple[int, int, int, torch.dtype], PagedAttention] = {}
        is_built = torch.backends.cuda.is_flash_attention_available()  # not on Windows
        self._has_torch_flash = is_built and device.type == "cuda" and launcher.card.architecture >= 80
        self._window_starts: tuple[list[int], Tensor] | None = None

    def attend_paged(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        pages, scoring = batch.pages[attention.group], (attention.window, attention.scale)
        is_turn = (
            batch.one_run and len(queries) > MOST_SHORT_ROWS and attention.head_dim <= flash.WIDEST_WHOLE_HEAD
        )
        if is_turn and not is_fp8(cache) and flash.serves(self.launcher.card, attention.head_dim):
            flash.over_split_pages(
                self.launcher, queries, cache, batch.lengths, batch.tables, pages, *scoring, out
            )
        else:
            fields = batch.lengths, batch.cached, batch.tables, pages
            self._paged_for(attention, cache)(queries, cache, *fields, *scoring, batch.one_run, out)

    def attend_run(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        pages: Tensor,
        run: Run,
        ahead: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        leaves_window = attention.two_way == "beyond" and run.two_way > (attention.window or run.two_way)
        if leaves_window or not flash.serves(self.launcher.card, attention.head_dim):
            return super().attend_run(qkv, attention, cache, pages, run, ahead, out)
        if is_fp8(cache):
            cache, pages = self._widened(cache, pages, attention, run)
        queries, length = qkv[:, : attention.heads], run.cached + run.rows
        flash.over_pages(
            self.launcher, queries, cache, pages, length, attention.window, attention.scale, ahead, out
        )
        return out

    def _widened(self, cache: Tensor, pages: Tensor, attention: Attention, run: Run) -> tuple[Tensor, Tensor]:
        """A 16-bit copy of what a long run sees, and its table. Each key is then converted only once."""
        first = max(run.cached + 1 - attention.window, 0) // PAGE_SIZE if attention.window else 0
        end, heads, width = -(-(run.cached + run.rows) // PAGE_SIZE), attention.kv_heads, attention.head_dim
        out, table = (
            cache.new_empty(end - first, 2, heads, PAGE_SIZE, width, dtype=self.dtype),
            pages.new_empty(end),
        )
        for_each(
            self.launcher, "widen_pages", out.numel() // 8, cache, pages, first, heads, width, out, table
        )
        return out, table

    def _paged_for(self, attention: Attention, cache: Tensor) -> PagedAttention:
        heads = attention.heads, attention.kv_heads, attention.head_dim
        if (key := (*heads, cache.dtype)) not in self._paged:  # a draft head's cache may be of the other kind
            is_dense = attention.qkv.weight.format == Format.DENSE
            self._paged[key] = PagedAttention(self.launcher, *heads, is_dense, is_fp8(cache))
        return self._paged[key]

    def attend_causal(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        if not self._has_torch_flash or attention.head_dim > _WIDEST_TORCH_HEAD:
            return super().attend_causal(queries, keys, values, attention)
        reach = {"window_size_left": attention.window - 1, "window_size_right": 0} if attention.window else {}
        q, k, v = queries[None], keys[None], values[None]
        return _torch_flash(q, k, v, None, len(queries), len(keys), True, scale=attention.scale, **reach)[0]

    def attend_patches(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        tiles, rows, _, head_dim = queries.shape
        evenly_spaced = tiles == 1 or queries.stride(0) == rows * queries.stride(1)
        alike = queries.stride() == keys.stride() == values.stride() and queries.stride()[2:] == (head_dim, 1)
        is_narrow = head_dim <= flash.WIDEST_TOWER_HEAD
        if flash.serves(self.launcher.card, head_dim) and is_narrow and evenly_spaced and alike:
            return flash.within_tiles(self.launcher, queries, keys, values)
        if not self._has_torch_flash or head_dim % 8:
            return super().attend_patches(queries, keys, values)
        return _torch_flash(queries, keys, values, None, rows, rows, False)

    def attend_windows(self, queries: Tensor, keys: Tensor, values: Tensor, sizes: list[int]) -> Tensor:
        if not self._has_torch_flash or queries.shape[-1] % 8:
            return super().attend_windows(queries, keys, values, sizes)
        if self._window_starts is None or self._window_starts[0] is not sizes:  # each block brings the same
            self._window_starts = sizes, self.upload(np.array([0, *accumulate(sizes)], np.int32))
        return _torch_flash(queries, keys, values, self._window_starts[1], max(sizes), max(sizes), False)


def _torch_flash(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, rows: int, keys: int, causal: bool, **more: float
) -> Tensor:
    """Called by name: left to choose, PyTorch may pick cuDNN, which builds a kernel for each new length."""
    forward = torch.ops.aten._flash_attention_forward.default
    return forward(q, k, v, starts, starts, rows, keys, 0.0, causal, False, **more)[0]
