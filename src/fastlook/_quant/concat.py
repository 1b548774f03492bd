"""Joins matrices that read the same input, so that one product computes them all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from fastlook._errors import LoadError
from fastlook._quant.weight import Fp8Weight, IntWeight, Weight


def _same_layout(a: IntWeight, b: IntWeight) -> bool:
    if (a.bits, a.group_size) != (b.bits, b.group_size):
        return False
    if a.order is None or b.order is None:
        return a.order is b.order
    return a.order.is_meta or torch.equal(a.order, b.order)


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
    if len(dense) == len(parts):
        return stack_dense(dense)
    fp8 = [part for part in parts if isinstance(part, Fp8Weight)]
    if len(fp8) == len(parts) and len({part.group_size for part in fp8}) == 1:
        codes, scales = torch.cat([part.codes for part in fp8]), torch.cat([part.scales for part in fp8])
        return Fp8Weight(codes, scales, fp8[0].group_size)
    ints = [part for part in parts if isinstance(part, IntWeight)]
    if len(ints) == len(parts) and all(_same_layout(ints[0], part) for part in ints):
        return replace(
            ints[0],
            codes=torch.cat([part.codes for part in ints]),
            scales=torch.cat([part.scales for part in ints]),
            zeros=torch.cat([part.zeros for part in ints]),
        )
    raise LoadError(
        "This checkpoint quantizes the query, key and value (or gate and up) matrices of one layer in "
        "different ways, and fastlook runs them as one. Load the unquantized model with quantize= instead."
    )
