"""What a block keeps of earlier tokens. Blocks of one `reach` share page numbers, as a cache group."""

from typing import NamedTuple

import torch

from fastlook._ops.types import PAGE_SIZE


class Reach(NamedTuple):
    window: int | None  # the tokens whose pages a row reads, its own included; None for all
    sparse: bool = False  # a long run needs only its last pages, since each page sums up all before it


class CacheSpec(NamedTuple):
    reach: Reach
    page_shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # if it is not the model's


def paged_kv(heads: int, head_dim: int, window: int | None, in_fp8: bool = False) -> CacheSpec:
    if in_fp8:  # see `_ops.fp8_cache`
        return CacheSpec(Reach(window), (2, heads, PAGE_SIZE * (head_dim + 4)), torch.uint8)
    return CacheSpec(Reach(window), (2, heads, PAGE_SIZE, head_dim))


def recurrent_state(floats: int) -> CacheSpec:
    """A row reads its own page and the one before."""
    return CacheSpec(Reach(PAGE_SIZE + 1, sparse=True), (floats,), torch.float32)
