"""Joins matrices that read the same input, so that one product computes them all."""

from collections.abc import Sequence
from dataclasses import replace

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


def stack_rows(parts: Sequence[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    dense = [part for part in parts if isinstance(part, Tensor)]
    if len(dense) == len(parts):
        return torch.cat(dense)
    fp8 = [part for part in parts if isinstance(part, Fp8Weight)]
    if len(fp8) == len(parts):
        return Fp8Weight(torch.cat([part.codes for part in fp8]), torch.cat([part.scales for part in fp8]))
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
