"""Quantized matrices in a form that no device or kernel dictates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class IntWeight:
    """A matrix whose entries are (code - zero) * scale, with one scale and zero per group of columns."""

    codes: Tensor  # uint8 [rows, columns], or [rows, columns / 2] at 4 bits, even columns in the low half
    scales: Tensor  # float16 [rows, groups]; the last group may be short
    zeros: Tensor  # float16 [rows, groups]
    bits: int  # 4 or 8
    group_size: int  # 32, 64, a multiple of 128, or at least `columns` for one group a row
    order: Tensor | None = None  # int32 [columns]: stored column j multiplies input order[j]

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 8 // self.bits

    def unpacked_codes(self) -> Tensor:
        """uint8 [rows, columns], in stored order."""
        if self.bits == 8:
            return self.codes
        return torch.stack((self.codes & 15, self.codes >> 4), dim=-1).flatten(1)

    def dequantize(self) -> Tensor:
        """float32 [rows, columns], in the input's order."""
        group = torch.arange(self.shape[1], device=self.codes.device) // self.group_size
        stored = (self.unpacked_codes() - self.zeros.float()[:, group]) * self.scales.float()[:, group]
        return stored if self.order is None else stored[:, self.order.argsort()]


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """A matrix whose entries are code * scale, with one scale per row or per group of a row's columns."""

    codes: Tensor  # float8_e4m3fn [rows, columns]
    scales: Tensor  # float32 [rows], or [rows, groups]; the last group may be short
    group_size: int = 0  # 32, 64, a multiple of 128, or 0 for one scale a row

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        if not self.group_size:
            return self.codes.float() * self.scales[:, None]
        return self.codes.float() * self.scales.repeat_interleave(self.group_size, dim=1)[:, : self.shape[1]]


# fmt: off
NF4_VALUES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on
FP4_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


@dataclass(frozen=True, eq=False)
class TableWeight:
    """A matrix whose entries are values[code] * scale: nf4, or NVFP4, which also scales each row."""

    codes: Tensor  # uint8 [rows, columns / 2], even columns in the low half
    scales: Tensor  # [rows, groups], float32 for nf4 and float8_e4m3fn for NVFP4; the last group may be short
    group_size: int  # 32, 64 or a multiple of 128 for nf4, and 16 for NVFP4
    row_scales: Tensor | None = None  # float32 [rows]

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    def dequantize(self) -> Tensor:
        scales = self.scales if self.row_scales is None else self.scales.float() * self.row_scales[:, None]
        values = _values(self.row_scales is None, scales.device)
        codes = torch.stack((self.codes & 15, self.codes >> 4), dim=-1).flatten(1)
        return values[codes.int()] * scales.repeat_interleave(self.group_size, dim=1)[:, : self.shape[1]]


@cache
def _values(is_nf4: bool, device: torch.device) -> Tensor:
    """Kept, since a graph cannot hold a copy from the host."""
    return torch.tensor(NF4_VALUES if is_nf4 else FP4_VALUES, dtype=torch.float32, device=device)


def by_row(weight: IntWeight | Fp8Weight | TableWeight) -> dict[str, Any]:
    """The fields that have an entry for each row."""
    return {name: part for name, part in vars(weight).items() if isinstance(part, Tensor) and name != "order"}


Weight = Tensor | IntWeight | Fp8Weight | TableWeight
Quantizer = Callable[[Tensor], Weight]
