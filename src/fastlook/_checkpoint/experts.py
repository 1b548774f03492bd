"""A layer's experts as two tall matrices, however the checkpoint stores them."""

import re
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor

from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._quant.concat import stack_rows
from fastlook._quant.shards import take_rows
from fastlook._quant.weight import IntWeight, Quantizer, Weight

_STACK = re.compile(r"(.*\.experts\.)(gate_up|down)_proj\.weight")
_STORED = re.compile(r".*\.experts\.(\d+\..*|gate_up_proj|down_proj)")


class StackedExperts(WeightSource):
    """Serves `experts.gate_up_proj.weight` and `experts.down_proj.weight`, and hides what they are made of.

    That is a tensor [experts, rows, columns] or its transpose, or a module for each expert. `fastlook
    quantize` saves the stacks themselves. A rank gets its own rows of each expert's gate and up matrices.
    """

    def __init__(self, source: WeightSource, count: int, rank: int = 0, ranks: int = 1) -> None:
        self._source, self._count, self._rank, self._ranks = source, count, rank, ranks

    def has(self, name: str) -> bool:
        return bool(_STACK.fullmatch(name)) or (not _STORED.fullmatch(name) and self._source.has(name))

    def quantize(self, matrix: Tensor, quantizer: Quantizer) -> Weight:
        return self._source.quantize(matrix, quantizer)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        if not _STACK.fullmatch(name):
            return self._source.tensor(name, shape, device, dtype)
        stack = self.matrix(name, (shape[0], shape[1]), device, dtype)
        return stack if isinstance(stack, Tensor) else stack.dequantize().to(dtype)

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        if not (match := _STACK.fullmatch(name)):
            return self._source.matrix(name, shape, device, dtype)
        scope, kind = match.groups()
        rows, columns = shape[0] // self._count * self._ranks, shape[1]
        if self._source.has(f"{scope}{kind}_proj"):
            stack: Weight = self._fused(scope, kind, rows, columns, device, dtype)
        elif self._source.has(name):
            stack = self._source.matrix(name, (self._count * rows, columns), device, dtype)
        else:
            stack = self._joined(scope, kind, rows, columns, device, dtype)
        if self._ranks == 1:
            return stack
        own = torch.arange(stack.shape[0], device=device).view(2 * self._count, self._ranks, -1)
        return take_rows(stack, own[:, self._rank].flatten(), device, dtype)

    def _fused(
        self, scope: str, kind: str, rows: int, columns: int, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        name = f"{scope}{kind}_proj"
        if rows != columns:
            transposed = self._has_shape(name, columns, rows)
        elif kind == "down":  # a square cannot tell, but then the other matrix is none
            transposed = self._has_shape(f"{scope}gate_up_proj", rows, 2 * columns)
        else:
            transposed = self._has_shape(f"{scope}down_proj", rows // 2, columns)
        if transposed:
            stored = self._source.tensor(name, (self._count, columns, rows), device, dtype)
            return stored.mT.contiguous().flatten(0, 1)
        return self._source.tensor(name, (self._count, rows, columns), device, dtype).flatten(0, 1)

    def _has_shape(self, name: str, rows: int, columns: int) -> bool:
        """Only if the transpose will not do as well, as it does for a source that makes its tensors up."""
        fits = []
        for shape in (rows, columns), (columns, rows):
            with suppress(LoadError):
                self._source.tensor(name, (self._count, *shape), torch.device("meta"), torch.float32)
                fits.append(shape)
        return fits == [(rows, columns)]

    def _joined(
        self, scope: str, kind: str, rows: int, columns: int, device: torch.device, dtype: torch.dtype
    ) -> Weight:
        halves = kind.split("_")
        names = [f"{scope}{expert}.{half}_proj.weight" for expert in range(self._count) for half in halves]
        shape = rows // len(halves), columns
        first = self._source.matrix(names[0], shape, device, dtype)

        def checked(name: str) -> Weight:
            part = self._source.matrix(name, shape, device, dtype)
            if type(part) is not type(first) or (isinstance(part, IntWeight) and part.order is not None):
                raise LoadError(
                    f"{name} is quantized in activation order (desc_act), or unlike the layer's other "
                    "experts, and fastlook runs them as one. Load the unquantized model with quantize=."
                )
            return part

        parts = chain([first], map(checked, names[1:]))
        if not isinstance(first, Tensor):
            return stack_rows(list(parts))
        stack = first.new_empty(self._count * rows, columns)  # filled as they come, so none is held twice
        for place, part in zip(stack.split(shape[0]), parts, strict=True):
            assert isinstance(part, Tensor)
            place.copy_(part)
        return stack
