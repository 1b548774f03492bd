"""How kernels read a matrix. It stays as the checkpoint has it, so loading copies and repacks nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastlook._kernels.cpu.arithmetic import KINDS, halves, interleave, widen, write
from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.values import Pointer, Value
from fastlook._quant.scheme import NVFP4_GROUP
from fastlook._quant.weight import FP4_VALUES, NF4_VALUES, Fp8Weight, IntWeight, TableWeight, Weight

_BITS = {"int4": 4, "nf4": 4, "nvfp4": 4, "int8": 8, "fp8": 8, "i16": 16, "half": 16, "float": 32}
_TABLES = {"nf4": NF4_VALUES, "nvfp4": FP4_VALUES}
_FP8_AS_HALF = 256  # the ratio of an e4m3 number to the float16 with the same exponent and fraction bits


@dataclass(frozen=True)
class Layout:
    """Rows are read a chunk at a time: two vectors of columns, which never straddle a group."""

    format: str  # one of _BITS
    rows: int
    columns: int
    group_size: int

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def has_zeros(self) -> bool:
        return self.format in ("int4", "int8")

    @property
    def is_paired(self) -> bool:
        """Whether a chunk unpacks into its even and odd columns, and not its two halves."""
        return self.format in ("int4", "i16", *_TABLES)

    def bytes_in(self, columns: int) -> int:
        return columns * _BITS[self.format] // 8


def describe(weight: Weight) -> tuple[Layout, tuple[Tensor, ...]]:
    """The layout, and the codes, scales and zeros, as far as there are any."""
    rows, columns = weight.shape
    if isinstance(weight, IntWeight):
        layout = Layout(f"int{weight.bits}", rows, columns, min(weight.group_size, columns))
        return layout, (weight.codes, weight.scales.to(torch.float16), weight.zeros.to(torch.float16))
    if isinstance(weight, Fp8Weight):
        layout = Layout("fp8", rows, columns, min(weight.group_size or columns, columns))
        return layout, (weight.codes, weight.scales.float())
    if isinstance(weight, TableWeight):
        if weight.row_scales is None:
            return Layout("nf4", rows, columns, min(weight.group_size, columns)), (
                weight.codes,
                weight.scales,
            )
        # Its groups are narrower than a chunk, so their scales take the zeros' place.
        return Layout("nvfp4", rows, columns, columns), (weight.codes, weight.row_scales, weight.scales)
    return Layout(KINDS[weight.dtype], rows, columns, columns), (weight,)


class MatrixReader:
    """Adds three arguments to a kernel: codes, scales and zeros."""

    def __init__(self, code: Code, layout: Layout) -> None:
        self._layout, self._lanes = layout, code.lanes
        self._codes = code.pointer("codes", "i8")
        self._scales = code.pointer("scales", "half" if layout.has_zeros else "float")
        self._zeros = code.pointer("zeros", "half")

    def row(self, row: Value) -> Pointer:
        return self._codes + row * self._layout.bytes_in(self._layout.columns)

    def at(self, row: Pointer, column: Value) -> Pointer:
        return row + (column >> 1 if _BITS[self._layout.format] == 4 else column * self._layout.bytes_in(1))

    def chunk(self, start: Pointer, count: int, row: Value, column: Value) -> tuple[Value, Value]:
        """The codes of `count` columns as floats, then zeros."""
        form, lanes = self._layout.format, self._lanes
        if _BITS[form] == 4:
            pairs = start.load(count // 2).resized(lanes).cast("zext", "i32")
            if form == "int4":
                return (pairs & 15).cast("sitofp", "float"), (pairs >> 4).cast("sitofp", "float")
            a, b = (pairs & 15).look_up(_TABLES[form]), (pairs >> 4).look_up(_TABLES[form])
            if form == "nf4":
                return a, b
            stored = self._zeros.view("i8") + (row * self._layout.columns + column) // NVFP4_GROUP
            places = [min(2 * lane, count - 1) // NVFP4_GROUP for lane in range(lanes)]
            scales = self._as_floats(stored.load(count // NVFP4_GROUP).pick(places))
            return a * scales, b * scales
        if form == "i16":
            pairs = start.view("i16").load(count).resized(2 * lanes).view("i32")
            return (pairs << 16).view("float"), (pairs & -65536).view("float")
        both = (start.view(form) if form in ("half", "float") else start).load(count).resized(2 * lanes)
        first, second = halves(both)
        return self._as_floats(first), self._as_floats(second)

    def weights(self, row: Value, column: Value, count: int) -> Value:
        """A chunk, dequantized and in stored order. Lanes past `count` hold no meaning."""
        start, group = self.at(self.row(row), column), column // self._layout.group_size
        (start + 4096).prefetch()
        a, b = self.chunk(start, count, row, column)
        if zero := self.zero(row, group):
            a, b = a - zero, b - zero
        if scale := self.scale(row, group):
            a, b = a * scale, b * scale
        return interleave(a, b) if self._layout.is_paired else a.pick(range(2 * self._lanes), b)

    def _as_floats(self, codes: Value) -> Value:
        if self._layout.format == "int8":
            return codes.cast("zext", "i32").cast("sitofp", "float")
        if self._layout.format in ("fp8", "nvfp4"):
            codes = ((codes.cast("sext", "i16") << 7) & ~0x4000).view("half")
        return widen(codes)

    def scale(self, row: Value, group: Value) -> Value | None:
        if self._layout.format in ("fp8", *_TABLES):
            scale = self._scales[row * self._layout.groups + group]
            return (scale if self._layout.format == "nf4" else scale * _FP8_AS_HALF).repeat(self._lanes)
        return self._of_group(self._scales, row, group)

    def zero(self, row: Value, group: Value) -> Value | None:
        return self._of_group(self._zeros, row, group)

    def _of_group(self, table: Pointer, row: Value, group: Value) -> Value | None:
        if not self._layout.has_zeros:
            return None
        return widen(table[row * self._layout.groups + group].repeat(self._lanes))


@dataclass(frozen=True)
class Unpack:
    """Writes `count` rows, from `first` on, as a dense matrix in stored column order."""

    layout: Layout
    kind: str

    def write(self, code: Code) -> None:
        layout, lanes = self.layout, code.lanes
        matrix = MatrixReader(code, layout)
        first, count, out = code.integer("first"), code.integer("count"), code.pointer("out", self.kind)
        for task in code.tasks((count + 63) // 64):
            for index in code.range(task * 64, (task * 64 + 64).at_most(count)):
                row = first + index
                for column, size in code.spans(layout.columns, 2 * lanes):
                    write(out + index * layout.columns + column, matrix.weights(row, column, size), size)
