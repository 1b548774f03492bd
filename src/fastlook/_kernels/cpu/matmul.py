"""A few rows times a matrix, straight from its packed weights, with the norm before and the step after.

A row's arithmetic is the same whatever rows come with it and however many threads share the work.
"""

from dataclasses import dataclass
from typing import Literal

from fastlook._kernels.cpu.arithmetic import (
    evens_and_odds,
    fold,
    halves,
    inverse_rms,
    read,
    round_up,
    write,
)
from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.matrix import Layout, MatrixReader
from fastlook._kernels.cpu.rowwise import activated
from fastlook._kernels.cpu.values import Pointer, Value

Epilogue = Literal["store", "add", "logits", "silu", "gelu_tanh", "quick_gelu"]  # the last three are gates
_FEATURES = 4  # matrix rows that are read side by side, far apart: several streams outrun one
_TASKS_PER_THREAD = 4  # so that a slow or busy core holds nobody up for long
_TASK_BYTES = 1 << 20  # a task's start is not prefetched, so a small matrix gets fewer
_WIDEST_CHUNK = 32
_PREFETCH_BYTES = 1024  # how far ahead in each stream


@dataclass(frozen=True)
class Matmul:
    layout: Layout
    kind: str
    epilogue: Epilogue
    eps: float | None  # of the RMS norm, if there is one
    biased: bool
    ordered: bool

    @property
    def padded(self) -> int:
        return round_up(self.layout.columns, _WIDEST_CHUNK)

    @property
    def staged_floats(self) -> int:
        """A row's inputs in the order of the chunks, then each group's sums by lane."""
        return self.padded + self.layout.groups * _WIDEST_CHUNK // 2

    @property
    def scratch_floats(self) -> int:
        """For each row: the staged inputs, then the products."""
        return self.staged_floats + round_up(max(self.layout.rows, self.layout.columns), _WIDEST_CHUNK)

    def write(self, code: Code) -> None:
        matrix = MatrixReader(code, self.layout)
        order, bias = code.pointer("order", "i32"), code.pointer("bias", self.kind)
        x, rows, gains = code.pointer("x", self.kind), code.integer("rows"), code.pointer("gains", self.kind)
        out = code.pointer("out", "float" if self.epilogue == "logits" else self.kind)
        scratch = code.pointer("scratch", "float")

        for row in code.range(0, rows):
            self._stage(
                code, x + row * self.layout.columns, gains, order, scratch + row * self.scratch_floats
            )
        tiles, together = -(-self.layout.rows // _FEATURES), code.processor.registers // 8
        size = self.layout.rows * self.layout.bytes_in(self.layout.columns)
        share = min(size // _TASK_BYTES + 1, _TASKS_PER_THREAD)
        for task in code.tasks(code.threads * share):
            first, end = (part * tiles // (code.threads * share) for part in (task, task + 1))
            for tile in code.range(first, end):
                features = [tile + i * tiles for i in range(_FEATURES)]
                done = code.index(0)
                for count in dict.fromkeys((together, 2, 1)):
                    for row in code.range(done, rows - (count - 1), count):
                        self._multiply(code, matrix, features, scratch + row * self.scratch_floats, count)
                    done = rows // count * count
        for row in code.range(0, rows):
            self._finish(code, scratch + row * self.scratch_floats + self.staged_floats, bias, out, row)

    def _stage(self, code: Code, x: Pointer, gains: Pointer, order: Pointer, staged: Pointer) -> None:
        layout, lanes = self.layout, code.lanes
        plain = staged + self.staged_floats if self.ordered else staged
        factor = None if self.eps is None else inverse_rms(code, x, layout.columns, self.eps)
        for start, count in code.spans(layout.columns):
            value = read(x + start, count, lanes)
            (plain + start).store(value * factor * read(gains + start, count, lanes) if factor else value)
        for column in code.range(0, layout.columns) if self.ordered else ():
            (staged + column).store(plain[order[column].cast("sext", "i64")])
        for group in code.range(0, layout.groups) if layout.has_zeros else ():
            (staged + self.padded + group * lanes).store(code.floats(0))
        for start, count in code.spans(layout.columns, 2 * lanes):
            both = read(staged + start, count, 2 * lanes)
            a, b = evens_and_odds(both) if layout.is_paired else halves(both)
            (staged + start).store(a.pick(range(2 * lanes), b))
            if layout.has_zeros:
                sums = staged + self.padded + start // layout.group_size * lanes
                sums.store(sums.load(lanes) - a - b)

    def _multiply(
        self, code: Code, matrix: MatrixReader, targets: list[Value], scratch: Pointer, rows: int
    ) -> None:
        """A group adds scale * (codes . x - zero * sum(x)), so a weight costs one multiplication."""
        layout, lanes = self.layout, code.lanes
        inputs = [scratch + row * self.scratch_floats for row in range(rows)]
        features = [target.at_most(layout.rows - 1) for target in targets]
        starts = [matrix.row(feature) for feature in features]
        totals = [[code.variable(code.floats(0)) for _ in inputs] for _ in features]
        for first, width in code.spans(layout.columns, layout.group_size):
            group, sums = first // layout.group_size, []
            for feature in features:
                zero = matrix.zero(feature, group)
                offsets = (
                    (x + self.padded + group * lanes).load(lanes) * zero if zero else None for x in inputs
                )
                sums.append([code.variable(offset or code.floats(0)) for offset in offsets])
            for offset, count in code.spans(width, 2 * lanes):
                column = first + offset
                xs = [[(x + column + half).load(lanes) for half in (0, lanes)] for x in inputs]
                for feature, start, feature_sums in zip(features, starts, sums, strict=True):
                    place = matrix.at(start, column)
                    (place + _PREFETCH_BYTES).prefetch()
                    a, b = matrix.chunk(place, count, feature, column)
                    for (x_a, x_b), total in zip(xs, feature_sums, strict=True):
                        total.value = b.fma(x_b, a.fma(x_a, total.value))
            for feature, feature_sums, feature_totals in zip(features, sums, totals, strict=True):
                scale = matrix.scale(feature, group)
                for part, total in zip(feature_sums, feature_totals, strict=True):
                    total.value = part.value.fma(scale, total.value) if scale else part.value
        for x, row_totals in zip(inputs, zip(*totals, strict=True), strict=True):
            products = _fold_each([total.value for total in row_totals])
            for lane, target in enumerate(targets):
                (x + self.staged_floats + target).store(products.pick([lane]))

    def _finish(self, code: Code, products: Pointer, bias: Pointer, out: Pointer, row: Value) -> None:
        is_gate = self.epilogue not in ("store", "add", "logits")
        width = self.layout.rows // 2 if is_gate else self.layout.rows

        def product(start: Value, count: int) -> Value:
            value = read(products + start, count, code.lanes)
            return value + read(bias + start, count, code.lanes) if self.biased else value

        for start, count in code.spans(width):
            value, target = product(start, count), out + row * width + start
            if is_gate:
                value = activated(value, self.epilogue) * product(start + width, count)
            elif self.epilogue == "add":
                value += read(target, count, code.lanes)
            write(target, value, count)


def _fold_each(vectors: list[Value]) -> Value:
    """One lane for each vector's sum. Folding them together takes half the instructions."""
    lanes, held = vectors[0].lanes, 1  # lane i of a vector belongs to the sum i % held
    while len(vectors) > 1:
        evens = [i // held // 2 * 2 * held + i % held + i // held % 2 * lanes for i in range(lanes)]
        odds = [place + held for place in evens]
        vectors = [
            a.pick(evens, b) + a.pick(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        held *= 2
    return fold(vectors[0], until=held)
