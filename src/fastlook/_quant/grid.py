"""The values that an integer code can stand for, and the rounding of weights to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastlook._errors import LoadError

_HALF = torch.finfo(torch.float16)


class Grid(NamedTuple):
    """A scale and zero for each group: float32 [..., 1], holding values that float16 stores exactly."""

    scales: Tensor
    zeros: Tensor
    bits: int

    def encode(self, groups: Tensor) -> Tensor:
        """The nearest codes, as float32."""
        return torch.addcdiv(self.zeros, groups, self.scales).round_().clamp_(0, 2**self.bits - 1)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes - self.zeros) * self.scales


def as_stored(values: Tensor) -> Tensor:
    return values.half().float()


def fit_grid(groups: Tensor, bits: int) -> Grid:
    """Spans each group of float32 [..., width]: symmetric at 8 bits, from its least to its most at 4.

    The span always holds 0, which bounds the zeros and gives a constant group a scale. Scales stay
    normal float16 numbers, since some processors flush the others to 0.
    """
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    steps = torch.maximum(high, -low) / 127 if bits == 8 else (high - low) / 15
    steps.masked_fill_(steps.isinf(), torch.nan)  # a clamp would hide a damaged weight from every later check
    scales = as_stored(steps.clamp_(_HALF.tiny, _HALF.max))
    zeros = torch.full_like(scales, 128) if bits == 8 else (low.abs() / scales).round_().clamp_(max=15)
    return Grid(scales, zeros, bits)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, columns] to the layout of `IntWeight.codes`."""
    if bits == 8:
        return codes.contiguous()
    if codes.shape[1] % 2:
        raise LoadError(
            f"int4 holds two weights a byte, and a matrix has {codes.shape[1]} columns. Use int8."
        )
    return torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16).contiguous()
