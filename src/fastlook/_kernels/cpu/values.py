"""Numbers, vectors and pointers of a kernel that is being written. Operators on them emit LLVM code."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Union

Operand = Union["Value", int, float]
BITS = {"i1": 1, "i8": 8, "i16": 16, "half": 16, "bfloat": 16, "i32": 32, "float": 32, "i64": 64}


class Writer(Protocol):
    def emit(self, instruction: str) -> None: ...
    def assign(self, instruction: str) -> str: ...
    def declare(self, declaration: str) -> None: ...


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar meets a vector by being repeated, and a Python number takes the other side's type."""

    code: Writer
    name: str
    kind: str  # one of BITS; indexes are i64
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _derive(self, instruction: str, kind: str | None = None, lanes: int | None = None) -> "Value":
        return Value(self.code, self.code.assign(instruction), kind or self.kind, lanes or self.lanes)

    def _alike(self, *others: Operand, lanes: int = 1) -> list["Value"]:
        values = [x if isinstance(x, Value) else constant(self.code, x, self.kind) for x in (self, *others)]
        return [value.repeat(max(lanes, *(x.lanes for x in values))) for value in values]

    def _binary(self, for_floats: str, for_integers: str, other: Operand, kind: str | None = None) -> "Value":
        a, b = self._alike(other)
        return a._derive(f"{for_floats if a.kind == 'float' else for_integers} {a}, {b.name}", kind)

    def __add__(self, other: Operand) -> "Value":
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("fdiv", "", other)

    def __floordiv__(self, other: Operand) -> "Value":
        return self._binary("", "udiv", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary("", "urem", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary("", "and", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary("", "or", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary("", "shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary("", "lshr", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._binary("fcmp olt", "icmp slt", other, "i1")

    def __gt__(self, other: Operand) -> "Value":
        return self._binary("fcmp ogt", "icmp sgt", other, "i1")

    def is_index_into(self, length: Operand) -> "Value":
        """0 <= self < length, in one comparison."""
        return self._binary("", "icmp ult", length, "i1")

    def is_nan(self) -> "Value":
        return self._binary("fcmp uno", "", self, "i1")

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        a, b = self._alike(otherwise, lanes=condition.lanes)
        return a._derive(f"select {condition}, {a}, {b}")

    def replaced(self, condition: "Value", by: Operand) -> "Value":
        a, b = self._alike(by)
        return b.where(condition, a)

    def at_least(self, other: Operand) -> "Value":
        """Like `at_most`, this keeps a NaN in `self`."""
        return self.replaced(self < other, other)

    def at_most(self, other: Operand) -> "Value":
        return self.replaced(self > other, other)

    def call(self, function: str, *arguments: "Value") -> "Value":
        """An LLVM intrinsic that returns this value's type."""
        types = ", ".join(value.type for value in (self, *arguments))
        self.code.declare(f"declare {self.type} @llvm.{function}({types})")
        return self._derive(f"call {self.type} @llvm.{function}({', '.join(map(str, (self, *arguments)))})")

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        a, b, c = self._alike(factor, addend)
        return a.call(f"fma.{a._suffix}", b, c)

    def sqrt(self) -> "Value":
        return self.call(f"sqrt.{self._suffix}")

    @property
    def _suffix(self) -> str:
        return "f32" if self.lanes == 1 else f"v{self.lanes}f32"

    def cast(self, operation: str, kind: str) -> "Value":
        return self._derive(f"{operation} {self} to {type_of(kind, self.lanes)}", kind)

    def view(self, kind: str) -> "Value":
        """The same bits as another kind of number."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self._derive(f"bitcast {self} to {type_of(kind, lanes)}", kind, lanes)

    def pick(self, places: range | list[int], following: "Value | None" = None) -> "Value":
        """The lanes at `places` of this vector, followed by another or by zeros."""
        if self.lanes == 1:
            one = f"<1 x {self.kind}>"
            both = f"{one} {self.code.assign(f'bitcast {self} to {one}')}, {one} zeroinitializer"
        else:
            both = f"{self}, {self.type} {following.name if following else 'zeroinitializer'}"
        if len(places) == 1:
            return self._derive(f"extractelement {self}, i32 {places[0]}", lanes=1)
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self._derive(f"shufflevector {both}, {mask}", lanes=len(places))

    def look_up(self, table: Sequence[float]) -> "Value":
        """The float at each lane's index. LLVM makes one permutation of each vector of the table."""
        if len(table) > self.lanes:
            within = self & (self.lanes - 1)
            return within.look_up(table[: self.lanes]).where(
                self < self.lanes, within.look_up(table[self.lanes :])
            )
        entries = ", ".join(str(constant(self.code, entry, "float")) for entry in table)
        vector, found = type_of("float", self.lanes), "poison"
        for lane in range(self.lanes):
            entry = self.code.assign(f"extractelement {vector} <{entries}>, {self.pick([lane])}")
            found = self.code.assign(f"insertelement {vector} {found}, float {entry}, i32 {lane}")
        return Value(self.code, found, "float", self.lanes)

    def repeat(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.pick([0] * lanes)

    def resized(self, lanes: int) -> "Value":
        """Cut short, or filled with zeros."""
        return self if self.lanes == lanes else self.pick([min(i, self.lanes) for i in range(lanes)])


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def constant(code: Writer, number: float, kind: str) -> Value:
    if kind != "float":
        return Value(code, str(number), kind)
    rounded = struct.unpack("f", struct.pack("f", number))[0]
    return Value(code, "0x" + struct.pack(">d", rounded).hex(), kind)


@dataclass(frozen=True, eq=False)
class Pointer:
    code: Writer
    name: str
    kind: str  # i16 stands for bfloat16

    def __add__(self, offset: Value | int) -> "Pointer":
        step = offset if isinstance(offset, Value) else f"i64 {offset}"
        return Pointer(
            self.code, self.code.assign(f"getelementptr {self.kind}, ptr {self.name}, {step}"), self.kind
        )

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def view(self, kind: str) -> "Pointer":
        return Pointer(self.code, self.name, kind)

    def load(self, lanes: int = 1) -> Value:
        name = self.code.assign(f"load {type_of(self.kind, lanes)}, ptr {self.name}, align 1")
        return Value(self.code, name, self.kind, lanes)

    def store(self, value: Value) -> None:
        self.code.emit(f"store {value}, ptr {self.name}, align 1")

    def prefetch(self, level: int = 1) -> None:
        """Harmless at any address."""
        self.code.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.emit(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 {4 - level}, i32 1)")
