"""Intel's AMX: eight registers of 16 by 16 words, where a word is a float or two bfloat16 numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.values import Pointer, Value

SIDE = 16
SQUARE = 2 * SIDE  # of the sums that one product makes
_SUMS, _LEFT, _RIGHT = list(enumerate(product((0, 1), (0, 1)))), 4, 6  # which registers hold what


class Words(NamedTuple):
    """A matrix in memory."""

    start: Pointer
    stride: int


@contextmanager
def configured(code: Code) -> Iterator[None]:
    """Must surround each thread's use of the registers."""
    settings = [1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
    place = code.buffer("i8", len(settings))
    place.store(Value(code, f"<{', '.join(f'i8 {byte}' for byte in settings)}>", "i8", len(settings)))
    _call(code, "ldtilecfg", f"ptr {place.name}")
    yield
    _call(code, "tilerelease")


def multiply(
    code: Code,
    left: Words,
    right: Words,
    depth: int,
    sums: Words,
    adds: bool = False,
    fetch: tuple[Pointer, int] | None = None,
) -> None:
    """sums [SQUARE, SQUARE] = left [SQUARE, depth] times right [depth, SQUARE].

    `fetch` is the start and the number of rows of that depth to bring into the cache meanwhile.
    """
    for register, (i, j) in _SUMS:
        if adds:
            _move(code, "tileloadd64", register, sums, i * SIDE, j * SIDE)
        else:
            _call(code, "tilezero", f"i8 {register}")
    for step in code.range(0, depth, SIDE):
        if fetch:
            for line in range(fetch[1]):
                (fetch[0] + step * fetch[1] + line * SIDE).prefetch(level=2)
        for register, (i, j) in _SUMS:
            if not j:
                _move(code, "tileloadd64", _LEFT + i, left, i * SIDE, step)
            if not i:
                _move(code, "tileloadd64", _RIGHT + j, right, step, j * SIDE)
            _call(code, "tdpbf16ps", f"i8 {register}", f"i8 {_LEFT + i}", f"i8 {_RIGHT + j}")
    for register, (i, j) in _SUMS:
        _move(code, "tilestored64", register, sums, i * SIDE, j * SIDE)


def _move(code: Code, name: str, register: int, matrix: Words, row: Value | int, column: Value | int) -> None:
    place = matrix.start.view("float") + code.index(row) * matrix.stride + column
    _call(code, name, f"i8 {register}", f"ptr {place.name}", f"i64 {4 * matrix.stride}")


def _call(code: Code, name: str, *arguments: str) -> None:
    code.declare(f"declare void @llvm.x86.{name}({', '.join(each.split()[0] for each in arguments)})")
    code.emit(f"call void @llvm.x86.{name}({', '.join(arguments)})")
