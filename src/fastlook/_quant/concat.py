"""Joins matrices that read the same input, so that one product computes them all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastlook._errors import LoadError
from fastlook._quant.weight import IntWeight, TableWeight, Weight, by_row


def _same_layout(a: Weight, b: Weight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor) or (type(a), a.group_size) != (type(b), b.group_size):
        return False
    if not isinstance(a, IntWeight) or not isinstance(b, IntWeight):
        return True
    if a.order is None or b.order is None:
        return a.bits == b.bits and a.order is b.order
    return a.bits == b.bits and (a.order.is_meta or torch.equal(a.order, b.order))


def are_adjacent(parts: Sequence[Tensor]) -> bool:
    """Whether the parts are consecutive rows of one tensor."""
    return all(part.is_contiguous() and not part.is_meta for part in parts) and all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.storage_offset() + a.numel() == b.storage_offset()
        and (a.dtype, a.shape[1:]) == (b.dtype, b.shape[1:])
        for a, b in pairwise(parts)
    )


def stack_dense(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with no copy of parts that already lie one after another."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not are_adjacent(parts):
        return torch.cat(list(parts))
    shape = (sum(map(len, parts)), *first.shape[1:])
    return first.view(-1).as_strided((math.prod(shape),), (1,)).view(shape)


def stack_rows(parts: Sequence[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    dense = [part for part in parts if isinstance(part, Tensor)]
    packed = [part for part in parts if not isinstance(part, Tensor)]
    if dense and all(isinstance(part, TableWeight) for part in packed):  # Unsloth skips single matrices
        return stack_dense([p if isinstance(p, Tensor) else p.dequantize().to(dense[0].dtype) for p in parts])
    if all(_same_layout(parts[0], part) for part in parts):
        fields: dict[str, Any] = {
            name: torch.cat([getattr(p, name) for p in packed]) for name in by_row(packed[0])
        }
        return replace(packed[0], **fields)
    raise LoadError(
        "This checkpoint quantizes the query, key and value (or gate and up) matrices of one layer in "
        "different ways, and fastlook runs them as one. Load the unquantized model with quantize= instead."
    )
