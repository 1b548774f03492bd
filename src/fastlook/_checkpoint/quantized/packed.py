"""What the quantized formats share: a matrix stored as several tensors, and codes packed into words."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from fastlook._checkpoint.sources import StoredSource
from fastlook._checkpoint.weights import WeightSource
from fastlook._errors import LoadError
from fastlook._quant.grid import pack_codes
from fastlook._quant.scheme import Kind, Scheme, is_group_size
from fastlook._quant.weight import IntWeight, Weight

Settings = Mapping[str, Any]


class PackedSource(WeightSource):
    """Serves `<module>.weight` from the module's packed tensors, and every other tensor as it is stored."""

    marker: str  # the tensor that a quantized module has and a plain one lacks

    def __init__(self, source: StoredSource, scheme: Scheme) -> None:
        self.source = source
        self.scheme = scheme

    @abstractmethod
    def read(self, module: str, rows: int, columns: int, device: torch.device) -> Weight: ...

    def _is_packed(self, name: str) -> bool:
        return name.endswith(".weight") and self.source.has(name.removesuffix("weight") + self.marker)

    def has(self, name: str) -> bool:
        return self.source.has(name) or self._is_packed(name)

    def has_own_head(self) -> bool:
        return self.source.has_own_head()

    def matrix(self, name: str, shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Weight:
        if self._is_packed(name):
            weight = self.read(name.removesuffix(".weight"), *shape, device)
            return weight.to(dtype) if isinstance(weight, Tensor) else weight
        return self.tensor(name, shape, device, dtype)

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        if not self._is_packed(name):
            stored = self.source.stored(name).dtype
            if stored == torch.uint8 and not name.endswith(".weight"):
                raise unsupported(self.source, f"4-bit experts that are fused in {name!r}")
            if stored in (torch.float8_e4m3fn, torch.uint8):
                kind = "packed" if stored == torch.uint8 else "fp8"
                raise LoadError(
                    f"Tensor {name!r} of {self.source.label} holds {kind} codes, but has no {self.marker}. "
                    "Check that the weights and config.json belong to the same model."
                )
            return self.source.tensor(name, shape, device, dtype)
        if len(shape) != 2:
            raise unsupported(self.source, f"{name!r} packed, which is no matrix")
        weight = self.matrix(name, (shape[0], shape[1]), device, dtype)
        return weight if isinstance(weight, Tensor) else weight.dequantize().to(dtype)

    def codes(self, name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        """A tensor whose bits matter, so that no other dtype will do."""
        stored = self.source.stored(name).dtype
        if stored != dtype:
            raise LoadError(
                f"Tensor {name!r} of {self.source.label} is {stored}, but its format stores {dtype}. "
                "Check that the weights and config.json belong to the same model."
            )
        return self.source.tensor(name, shape, device, dtype)

    def groups(self, columns: int) -> int:
        return -(-columns // self.scheme.group_columns(columns))

    def words(self, codes: int) -> int:
        return -(-codes * self.scheme.bits // 32)

    def split_words(self, words: Tensor, count: int) -> Tensor:
        """int32 [n, words] to uint8 [n, count]; a word's first code is in its lowest bits."""
        split = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
        if self.scheme.bits == 4:
            split = torch.stack((split & 15, split >> 4), dim=-1).flatten(1)
        return split[:, :count]

    def assemble(self, codes: Tensor, scales: Tensor, zeros: Tensor, group_index: str = "") -> IntWeight:
        """From one code a byte. `group_index` names the tensor, if any, that gives each column's group."""
        columns, bits = codes.shape[1], self.scheme.bits
        order = self._order(group_index, columns) if self.source.has(group_index) else None
        if order is not None:
            order = order.to(codes.device)
            codes = codes.index_select(1, order)
        scales, zeros = scales.half().contiguous(), zeros.half().contiguous()
        return IntWeight(
            pack_codes(codes, bits), scales, zeros, bits, self.scheme.group_columns(columns), order
        )

    def _order(self, name: str, columns: int) -> Tensor | None:
        """Act-order scatters a group's columns. This is the order that brings them together again."""
        group = self.source.tensor(name, (columns,), torch.device("cpu"), torch.int64)
        together = torch.arange(columns) // self.scheme.group_columns(columns)
        if torch.equal(group, together) or bool((group == -1).all()):  # compressed-tensors' "not set"
            return None
        ordered, order = group.sort(stable=True)
        if not torch.equal(ordered, together):
            raise LoadError(
                f"Tensor {name!r} of {self.source.label} does not make the groups of {self.scheme}. "
                "Check that the weights and config.json belong to the same model."
            )
        return order.int()


def integer_scheme(source: StoredSource, method: str, bits: Any, group_size: Any) -> Scheme:
    if type(bits) is not int or bits not in (4, 8):
        raise unsupported(source, f"{bits}-bit {method}")
    if not is_group_size(group_size):
        raise unsupported(source, f"{method} in groups of {group_size}")
    return Scheme(cast(Kind, f"int{bits}"), group_size)


def unsupported(source: StoredSource, what: str) -> LoadError:
    return LoadError(
        f"{source.label} is quantized with {what}, which fastlook cannot read. "
        "It reads AWQ (4-bit gemm), GPTQ (4 and 8 bits), fp8 in blocks, bitsandbytes' nf4, ModelOpt's "
        "NVFP4 and fp8, and compressed-tensors (w4a16, w8a16, fp8, NVFP4). "
        "Use one of those, or load the unquantized model with quantize='int4' (--quantize int4)."
    )
