"""Quantizers that need no calibration data. They run while a model loads, and never wait for the device."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fastlook._errors import InputError
from fastlook._quant.grid import Grid, as_stored, fit_grid, pack_codes
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import Fp8Weight, IntWeight, Quantizer

# Weights in one block of rows. Three float32 copies of a block are alive at once: 200 MB on a GPU, where
# launches cost, and about a core's own cache on a CPU.
_GPU_BLOCK, _CPU_BLOCK = 1 << 24, 1 << 17
# Each step's length. Plain steps are timid: these four fit as well as twenty of length 1.
_HQQ_STRIDES = (3, 3, 2, 1)
_HQQ_THRESHOLD = 0.1  # 1 / beta in the paper: the part of an error beyond this is an outlier's


def make_quantizer(scheme: Scheme, method: str | None = None) -> Quantizer:
    chosen = scheme.choose_method(method)
    if chosen == "gptq":
        raise InputError("GPTQ needs calibration data. Run `fastlook quantize --method gptq`.", "method")
    if scheme.kind == "fp8":
        return _to_fp8
    return partial(_to_ints, scheme=scheme, fit=_fit_half_quadratic if chosen == "hqq" else fit_grid)


def _row_blocks(matrix: Tensor) -> Iterator[slice]:
    rows, columns = matrix.shape
    step = max(1, (_CPU_BLOCK if matrix.is_cpu else _GPU_BLOCK) // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def _to_fp8(matrix: Tensor) -> Fp8Weight:
    largest = torch.finfo(torch.float8_e4m3fn).max
    codes = matrix.new_empty(matrix.shape, dtype=torch.float8_e4m3fn)
    scales = matrix.new_empty(len(matrix), dtype=torch.float32)
    for rows in _row_blocks(matrix):
        block = matrix[rows].float()
        scales[rows] = (block.abs().amax(1) / largest).clamp_(min=1e-12)
        codes[rows] = (block / scales[rows, None]).clamp_(-largest, largest)
    return Fp8Weight(codes, scales)


def _to_ints(matrix: Tensor, scheme: Scheme, fit: Callable[[Tensor, int], Grid]) -> IntWeight:
    columns = matrix.shape[1]
    width = scheme.group_columns(columns)
    whole = columns // width * width
    codes = matrix.new_empty(matrix.shape, dtype=torch.uint8)
    scales = matrix.new_empty((len(matrix), -(-columns // width)), dtype=torch.float16)
    zeros = torch.empty_like(scales)
    for start, stop in ((0, whole), (whole, columns)):  # the full groups, then the short one
        if start == stop or matrix.is_meta:
            continue
        part, its_groups = matrix[:, start:stop], slice(start // width, -(-stop // width))
        for rows in _row_blocks(part):
            groups = part[rows].float().unflatten(1, (-1, min(width, stop - start)))
            grid = fit(groups, scheme.bits)
            codes[rows, start:stop] = grid.encode(groups).flatten(1)
            scales[rows, its_groups], zeros[rows, its_groups] = grid.scales[..., 0], grid.zeros[..., 0]
    return IntWeight(pack_codes(codes, scheme.bits), scales, zeros, scheme.bits, width)


def _fit_half_quadratic(groups: Tensor, bits: int) -> Grid:
    """HQQ (Badri and Shaji, 2023) with an l1 prior: keeps the scales, and moves the zeros to fit the bulk.

    Each step rounds, sets the outliers' excess error aside, and shifts the zero by the mean of the rest.
    """
    scales, zeros, _ = fit_grid(groups, bits)
    unrounded, codes = torch.addcdiv(zeros, groups, scales), torch.empty_like(groups)
    above = _HQQ_THRESHOLD / scales
    below = -above
    for stride in _HQQ_STRIDES:
        errors = torch.round(unrounded, out=codes).clamp_(0, 2**bits - 1).sub_(unrounded)
        shift = errors.clamp_min_(below).clamp_max_(above).mean(-1, keepdim=True)  # clamp_ is slow on CPUs
        unrounded.add_(shift, alpha=stride)
        zeros.add_(shift, alpha=stride)
    return Grid(scales, as_stored(zeros), bits)
