"""Reorders quantized matrices into the layout that weights.cuh reads."""

from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._quant.weight import Fp8Weight, IntWeight


class Format(IntEnum):
    DENSE = 0
    INT8 = 1
    INT4 = 2
    FP8 = 3

    @property
    def step_columns(self) -> int:
        """The columns in 128 bytes of a row."""
        return (64, 128, 256, 128)[self]


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    rows: int
    columns: int
    data: Tensor  # row after row
    scales: Tensor | None = None
    group: int = 0  # columns that share a scale; 0 for the whole row
    order: Tensor | None = None  # the input's columns must be gathered in this order


def pack(weight: Tensor | IntWeight | Fp8Weight) -> Matrix:
    rows, columns = weight.shape
    if isinstance(weight, Tensor):
        return Matrix(Format.DENSE, rows, columns, weight.contiguous())
    if isinstance(weight, Fp8Weight):
        return Matrix(Format.FP8, rows, columns, weight.codes.contiguous(), weight.scales.contiguous())
    kind = Format.INT4 if weight.bits == 4 else Format.INT8
    group = 0 if weight.group_size >= columns else min(weight.group_size, 128)
    return Matrix(
        kind, rows, columns, _pack_codes(weight), _pack_scales(weight, kind, group), group, weight.order
    )


def _pack_codes(weight: IntWeight) -> Tensor:
    """Within 64 bytes, [octet, lane] becomes [lane, octet]: each of four lanes loads its share at once."""
    codes = F.pad(weight.codes, (0, -weight.codes.shape[1] % 64))
    if weight.bits == 4:  # within an octet, even columns come first, so one mask takes a pair of neighbours
        early, late = codes.unflatten(1, (-1, 2, 2)).unbind(-1)
        codes = torch.cat((early & 15 | late << 4, early >> 4 | late & 240), dim=-1).flatten(1)
    return (
        codes.unflatten(1, (codes.shape[1] // 64, -1, 4, weight.bits)).transpose(2, 3).flatten(1).contiguous()
    )


def _pack_scales(weight: IntWeight, kind: Format, group: int) -> Tensor:
    """float16 [rows / 8, groups, 8, 2], padded with zeros to whole tiles and steps."""
    rows, columns = weight.shape
    pairs = torch.stack((weight.scales, weight.zeros), dim=-1)
    groups = 1
    if group:
        pairs = pairs.repeat_interleave(weight.group_size // group, dim=1)
        groups = -(-columns // kind.step_columns) * kind.step_columns // group
    pairs = F.pad(pairs, (0, 0, 0, groups - pairs.shape[1], 0, -rows % 16))
    return pairs.unflatten(0, (-1, 8)).transpose(1, 2).contiguous()
