"""Keys and values in fp8, as bytes [pages, 2, kv_heads, PAGE_SIZE * (head_dim + 4)].

A head's share of a page is each token's e4m3 codes, and then each token's float32 scale. A scale makes
its largest code 448, so no value is out of range and no calibration is needed.
"""

import torch
from torch import Tensor

from fastlook._ops.types import PAGE_SIZE

_LARGEST_CODE, _LEAST_SIZE = 448, 1e-20


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8


def write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`rows` are [rows, 2, kv_heads, head_dim]."""
    (codes, scales), rows = _parts(cache), rows.float()
    size = rows.abs().amax(-1, keepdim=True).clamp(min=_LEAST_SIZE)
    places = slots // PAGE_SIZE, slice(None), slice(None), slots % PAGE_SIZE
    codes[places] = (rows * (_LARGEST_CODE / size)).to(torch.float8_e4m3fn).view(torch.uint8)
    scales[places] = size / _LARGEST_CODE


def widened(pages: Tensor, dtype: torch.dtype) -> Tensor:
    """Pages of either kind as [..., PAGE_SIZE, head_dim] of `dtype`."""
    if not is_fp8(pages):
        return pages
    codes, scales = _parts(pages)
    return (codes.view(torch.float8_e4m3fn).float() * scales).to(dtype)


def _parts(pages: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = pages[..., : -4 * PAGE_SIZE], pages[..., -4 * PAGE_SIZE :]
    return codes.unflatten(-1, (PAGE_SIZE, -1)), scales.view(torch.float32)[..., None]
