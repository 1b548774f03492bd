"""Launches low_rank.cu."""

from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from fastlook._kernels.compiler import Program
from fastlook._kernels.launcher import Kernel, Launcher

_THREADS, _SPLITS = 256, 8
_MOST_BLOCKS = 2048  # past so many, a block takes several adapters in turn rather than most having none


@cache
def plan_low_rank(
    parts: tuple[int, ...], columns: int, rank: int, tile_rows: int, norm: bool, biased: bool, in_place: bool
) -> tuple[Kernel, Kernel]:
    ends = {f"END_{at}": end for at, end in zip(range(3), accumulate((*parts, 0, 0)), strict=False)}
    shape = {"N": sum(parts), "K": columns, "RANK": rank, "PARTS": len(parts), "ROWS": tile_rows}
    program = Program.of(
        "low_rank.cu", **shape, **ends, SPLITS=_SPLITS, NORM=norm, BIAS=biased, IN_PLACE=in_place
    )
    return (
        Kernel(program, "shrink", _THREADS, _THREADS // 32 * tile_rows * 17 * 4),
        Kernel(program, "expand", _THREADS, tile_rows * 32),
    )


def apply(
    launcher: Launcher,
    x: Tensor,
    downs: Tensor,
    ups: Tensor,
    parts: tuple[int, ...],
    adapters: Tensor,
    norm: tuple[Tensor, float] | None,
    bias: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """Each row's term, added `onto` a contiguous result in place, or else to the bias."""
    (rows, columns), (count, features, rank) = x.shape, ups.shape
    tile_rows, block_features = (8, 256) if rows <= 8 else (32, 512)
    shrink, expand = plan_low_rank(
        parts, columns, rank, tile_rows, norm is not None, bias is not None, onto is not None
    )

    def grid(across: int, kinds: int) -> tuple[int, int, int]:
        tiles = -(-rows // tile_rows)
        return across, tiles, min(kinds, rows, tile_rows, max(_MOST_BLOCKS // (across * tiles), 1))

    gains, eps = norm or (None, 0.0)
    records = x.new_empty(rows, _SPLITS, len(parts) * rank + 4, dtype=torch.float32)
    out = x.new_empty(rows, features) if onto is None else onto
    x = x if x.stride(1) == 1 else x.contiguous()
    blocks = grid(_SPLITS * len(parts) * rank // 16, count)
    launcher(shrink, blocks, x, x.stride(0), rows, adapters, downs, gains, records)
    blocks = grid(-(-features // block_features), count + (onto is None))
    launcher(expand, blocks, records, float(eps), rows, adapters, ups, bias, out)
    return out
