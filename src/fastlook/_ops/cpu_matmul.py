"""Matmuls on a CPU: fastlook's kernel for a few rows, and for many the matrix unit or PyTorch's libraries."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._kernels.cpu.arithmetic import KINDS
from fastlook._kernels.cpu.block_matmul import MOST_COLUMNS, BlockMatmul
from fastlook._kernels.cpu.compiler import Compiler, Function
from fastlook._kernels.cpu.matmul import Epilogue, Matmul
from fastlook._kernels.cpu.matrix import Layout, Unpack, describe
from fastlook._kernels.cpu.matrix_unit import SQUARE
from fastlook._kernels.cpu.scratch import Scratch
from fastlook._ops.types import Linear, Norm
from fastlook._quant.weight import IntWeight, Weight

_ALWAYS_MAPPED_ANEW = 1 << 24  # bytes; malloc reuses smaller blocks
_LINE = 64  # bytes; the matrix unit is slow to load rows that straddle two
_UNPACKED_WEIGHTS = 1 << 21  # at a time: they should still be in a cache when the product reads them


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuLinear(Linear[Weight]):
    """Holds what each call would otherwise look up: a decoding step makes over a hundred of them."""

    matrix: Layout
    order: Tensor | None
    addresses: tuple[int, ...]  # codes, scales, zeros, order and bias; 0 for those that it lacks
    tensors: tuple[Tensor | None, ...]  # what lies at those addresses
    kernels: dict[tuple[Epilogue, float | None], tuple[Function, int]] = field(default_factory=dict)


def prepare(weight: Weight, bias: Tensor | None) -> CpuLinear:
    matrix, parts = describe(weight)
    parts = tuple(part.contiguous() for part in parts)
    order = (
        weight.order.int().contiguous()
        if isinstance(weight, IntWeight) and weight.order is not None
        else None
    )
    tensors = (*(*parts, None, None)[:3], order, bias if bias is None else bias.contiguous())
    addresses = tuple(0 if x is None else x.data_ptr() for x in tensors)
    weight = parts[0] if isinstance(weight, Tensor) else replace(weight, codes=parts[0])
    return CpuLinear(weight, bias, matrix=matrix, order=order, addresses=addresses, tensors=tensors)


class Matmuls:
    def __init__(self, compiler: Compiler, scratch: Scratch, dtype: torch.dtype) -> None:
        self._compiler, self._scratch, self._dtype = compiler, scratch, dtype
        processor, has_onednn = compiler.processor, torch.backends.mkldnn.is_available()
        # MKL, which F.linear calls for float32, runs at a third of oneDNN's speed on AMD's processors.
        self._calls_onednn = has_onednn and processor.is_x86
        native = processor.multiplies_bfloat16 or "bf16" in processor.features  # x86's, or Arm's
        native = native and has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._wide = dtype if dtype == torch.bfloat16 and native else torch.float32
        self._has_unit = dtype == torch.bfloat16 and processor.has_matrix_unit
        # float32 must not change with the batch, so every step that only decodes stays on one path.
        self.most_rows = 64 if dtype == torch.float32 else 20

    def few_rows(
        self, x: Tensor, linear: CpuLinear, out: Tensor, epilogue: Epilogue, norm: Norm | None = None
    ) -> Tensor:
        """`out` must be contiguous."""
        key = epilogue, norm.eps if norm else None
        if key not in linear.kernels:
            has = linear.bias is not None, linear.order is not None
            kernel = Matmul(linear.matrix, KINDS[self._dtype], *key, *has)
            linear.kernels[key] = self._compiler.function(kernel), kernel.scratch_floats
        function, floats = linear.kernels[key]
        x, (rows, columns) = x.contiguous(), x.shape
        assert columns == linear.matrix.columns and x.dtype is self._dtype
        gains, scratch = norm.weight.data_ptr() if norm else 0, self._scratch.address(rows * floats)
        function(
            torch.get_num_threads(), *linear.addresses, x.data_ptr(), rows, gains, out.data_ptr(), scratch
        )
        return out

    def many_rows(self, x: Tensor, linear: CpuLinear, residual: Tensor | None = None) -> Tensor:
        """May overwrite `residual`, which is added."""
        x = x if linear.order is None else x[..., linear.order]
        if self._has_unit and x.shape[-1] <= MOST_COLUMNS and math.prod(x.shape[:-1]) >= SQUARE:
            return self._on_unit(x, linear, residual)
        y = self._by_library(x.to(self._wide), linear)
        return y if residual is None else residual.add_(y)

    def _on_unit(self, x: Tensor, linear: CpuLinear, residual: Tensor | None) -> Tensor:
        shape, columns = (*x.shape[:-1], linear.matrix.rows), x.shape[-1]
        out = _empty(shape, self._dtype) if residual is None else residual.contiguous()
        assert columns == linear.matrix.columns and out.shape == shape and x.dtype is out.dtype is self._dtype
        x = (F.pad(x, (0, -columns % SQUARE)) if columns % SQUARE else x).contiguous()
        kernel = BlockMatmul(linear.matrix, linear.bias is not None, residual is not None)
        *weight, _, bias = linear.addresses
        self._compiler.function(kernel)(
            torch.get_num_threads(), *weight, bias, x.data_ptr(), math.prod(shape[:-1]), out.data_ptr()
        )
        return out

    def _by_library(self, x: Tensor, linear: CpuLinear) -> Tensor:
        """Where the libraries cannot read a matrix, or read it slowly, it is unpacked a block at a time."""
        bias = None if linear.bias is None else linear.bias.to(self._wide)
        if isinstance(linear.weight, Tensor) and linear.weight.dtype == self._wide:
            return self._multiply(x, linear.weight, bias)
        rows, columns = linear.matrix.rows, linear.matrix.columns
        unpack = self._compiler.function(Unpack(linear.matrix, KINDS[self._wide]))
        step = max(_UNPACKED_WEIGHTS // columns // 64 * 64, 512)
        dense, out = x.new_empty(min(step, rows), columns), None
        for first in range(0, rows, step):
            count = min(step, rows - first)
            unpack(torch.get_num_threads(), *linear.addresses[:3], first, count, dense.data_ptr())
            part = self._multiply(x, dense[:count], None if bias is None else bias[first : first + count])
            if count == rows:
                return part.to(self._dtype)
            out = x.new_empty(*x.shape[:-1], rows, dtype=self._dtype) if out is None else out
            out[..., first : first + count] = part
        assert out is not None
        return out

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._calls_onednn and x.dtype == torch.float32:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        if x.dim() != 2:
            return F.linear(x, weight, bias)
        out = _empty((len(x), len(weight)), x.dtype)
        return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _ALWAYS_MAPPED_ANEW:
        return torch.empty(shape, dtype=dtype)
    # NumPy asks for huge pages. With small ones, the faults take longer than a tenth of the product.
    memory = torch.from_numpy(np.empty(size + _LINE, np.uint8))
    return memory[-memory.data_ptr() % _LINE :][:size].view(dtype).view(shape)
