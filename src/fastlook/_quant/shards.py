"""One rank's rows or columns of a matrix, with the codes and scales that the whole has."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastlook._errors import LoadError
from fastlook._quant.scheme import is_group_size
from fastlook._quant.weight import Fp8Weight, IntWeight, TableWeight, Weight, by_row


def _copy(part: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A view would keep the whole alive."""
    return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def take_rows(weight: Weight, span: slice | Tensor, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(weight, Tensor):
        return _copy(weight[span], device, dtype)
    fields: dict[str, Any] = {name: _copy(part[span]) for name, part in by_row(weight).items()}
    return replace(weight, **fields)


def take_columns(name: str, weight: Weight, span: slice, device: torch.device, dtype: torch.dtype) -> Weight:
    if isinstance(weight, Tensor):
        return _copy(weight[:, span], device, dtype)
    if isinstance(weight, Fp8Weight):
        if not weight.group_size:
            return Fp8Weight(_copy(weight.codes[:, span]), weight.scales)
        group = math.gcd(span.stop - span.start, weight.group_size)
        if not is_group_size(group):
            raise _uneven(name, span)
        return Fp8Weight(_copy(weight.codes[:, span]), weight.scales[:, _groups(weight, span, group)], group)
    if isinstance(weight, TableWeight):
        group = math.gcd(span.stop - span.start, weight.group_size)
        if not (group == weight.group_size or is_group_size(group)):
            raise _uneven(name, span)
        codes = _copy(weight.codes[:, span.start // 2 : span.stop // 2])
        return TableWeight(codes, weight.scales[:, _groups(weight, span, group)], group, weight.row_scales)
    if weight.order is not None:
        raise LoadError(
            f"{name} is quantized in activation order (desc_act), so its groups cannot be split among "
            "ranks. Load the unquantized model with quantize=, or use tensor_parallel=1."
        )
    width, per_byte = span.stop - span.start, 8 // weight.bits
    group = width if weight.group_size >= weight.shape[1] else math.gcd(width, weight.group_size)
    if width % per_byte or not (group == width or is_group_size(group)):
        raise _uneven(name, span)
    groups = _groups(weight, span, group)
    codes = _copy(weight.codes[:, span.start // per_byte : span.stop // per_byte])
    return IntWeight(codes, weight.scales[:, groups], weight.zeros[:, groups], weight.bits, group)


def _groups(weight: IntWeight | Fp8Weight | TableWeight, span: slice, size: int) -> Tensor:
    """Where a shard ends inside a group, smaller groups repeat its scale. The matrix stays the same."""
    return torch.arange(span.start, span.stop, size, device=weight.codes.device) // weight.group_size


def _uneven(name: str, span: slice) -> LoadError:
    return LoadError(
        f"A rank's {span.stop - span.start} columns of {name} do not hold whole groups of 32, 64 or 128 "
        'weights. Use another tensor_parallel, or quantize="int8".'
    )
