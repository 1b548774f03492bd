"""Many rows times a matrix on the matrix unit, in bfloat16.

A task repacks a band of the matrix that stays in its core's cache, and runs its rows past that.
"""

from dataclasses import dataclass

from fastlook._kernels.cpu import matrix_unit
from fastlook._kernels.cpu.arithmetic import as_bfloat16, halves, read, round_up, transposed
from fastlook._kernels.cpu.code import Code
from fastlook._kernels.cpu.matrix import Layout, MatrixReader
from fastlook._kernels.cpu.matrix_unit import SIDE, SQUARE, Words
from fastlook._kernels.cpu.values import Pointer, Value

MOST_COLUMNS = 4096  # beyond this a band is so narrow that reading the rows takes longer than the product
_BAND_BYTES = 1 << 20  # half of the second cache
_TASKS_PER_THREAD = 3
_FEWEST_ROWS = 512  # that are worth repacking a band once more


@dataclass(frozen=True)
class BlockMatmul:
    """x has at least SQUARE rows, and its columns are padded with zeros to a multiple of SQUARE."""

    layout: Layout
    biased: bool
    adds: bool  # to what `out` holds

    @property
    def _words(self) -> int:
        return round_up(self.layout.columns, SQUARE) // 2

    def write(self, code: Code) -> None:
        matrix, words, features = MatrixReader(code, self.layout), self._words, self.layout.rows
        bias, x = code.pointer("bias", "i16"), code.pointer("x", "float")
        rows, out = code.integer("rows"), code.pointer("out", "i16")
        panels = -(-features // SQUARE)  # a panel is [words, SQUARE]
        fewest_bands = min(round_up(-(-panels // (_BAND_BYTES // (4 * words * SQUARE))), 2), panels)
        share = -(-SQUARE // (panels // fewest_bands))  # of the next block's rows, which each panel fetches

        def split() -> tuple[Value, Value]:
            """Into how many parts of the rows, and bands of the matrix."""
            wanted = (code.threads * _TASKS_PER_THREAD + (fewest_bands - 1)) // fewest_bands
            parts = wanted.at_most(rows // _FEWEST_ROWS).at_least(1)
            across = (code.threads + parts - 1) // parts
            return parts, ((across + (fewest_bands - 1)) // across * across).at_most(panels)

        for task in code.tasks(Value.__mul__(*split())):
            (parts, bands), blocks = split(), (rows + (SQUARE - 1)) // SQUARE
            band = code.buffer("float", -(-panels // fewest_bands) * words * SQUARE)
            sums = code.buffer("float", SQUARE**2)
            first, end = (each * panels // bands for each in (task % bands, task % bands + 1))
            for panel in code.range(first, end):
                self._pack(code, matrix, panel * SQUARE, band + (panel - first) * (words * SQUARE))
            with matrix_unit.configured(code):
                for block in code.range(
                    task // bands * blocks // parts, (task // bands + 1) * blocks // parts
                ):
                    top = (block * SQUARE).at_most(rows - SQUARE)  # the last block overlaps the one before
                    for panel in code.range(first, end):
                        left = Words(x + top * words, words)
                        right = Words(band + (panel - first) * (words * SQUARE), SQUARE)
                        later = x + (top + SQUARE + (panel - first) * share) * words
                        target, column = out + top * features, panel * SQUARE
                        for row in code.range(0, SQUARE):
                            (target + row * features + column).prefetch()
                        matrix_unit.multiply(
                            code, left, right, words, Words(sums, SQUARE), fetch=(later, share)
                        )
                        self._finish(code, sums, bias, target, block * SQUARE - top, column)

    def _pack(self, code: Code, matrix: MatrixReader, first: Value, panel: Pointer) -> None:
        layout, square = self.layout, code.buffer("float", SIDE**2)
        for half in code.range(0, SQUARE, SIDE):
            for column, count in code.spans(layout.columns, SQUARE):
                for i in code.range(0, SIDE):
                    feature = (first + half + i).at_most(layout.rows - 1)
                    if layout.format == "i16":
                        place = matrix.at(matrix.row(feature), column)
                        (place + SIDE * layout.bytes_in(layout.columns)).prefetch()
                        stored = place.view("i16").load(count)
                    else:
                        stored = as_bfloat16(*halves(matrix.weights(feature, column, count))).resized(count)
                    (square + i * SIDE).store(stored.resized(SQUARE))
                for j, row in enumerate(transposed([(square + j * SIDE).load(SIDE) for j in range(SIDE)])):
                    (panel + (column // 2 + j) * SQUARE + half).store(row)

    def _finish(
        self, code: Code, sums: Pointer, bias: Pointer, out: Pointer, first: Value, column: Value
    ) -> None:
        features = self.layout.rows
        cases = {SQUARE: column + (SQUARE - 1) < features, features % SQUARE: column + SQUARE > features}
        for count in filter(None, cases):
            with code.when(cases[count]):
                biases = read(bias + column, count, SQUARE) if self.biased else None
                for row in code.range(first, SQUARE):
                    value, target = (sums + row * SQUARE).load(SQUARE), out + row * features + column
                    value = value + biases if biases else value
                    value = value + read(target, count, SQUARE) if self.adds else value
                    target.store(as_bfloat16(*halves(value)).resized(count))
