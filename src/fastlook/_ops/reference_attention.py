"""Attention over the paged cache in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._ops.fp8_cache import is_fp8, widened
from fastlook._ops.types import PAGE_SIZE, Attention, Batch


def gather(cache: Tensor, pages: Tensor, start: int, end: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One sequence's keys and values, [end - start, kv_heads, head_dim] each."""
    pages = pages[start // PAGE_SIZE : -(-end // PAGE_SIZE)]
    if is_fp8(cache):
        held = widened(cache.index_select(0, pages), dtype).permute(0, 3, 1, 2, 4)
    else:
        held = cache.permute(0, 3, 1, 2, 4).index_select(0, pages)
    keys, values = held.flatten(0, 1)[start % PAGE_SIZE :][: end - start].unbind(1)
    return keys, values


def visible(lengths: Tensor, keys: int, attention: Attention, ahead: Tensor | None = None) -> Tensor:
    """bool [rows, keys]"""
    distance, window = lengths[:, None] - torch.arange(keys, device=lengths.device), attention.window
    seen = distance > (0 if ahead is None else -ahead[:, None])
    if window is not None:
        seen &= distance <= window
        if ahead is not None and attention.two_way == "beyond":  # a picture's rows all end at one place
            ends = lengths + ahead
            seen |= ends[:, None] == ends.new_zeros(keys).index_copy(
                0, (lengths.long() - 1).clamp(min=0), ends
            )
    return seen


def paged(queries: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
    """Each of queries [rows, heads, head_dim] against its own sequence, with no shape taken from data."""
    rows, kv_heads = queries.shape[0], cache.shape[2]
    held = widened(cache[batch.pages[attention.group][batch.tables[:rows]]], queries.dtype)
    held = held.permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
    seen = visible(batch.lengths[:rows], held.shape[3], attention)
    # Pages are reused unwiped, and a NaN times a weight of zero is still a NaN.
    keys, values = held.masked_fill_(~seen[:, None, :, None], 0)
    grouped = queries.unflatten(1, (kv_heads, -1))
    out = F.scaled_dot_product_attention(grouped, keys, values, seen[:, None, None], scale=attention.scale)
    return out.flatten(1, 2)


def causal(
    queries: Tensor, keys: Tensor, values: Tensor, attention: Attention, ahead: Tensor | None = None
) -> Tensor:
    rows, length, window = queries.shape[0], keys.shape[0], attention.window
    mask = None
    if rows != length or (window is not None and window < length) or ahead is not None:
        mask = visible(
            torch.arange(length - rows, length, device=queries.device) + 1, length, attention, ahead
        )
    if queries.is_cuda:  # The memory-efficient kernel, the only one on old cards, wants equal head counts.
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=attention.scale, enable_gqa=not q.is_cuda
    )
    return out[0].transpose(0, 1)
