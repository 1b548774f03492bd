"""Attention for many rows at once: prompts, and the patches of an image.

Each lane holds one query, so the softmax needs no sums across lanes. Matmuls work on words of 32 bits,
which are two bfloat16 numbers where the processor multiplies those, and one float elsewhere.
"""

from contextlib import nullcontext
from dataclasses import dataclass

from fastlook._kernels.cpu import matrix_unit
from fastlook._kernels.cpu.arithmetic import (
    LOG2_E,
    as_bfloat16,
    exp2,
    halves,
    interleave,
    multiply_words,
    rough_exp2,
    round_up,
    transposed,
    widen,
    write,
)
from fastlook._kernels.cpu.code import Code, Variable
from fastlook._kernels.cpu.matrix_unit import SQUARE, Words
from fastlook._kernels.cpu.values import Pointer, Value

KEY_BLOCK = 64
_SIDE = 4  # keys, or features of the values, whose products are made side by side
_PADDING = 32


@dataclass(frozen=True)
class BlockAttention:
    """Queries [tiles, rows, heads, head_dim] against keys and values [tiles, length, kv_heads, head_dim].

    Heads are contiguous, and tiles follow each other at the stride of rows. When causal, the queries
    belong to the last keys. A query sees at most `window` keys.
    """

    kind: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool
    paired: bool

    @property
    def padded(self) -> int:
        return round_up(self.head_dim, _PADDING)

    def scratch_floats(self, tiles: int, length: int) -> int:
        return 2 * tiles * self.kv_heads * round_up(length, KEY_BLOCK) * self.padded // (1 + self.paired)

    def write(self, code: Code) -> None:
        queries, keys, values, out = (code.pointer(name, self.kind) for name in ("q", "k", "v", "out"))
        q_stride, k_stride, v_stride = map(code.integer, ("q_stride", "k_stride", "v_stride"))
        tiles, rows, length, window = map(code.integer, ("tiles", "rows", "length", "window"))
        scratch = code.pointer("scratch", "float")
        on_unit = self.paired and code.processor.has_matrix_unit
        block = (_MatrixBlock if on_unit else _Block)(self, code)

        def packed(kv_head: Value) -> tuple[Pointer, Pointer]:
            size = (length + (KEY_BLOCK - 1)) // KEY_BLOCK * (KEY_BLOCK * self.padded // (1 + self.paired))
            return scratch + kv_head * 2 * size, scratch + (kv_head * 2 + 1) * size

        for task in code.tasks(tiles * self.kv_heads):
            row, head = task // self.kv_heads * length, task % self.kv_heads * self.head_dim
            sources = (keys + row * k_stride + head, k_stride), (values + row * v_stride + head, v_stride)
            for (source, stride), target, across in zip(sources, packed(task), (False, True), strict=True):
                self._pack(code, source, stride, length, target, across)
            if on_unit:
                self._turn(code, target, length)

        for task in code.tasks((rows + (block.queries - 1)) // block.queries * tiles * self.heads):
            blocks = (rows + (block.queries - 1)) // block.queries
            tile, head = task // blocks // self.heads, task // blocks % self.heads
            first = (blocks - 1 - task % blocks) * block.queries  # the longest first
            count, row = (rows - first).at_most(block.queries), tile * rows + first
            block.start(queries + row * q_stride + head * self.head_dim, q_stride, count)
            # The last key that the first query sees, and how many more each later query sees.
            last, rise = (length - rows + first, 1) if self.causal else (length - 1, 0)
            own_keys, own_values = packed(task // blocks // (self.heads // self.kv_heads))
            lowest = (last + 1 - window).at_least(0) // KEY_BLOCK * KEY_BLOCK
            with matrix_unit.configured(code) if on_unit else nullcontext():
                for key in code.range(lowest, last + (count - 1) * rise + 1, KEY_BLOCK):
                    offset = key * (self.padded // (1 + self.paired))
                    block.score(own_keys + offset)
                    block.weigh(last - key, rise, window)
                    block.add(own_values + offset)
            block.finish(out + (row * self.heads + head) * self.head_dim, count)

    def _pack(
        self, code: Code, source: Pointer, stride: Value, length: Value, target: Pointer, across: bool
    ) -> None:
        """One head as whole blocks of words. The pairs of values run `across` keys, as their product does."""
        lanes = code.lanes
        for key in code.range(0, (length + (KEY_BLOCK - 1)) // KEY_BLOCK * KEY_BLOCK, 2):
            for start in range(0, self.padded, lanes):
                count = min(lanes, self.head_dim - start)
                # Keys past the end repeat the last one, and get a weight of zero.
                places = (source + (key + i).at_most(length - 1) * stride + start for i in (0, 1))
                a, b = (_load(code, place, count, lanes) for place in places)
                row = target.view("i16" if self.paired else "float") + key * self.padded
                if self.paired and across:
                    (row + 2 * start).store(interleave(a, b))
                else:
                    (row + start).store(a if self.paired else widen(a))
                    (row + self.padded + start).store(b if self.paired else widen(b))

    def _turn(self, code: Code, values: Pointer, length: Value) -> None:
        """Each block of values from [pair of keys, feature] to [feature, pair of keys], in place."""
        pairs, lanes = KEY_BLOCK // 2, code.lanes
        turned = code.buffer("float", pairs * self.padded)
        for key in code.range(0, length, KEY_BLOCK):
            block = values + key * (self.padded // 2)
            for pair in code.range(0, pairs, lanes):
                for feature in code.range(0, self.padded, lanes):
                    rows = [(block + (pair + i) * self.padded + feature).load(lanes) for i in range(lanes)]
                    for i, row in enumerate(transposed(rows)):
                        (turned + (feature + i) * pairs + pair).store(row)
            for start in code.range(0, pairs * self.padded, lanes):
                (block + start).store((turned + start).load(lanes))


def _load(code: Code, source: Pointer, count: int, lanes: int) -> Value:
    """`count` numbers, if that is any, then zeros."""
    return (
        source.load(count).resized(lanes) if count > 0 else Value(code, "zeroinitializer", source.kind, lanes)
    )


class _Block:
    """The running softmax of a block of queries. Its buffers are [feature or key, query]."""

    def __init__(self, shape: BlockAttention, code: Code) -> None:
        self._shape, self._code = shape, code
        self._vectors = 4 if code.processor.registers == 32 else 2
        self.queries = self._vectors * code.lanes
        self._per_word = 1 + shape.paired
        self._words = -(-shape.head_dim // self._per_word)

    def start(self, queries: Pointer, stride: Value, count: Value) -> None:
        code, shape = self._code, self._shape
        self._queries, self._sums = (code.buffer("float", shape.padded * self.queries) for _ in range(2))
        self._scores = code.buffer("float", KEY_BLOCK * self.queries)
        self._top, self._mass, self._fade = (code.buffer("float", self.queries) for _ in range(3))
        lanes, step = code.lanes, code.lanes * self._per_word
        for query in code.range(0, self.queries, lanes):
            sources = [queries + (query + i).at_most(count - 1) * stride for i in range(lanes)]
            for start, size in code.spans(shape.head_dim, step):
                stored = [_load(code, source + start, size, step) for source in sources]
                words = [each.view("float") if shape.paired else widen(each) for each in stored]
                for i, row in enumerate(transposed(words)):
                    (self._queries + (start // self._per_word + i) * self.queries + query).store(row)
        for start in code.range(0, shape.padded * self.queries, lanes):
            (self._sums + start).store(code.floats(0))
        self._top.store(code.floats(-1e30).pick([0] * self.queries))
        self._mass.store(code.floats(0).pick([0] * self.queries))

    def _multiply(
        self,
        totals: list[list[Variable]],
        steps: int,
        vectors: Pointer,
        words: Pointer,
        strides: tuple[int, int],
    ) -> None:
        """totals[side] += words[side, step] * vectors[step], over the steps. `strides` are the words'."""
        lanes = self._code.lanes
        for step in self._code.range(0, steps):
            loaded = [(vectors + step * self.queries + i * lanes).load(lanes) for i in range(self._vectors)]
            for side, row in enumerate(totals):
                factor = words[step * strides[1] + side * strides[0]].repeat(lanes)
                for vector, total in zip(loaded, row, strict=True):
                    total.value = multiply_words(vector, factor, total.value, self._shape.paired)

    def score(self, keys: Pointer) -> None:
        code, stride = self._code, self._shape.padded // self._per_word
        for key in code.range(0, KEY_BLOCK, _SIDE):
            totals = [[code.variable(code.floats(0)) for _ in range(self._vectors)] for _ in range(_SIDE)]
            self._multiply(totals, self._words, self._queries, keys + key * stride, (stride, 1))
            self._store(totals, self._scores + key * self.queries)

    def weigh(self, last: Value, rise: int, window: Value) -> None:
        """Turns `_scores` into weights. Query i sees up to key `last + i * rise`."""
        code, lanes = self._code, self._code.lanes
        with code.when((last < KEY_BLOCK - 1) | (last + ((self.queries - 1) * rise + 1) > window)):
            self._mask(last, rise, window)
        gain = LOG2_E * self._shape.scale
        for start in code.range(0, self.queries, lanes):
            scores, before = self._scores + start, (self._top + start).load(lanes)
            best = code.variable(before)
            for key in code.range(0, KEY_BLOCK, 4):
                a, b, c, d = ((scores + (key + i) * self.queries).load(lanes) for i in range(4))
                best.value = best.value.at_least(a.at_least(b).at_least(c.at_least(d)))
            top = best.value
            fade = exp2((before - top) * gain)
            mass = code.variable((self._mass + start).load(lanes) * fade)
            for key in code.range(0, KEY_BLOCK, 2):
                places = [scores + (key + i) * self.queries for i in (0, 1)]
                degree = 7 if self._shape.kind == "float" else 4
                powers = ((place.load(lanes) - top) * gain for place in places)
                a, b = (rough_exp2(x) if self._shape.paired else exp2(x, degree) for x in powers)
                mass.value += a + b
                if self._shape.paired:
                    (scores + key // 2 * self.queries).store(interleave(*halves(as_bfloat16(a, b))))
                else:
                    places[0].store(a)
                    places[1].store(b)
            for buffer, value in ((self._top, top), (self._mass, mass.value), (self._fade, fade)):
                (buffer + start).store(value)

    def _mask(self, last: Value, rise: int, window: Value) -> None:
        code, lanes = self._code, self._code.lanes
        rises = Value(code, f"<{', '.join(f'i32 {i * rise}' for i in range(lanes))}>", "i32", lanes)
        for key in code.range(0, KEY_BLOCK):
            for start in code.range(0, self.queries, lanes):
                distance = rises + (last + start * rise - key).cast("trunc", "i32")
                seen = distance.is_index_into(window.cast("trunc", "i32"))
                scores = self._scores + key * self.queries + start
                scores.store(scores.load(lanes).where(seen, -float("inf")))

    def add(self, values: Pointer) -> None:
        code, lanes, stride = self._code, self._code.lanes, self._shape.padded
        for feature in code.range(0, self._shape.head_dim, _SIDE):
            sums = self._sums + feature * self.queries
            totals = [
                [
                    code.variable(
                        (sums + (side * self.queries + i)).load(lanes) * (self._fade + i).load(lanes)
                    )
                    for i in range(0, self.queries, lanes)
                ]
                for side in range(_SIDE)
            ]
            self._multiply(totals, KEY_BLOCK // self._per_word, self._scores, values + feature, (1, stride))
            self._store(totals, sums)

    def _store(self, totals: list[list[Variable]], target: Pointer) -> None:
        for index, total in enumerate(total for row in totals for total in row):
            (target + index * self._code.lanes).store(total.value)

    def finish(self, out: Pointer, count: Value) -> None:
        code, shape = self._code, self._shape
        lanes, rows = code.lanes, code.buffer("float", code.lanes**2)
        for query in code.range(0, count, lanes):
            factor = code.floats(1) / (self._mass + query).load(lanes)
            for start, size in code.spans(shape.head_dim):
                sums = [(self._sums + (start + i) * self.queries + query).load(lanes) for i in range(lanes)]
                for i, row in enumerate(transposed([each * factor for each in sums])):
                    (rows + i * lanes).store(row)
                for own in code.range(0, (count - query).at_most(lanes)):
                    target = out + (query + own) * (shape.heads * shape.head_dim) + start
                    write(target, (rows + own * lanes).load(lanes), size)


class _MatrixBlock(_Block):
    """The same, with its products on the matrix unit."""

    def score(self, keys: Pointer) -> None:
        code, words = self._code, self._shape.padded // 2
        for key in code.range(0, KEY_BLOCK, SQUARE):
            for query in code.range(0, self.queries, SQUARE):
                left, right = Words(keys + key * words, words), Words(self._queries + query, self.queries)
                scores = Words(self._scores + key * self.queries + query, self.queries)
                matrix_unit.multiply(code, left, right, words, scores)

    def add(self, values: Pointer) -> None:
        code, pairs = self._code, KEY_BLOCK // 2
        fades = {at: (self._fade + at).load(code.lanes) for at in range(0, self.queries, code.lanes)}
        for feature in code.range(0, self._shape.head_dim):
            for at, fade in fades.items():
                place = self._sums + feature * self.queries + at
                place.store(place.load(code.lanes) * fade)
        for feature in code.range(0, self._shape.padded, SQUARE):
            for query in code.range(0, self.queries, SQUARE):
                left, right = (
                    Words(values + feature * pairs, pairs),
                    Words(self._scores + query, self.queries),
                )
                sums = Words(self._sums + feature * self.queries + query, self.queries)
                matrix_unit.multiply(code, left, right, pairs, sums, adds=True)
