"""Reorders quantized matrices into the layout that weights.cuh reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._quant.weight import IntWeight, TableWeight, Weight


class Format(IntEnum):
    DENSE = 0
    INT8 = 1
    INT4 = 2
    FP8 = 3
    GROUPED_FP8 = 4  # lies as INT8 does, with a float32 scale in place of each scale and zero
    NF4 = 5  # likewise, as INT4 does
    NVFP4 = 6  # NVFP4, as INT4 in groups of 64 with four fp8 scales in place of each. Rows have scales too.

    @property
    def step_columns(self) -> int:
        """The columns in 128 bytes of a row."""
        return (64, 128, 256, 128, 128, 256, 256)[self]

    @property
    def is_integer(self) -> bool:
        """Whether integer_matmul.cuh multiplies it."""
        return self in (Format.INT8, Format.INT4, Format.NF4)

    @property
    def has_slabs(self) -> bool:
        return self not in (Format.DENSE, Format.FP8)


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    rows: int
    columns: int
    data: Tensor  # slabs, or else row after row
    scales: Tensor | None = None  # of whole rows
    group: int = 0  # columns that share a scale; 0 for the whole row
    order: Tensor | None = None  # the input's columns must be gathered in this order

    def slices(self, rows: int) -> Iterator["Matrix"]:
        """Views of so many rows at a time, which must be a multiple of 8."""
        per_entry = 8 if self.format.has_slabs else 1
        for start in range(0, self.rows, rows):
            data = self.data[start // per_entry : (start + rows) // per_entry]
            scales = None if self.scales is None else self.scales[start : start + rows]
            yield replace(self, rows=min(rows, self.rows - start), data=data, scales=scales)


def pack(weight: Weight) -> Matrix:
    rows, columns = weight.shape
    if isinstance(weight, Tensor):
        return Matrix(Format.DENSE, rows, columns, weight.contiguous())
    row_scales = None
    if isinstance(weight, IntWeight):
        kind, order = Format.INT4 if weight.bits == 4 else Format.INT8, weight.order
        group = 0 if weight.group_size >= columns else min(weight.group_size, 128)
        words = torch.stack((weight.scales, weight.zeros), dim=-1)  # four bytes a group
    elif isinstance(weight, TableWeight) and weight.row_scales is not None:
        kind, order, group, row_scales = Format.NVFP4, None, 64, weight.row_scales.contiguous()
        words = F.pad(weight.scales.view(torch.uint8), (0, -weight.scales.shape[1] % 4)).unflatten(1, (-1, 4))
    elif weight.group_size:
        kind = Format.NF4 if isinstance(weight, TableWeight) else Format.GROUPED_FP8
        order, group = None, min(weight.group_size, 128)
        words = weight.scales[..., None].contiguous()
    else:
        return Matrix(Format.FP8, rows, columns, weight.codes.contiguous(), weight.scales.contiguous())
    steps, slabs = -(-columns // kind.step_columns), -(-rows // 16) * 2
    data = _pack_codes(weight.codes.view(torch.uint8), kind, slabs, steps)
    words = F.pad(words, (0, 0, 0, 0, 0, 8 * slabs - rows))
    if not group:
        return Matrix(kind, rows, columns, data, words, order=order)
    words = words.repeat_interleave(max(weight.group_size // group, 1), dim=1)
    words = F.pad(words, (0, 0, 0, steps * kind.step_columns // group - words.shape[1]))
    scales = words.view(torch.uint8).view(slabs, 8, steps, -1).transpose(1, 2).flatten(2)
    return Matrix(kind, rows, columns, torch.cat((data, scales), dim=2), row_scales, group, order)


def _pack_codes(codes: Tensor, kind: Format, slabs: int, steps: int) -> Tensor:
    """uint8 [slabs, steps, 1024], padded with zeros."""
    (rows, width), bits = codes.shape, 1024 // kind.step_columns
    codes = F.pad(codes, (0, 128 * steps - width, 0, 8 * slabs - rows))
    if kind in (Format.INT4, Format.NVFP4):  # an octet's even columns come first, so a mask takes neighbours
        early, late = codes.unflatten(1, (-1, 2, 2)).unbind(-1)
        codes = torch.cat((early & 15 | late << 4, early >> 4 | late & 240), dim=-1)
    # Within a segment, [octet, lane] becomes [lane, octet]: each of four lanes loads its share at once.
    codes = codes.reshape(slabs, 8, steps, 2, -1, 4, bits).permute(0, 2, 1, 3, 5, 4, 6).contiguous()
    codes[:, :, 1::2] = codes[:, :, 1::2].flip(3)
    return codes.flatten(2)
