"""GPTQ (Frantar et al., 2022): rounds one column at a time, and lets the others make up for its error."""

from dataclasses import replace

import torch
from torch import Tensor

from fastlook._errors import InputError
from fastlook._quant.grid import Grid, pack_codes
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import IntWeight

_BLOCK = 128  # columns whose errors reach the later ones in one product
# Added to the moments' diagonal, as a share of its mean. The first that can be factored is used.
_DAMPING = (0.1, 1.0)


def quantize_gptq(matrix: Tensor, moments: Tensor, scheme: Scheme) -> IntWeight:
    """`moments` is the sum of x xT over the inputs x that calibration saw, float32 [columns, columns].
    Experts whose matrices lie one under another may each have their own: [experts, columns, columns].

    The columns with the largest inputs go first, while most are left to absorb their errors. Scales and
    zeros are fixed beforehand, so that groups stay consecutive and no kernel has to reorder its input.
    """
    nearest = make_quantizer(scheme, "rtn")(matrix)
    assert isinstance(nearest, IntWeight)
    width = matrix.shape[1]
    moments = moments.view(-1, width, width)
    each = torch.arange(len(moments), device=matrix.device)[:, None]
    order = moments.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    spread = torch.stack(
        [_error_spread(own[at[:, None], at]) for own, at in zip(moments, order, strict=True)]
    )

    def columns_of(values: Tensor, places: Tensor) -> Tensor:
        """float32 [experts, places, rows]."""
        return values.unflatten(0, (len(moments), -1)).mT[each, places].float().contiguous()

    columns = columns_of(matrix, order)  # each is overwritten by its error once it is rounded
    codes = torch.empty_like(columns, dtype=torch.uint8)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        groups = order[:, start:stop] // nearest.group_size
        scales, zeros = (columns_of(part, groups).split(1, dim=1) for part in (nearest.scales, nearest.zeros))
        for index, scale, zero in zip(range(start, stop), scales, zeros, strict=True):
            grid, column = Grid(scale, zero, scheme.bits), columns[:, index, None]
            column -= spread[:, None, start:index, index] @ columns[:, start:index]
            codes[:, index, None] = rounded = grid.encode(column)
            column -= grid.decode(rounded)
        columns[:, stop:].baddbmm_(spread[:, start:stop, stop:].mT, columns[:, start:stop], alpha=-1)
    return replace(nearest, codes=pack_codes(codes[each, order.argsort()].mT.flatten(0, 1), scheme.bits))


def _error_spread(moments: Tensor) -> Tensor:
    """Upper triangular: entry (i, j) is the share of column i's error that column j takes away.

    That is the upper Cholesky factor of the inverse, with a unit diagonal. Factoring the matrix back to
    front gives its inverse directly, which spares a second factoring and its rounding errors.
    """
    backwards = moments.flip(0, 1)
    backwards /= backwards.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    for damping in _DAMPING:
        backwards.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(backwards)
        if not failed and lower.isfinite().all():
            identity = torch.eye(len(lower), device=lower.device)
            factor = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
            return factor / factor.diagonal()[:, None]
    raise InputError(
        "The model's activations overflowed on the calibration data. Try --dtype bfloat16 or float32.",
        "dtype",
    )
