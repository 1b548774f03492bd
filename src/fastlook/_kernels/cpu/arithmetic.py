"""What kernels share: float formats, sums across lanes, exponentials and norms. All math is float32."""

import math
from collections.abc import Callable
from functools import reduce

import torch

from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.values import Pointer, Value

KINDS = {torch.bfloat16: "i16", torch.float16: "half", torch.float32: "float"}
LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def widen(stored: Value) -> Value:
    if stored.kind == "i16":
        return (stored.cast("zext", "i32") << 16).view("float")
    return stored.cast("fpext", "float") if stored.kind == "half" else stored


def narrow(x: Value, kind: str) -> Value:
    """Rounds to the nearest, and ties to even."""
    if kind == "i16":
        bits = x.view("i32")
        return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).replaced(x.is_nan(), 0x7FC0).cast("trunc", "i16")
    return x.cast("fptrunc", "half") if kind == "half" else x


def read(source: Pointer, count: int, lanes: int) -> Value:
    """`count` numbers as floats, then zeros."""
    return widen(source.load(count).resized(lanes))


def write(target: Pointer, x: Value, count: int) -> None:
    target.store(narrow(x, target.kind).resized(count))


def fold(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__, until: int = 1) -> Value:
    """Combines a vector's lanes, always in the same order."""
    while x.lanes > until:
        x = combine(*halves(x))
    return x


def multiply_words(a: Value, b: Value, total: Value, paired: bool) -> Value:
    """total + a * b, where a lane holds one float or, if `paired`, two bfloat16 numbers."""
    if paired:
        return total.call("x86.avx512bf16.dpbf16ps.512", a.view("bfloat"), b.view("bfloat"))
    return a.fma(b, total)


def interleave(a: Value, b: Value) -> Value:
    return a.pick([i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)], b)


def transposed(rows: list[Value]) -> list[Value]:
    """As many vectors as each has lanes."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [
            part for a, b in zip(rows[:half], rows[half:], strict=True) for part in halves(interleave(a, b))
        ]
    return rows


def halves(x: Value) -> tuple[Value, Value]:
    return x.pick(range(x.lanes // 2)), x.pick(range(x.lanes // 2, x.lanes))


def evens_and_odds(x: Value) -> tuple[Value, Value]:
    return x.pick(range(0, x.lanes, 2)), x.pick(range(1, x.lanes, 2))


def exp2(x: Value, degree: int = 7) -> Value:
    """Zero below 2**-100, so that no product with it is subnormal, and at most 2**126."""
    capped = x.at_most(126)
    shifted = capped + _ROUNDER
    rest = capped - (shifted - _ROUNDER)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(degree, -1, -1)]
    series = reduce(lambda total, term: total.fma(rest, term), terms[2:], rest.fma(terms[0], terms[1]))
    return (series * ((shifted.view("i32") + 127) << 23).view("float")).replaced(x < -100, 0)


def rough_exp2(x: Value) -> Value:
    """Within 1e-4, which bfloat16 cannot tell, in AVX-512."""
    everywhere = Value(x.code, "-1", "i16"), Value(x.code, "4", "i32")  # all lanes, and the usual rounding
    rest = x.call("x86.avx512.mask.reduce.ps.512", Value(x.code, "9", "i32"), x, *everywhere)  # x - floor(x)
    series = rest.fma(0.0780245, 0.2260672).fma(rest, 0.6958335).fma(rest, 0.9999252)
    return series.call("x86.avx512.mask.scalef.ps.512", x, series, *everywhere)


def as_bfloat16(a: Value, b: Value) -> Value:
    """Both vectors in one, by one instruction of AVX-512 BF16."""
    name, result = "@llvm.x86.avx512bf16.cvtne2ps2bf16.512", "<32 x bfloat>"
    a.code.declare(f"declare {result} {name}({b.type}, {a.type})")
    return Value(a.code, a.code.assign(f"call {result} {name}({b}, {a})"), "bfloat", 32).view("i16")


def times_sigmoid(x: Value, argument: Value, rough: bool) -> Value:
    return x / ((rough_exp2 if rough else exp2)(argument * -LOG2_E) + 1)


def inverse_rms(code: Code, row: Pointer, width: int, eps: float) -> Value:
    squares = code.variable(code.floats(0))
    for start, count in code.spans(width):
        x = read(row + start, count, code.lanes)
        squares.value = x.fma(x, squares.value)
    return code.floats(1) / (fold(squares.value) / width + eps).sqrt()
