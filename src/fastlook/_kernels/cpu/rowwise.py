"""Kernels that go once over each row: norms, activations, and rotation with the write to the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fastlook._kernels.cpu.arithmetic import (
    as_bfloat16,
    evens_and_odds,
    inverse_rms,
    narrow,
    read,
    times_sigmoid,
    write,
)
from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.values import Pointer, Value

_ROWS_PER_TASK = 32
_PREFETCH = 2048  # numbers ahead


def _each_row(code: Code, rows: Value) -> Iterator[Value]:
    for task in code.tasks((rows + (_ROWS_PER_TASK - 1)) // _ROWS_PER_TASK):
        yield from code.range(task * _ROWS_PER_TASK, ((task + 1) * _ROWS_PER_TASK).at_most(rows))


def _normalize(code: Code, x: Pointer, gains: Pointer, out: Pointer, width: int, eps: float) -> None:
    factor = inverse_rms(code, x, width, eps)
    for start, count in code.spans(width):
        value = read(x + start, count, code.lanes) * factor * read(gains + start, count, code.lanes)
        write(out + start, value, count)


def activated(x: Value, activation: str, rough: bool = False) -> Value:
    """silu, quick_gelu or gelu_tanh: each is x times a sigmoid."""
    if activation == "gelu_tanh":
        slope = 2 * math.sqrt(2 / math.pi)
        return times_sigmoid(x, (x * x).fma(0.044715 * slope, slope) * x, rough)
    return times_sigmoid(x, x * 1.702 if activation == "quick_gelu" else x, rough)


@dataclass(frozen=True)
class RmsNorm:
    kind: str
    width: int
    eps: float

    def write(self, code: Code) -> None:
        x, gains, out = (code.pointer(name, self.kind) for name in ("x", "gains", "out"))
        for row in _each_row(code, code.integer("rows")):
            _normalize(code, x + row * self.width, gains, out + row * self.width, self.width, self.eps)


@dataclass(frozen=True)
class Activate:
    """`width` is the result's. A gated row is twice as wide, and its second half multiplies the first."""

    kind: str
    width: int
    activation: str
    gated: bool = False

    def write(self, code: Code) -> None:
        source, out = code.pointer("x", self.kind), code.pointer("out", self.kind)
        rough = self.kind == "i16" and code.processor.multiplies_bfloat16
        for row in _each_row(code, code.integer("rows")):
            for start, count in code.spans(self.width):
                place = source + row * (self.width * (1 + self.gated)) + start
                (place + _PREFETCH).prefetch()
                value = activated(read(place, count, code.lanes), self.activation, rough)
                if self.gated:
                    value *= read(place + self.width, count, code.lanes)
                stored = as_bfloat16(value, value) if rough else narrow(value, self.kind)
                (out + row * self.width + start).store(stored.resized(count))


@dataclass(frozen=True)
class RotateAndCache:
    """In place on [rows, heads + 2 * kv_heads, head_dim]: head norms, rotation, then the cache's copy."""

    kind: str
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    pairs: int  # those that turn
    eps: float | None  # of the query and key norms, if there are any

    def write(self, code: Code) -> None:
        names = ("qkv", "q_gains", "k_gains", "cache")
        qkv, q_gains, k_gains, cache = (code.pointer(name, self.kind) for name in names)
        table, slots = code.pointer("table", "float"), code.pointer("slots", "i32")
        heads, kv_heads, width = self.heads, self.kv_heads, self.head_dim
        for row in _each_row(code, code.integer("rows")):
            first = qkv + row * ((heads + 2 * kv_heads) * width)
            for start, end, gains in ((0, heads, q_gains), (heads, heads + kv_heads, k_gains)):
                for head in code.range(start, end):
                    x = first + head * width
                    if self.eps is not None:
                        _normalize(code, x, gains, x, width, self.eps)
                    self._rotate(code, x, table + row * (2 * self.pairs))
            slot = slots[row].cast("sext", "i64")
            place = slot // self.page_size * (2 * kv_heads * self.page_size) + slot % self.page_size
            for head in code.range(0, 2 * kv_heads):
                target, source = (
                    cache + (place + head * self.page_size) * width,
                    first + (head + heads) * width,
                )
                target.store(source.load(width))

    def _rotate(self, code: Code, x: Pointer, table: Pointer) -> None:
        half, lanes = self.pairs, code.lanes
        for start, count in code.spans(half):
            cos, sin = evens_and_odds(read(table + start * 2, 2 * count, 2 * lanes))
            a, b = read(x + start, count, lanes), read(x + start + half, count, lanes)
            write(x + start, a * cos - b * sin, count)
            write(x + start + half, b * cos + a * sin, count)
