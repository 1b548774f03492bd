"""Attention for single rows, read from the cache's pages where they lie.

Keys are split at fixed places, so that threads share one sequence and its result never depends on them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fastlook._kernels.cpu.arithmetic import LOG2_E, exp2, fold, read, round_up, write
from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.values import Pointer, Value

SPLIT = 256  # keys in one task


@dataclass(frozen=True)
class PagedAttention:
    kind: str
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    window: int | None
    scale: float

    @property
    def part_floats(self) -> int:
        """What one head keeps of one split: the weighted values, the top score and the sum of weights."""
        return round_up(self.head_dim, 16) + 16

    def write(self, code: Code) -> None:
        queries, cache, out = (code.pointer(name, self.kind) for name in ("queries", "cache", "out"))
        lengths, tables, pages = (code.pointer(name, "i32") for name in ("lengths", "tables", "pages"))
        scratch = code.pointer("scratch", "float")
        rows, splits, query_stride, table_stride = map(code.integer, ("rows", "splits", "stride", "across"))
        group = self.heads // self.kv_heads

        def seen(row: Value) -> tuple[Value, Value]:
            length = lengths[row].cast("sext", "i64")
            return (length - self.window).at_least(0) if self.window else code.index(0), length

        for task in code.tasks(rows * splits * self.kv_heads):
            row, split, head = (
                task // self.kv_heads // splits,
                task // self.kv_heads % splits,
                task % self.kv_heads,
            )
            first, end = seen(row)
            first, end = first.at_least(split * SPLIT), end.at_most(split * SPLIT + SPLIT)
            with code.when(first < end):
                keys = _Keys(self, code, cache, pages + tables[row].cast("sext", "i64") * table_stride, head)
                own = queries + row * query_stride + head * (group * self.head_dim)
                self._attend(code, own, keys, first, end, scratch + task * (group * self.part_floats))
        for row in code.range(0, rows):
            first, end = seen(row)
            for head in code.range(0, self.heads):
                parts = scratch + (row * splits * self.heads + head) * self.part_floats
                target = out + (row * self.heads + head) * self.head_dim
                self._merge(code, parts, first // SPLIT, (end + (SPLIT - 1)) // SPLIT, target)

    def _vectors(self, code: Code, head: Pointer) -> list[Value]:
        starts = range(0, self.head_dim, code.lanes)
        return [read(head + i, min(code.lanes, self.head_dim - i), code.lanes) for i in starts]

    def _attend(
        self, code: Code, queries: Pointer, keys: "_Keys", first: Value, end: Value, parts: Pointer
    ) -> None:
        lanes, group, count = code.lanes, self.heads // self.kv_heads, end - first
        gain = LOG2_E * self.scale
        scaled = [[x * gain for x in self._vectors(code, queries + i * self.head_dim)] for i in range(group)]
        scores = [code.buffer("float", SPLIT + lanes) for _ in range(group)]
        for place, key in keys.walk(first, end, of_values=False):
            vectors = self._vectors(code, key)
            for query, row in zip(scaled, scores, strict=True):
                total = query[0] * vectors[0]
                for a, b in zip(query[1:], vectors[1:], strict=True):
                    total = a.fma(b, total)
                (row + (place - first)).store(fold(total))

        for index, row in enumerate(scores):
            (row + count).store(code.floats(-float("inf")))
            best, mass = code.variable(row.load(lanes)), code.variable(code.floats(0))
            for start in code.range(lanes, count, lanes):
                best.value = best.value.at_least((row + start).load(lanes))
            top = fold(best.value, Value.at_least)
            for start in code.range(0, count, lanes):
                weights = exp2((row + start).load(lanes) - top)
                (row + start).store(weights)
                mass.value += weights
            (parts + ((index + 1) * self.part_floats - 2)).store(top)
            (parts + ((index + 1) * self.part_floats - 1)).store(fold(mass.value))

        sums = [[code.variable(code.floats(0)) for _ in query] for query in scaled]
        for place, value in keys.walk(first, end, of_values=True):
            vectors = self._vectors(code, value)
            for row, totals in zip(scores, sums, strict=True):
                weight = row[place - first]
                for vector, running in zip(vectors, totals, strict=True):
                    running.value = vector.fma(weight, running.value)
        for index, totals in enumerate(sums):
            for vector_index, running in enumerate(totals):
                (parts + (index * self.part_floats + vector_index * lanes)).store(running.value)

    def _merge(self, code: Code, parts: Pointer, first: Value, end: Value, out: Pointer) -> None:
        lanes, stride, floats = code.lanes, self.heads * self.part_floats, self.part_floats
        top, mass = code.variable(code.floats(-float("inf"))), code.variable(code.floats(0))
        for split in code.range(first, end):
            top.value = top.value.at_least(parts[split * stride + (floats - 2)])
        sums = {start: code.variable(code.floats(0)) for start in range(0, self.head_dim, lanes)}
        for split in code.range(first, end):
            part = parts + split * stride
            weight = exp2(part[floats - 2] - top.value)
            mass.value = weight.fma(part[floats - 1], mass.value)
            for start, total in sums.items():
                total.value = weight.fma((part + start).load(lanes), total.value)
        for start, total in sums.items():  # a padding row has no keys, and gets zeros
            write(out + start, total.value / mass.value.at_least(1e-30), min(lanes, self.head_dim - start))


@dataclass(frozen=True)
class _Keys:
    """One head of one sequence in a cache of [pages, 2, kv_heads, page_size, head_dim]."""

    shape: PagedAttention
    code: Code
    cache: Pointer
    pages: Pointer
    head: Value

    def walk(self, first: Value, end: Value, of_values: bool) -> Iterator[tuple[Value, Pointer]]:
        """Each place with its key or value. Nothing else is read, since pages are reused unwiped."""
        size, width, kv_heads = self.shape.page_size, self.shape.head_dim, self.shape.kv_heads
        last = (end - 1) // size
        line = 16 if self.shape.kind == "float" else 32

        def keys_of(page: Value) -> Pointer:
            return self.cache + (self.pages[page].cast("sext", "i64") * (2 * kv_heads) + self.head) * (
                size * width
            )

        to_values = kv_heads * size * width
        for page in self.code.range(first // size, last + 1):
            here, later = keys_of(page), keys_of((page + 2).at_most(last))
            for place in self.code.range(first.at_least(page * size), end.at_most(page * size + size)):
                offset = (place - page * size) * width
                for start in () if of_values else range(0, width, line):
                    (later + offset + start).prefetch()
                    (here + offset + (to_values + start)).prefetch()
                yield place, here + offset + of_values * to_values
