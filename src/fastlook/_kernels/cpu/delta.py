"""A gated delta net's state through the tokens of one page. Each row of a state depends on no other."""

from dataclasses import dataclass

from fastlook._kernels.cpu.arithmetic import fold
from fastlook._kernels.cpu.code import Code, Variable
from fastlook._kernels.cpu.values import Pointer, Value

_ROWS_PER_TASK = 16


@dataclass(frozen=True)
class DeltaScan:
    key_heads: int
    heads: int
    dim: int
    page_size: int
    record: tuple[int, ...]  # the sizes of the parts of a token's log

    def write(self, code: Code) -> None:
        names = ("before", "after", "log", "queries", "values", "betas")
        before, after, log, queries, values, betas = (code.pointer(name, "float") for name in names)
        start, stop = code.integer("start"), code.integer("stop")
        dim, offsets = self.dim, range(0, self.dim, code.lanes)

        def dot(state: list[Variable], vector: Pointer) -> Value:
            terms = [
                part.value * (vector + at).load(code.lanes) for at, part in zip(offsets, state, strict=True)
            ]
            while len(terms) > 1:  # in pairs, so that the additions overlap
                terms = [*terms[2:], terms[0] + terms[1]]
            return fold(terms[0])

        for task in code.tasks(code.index(self.heads * dim // _ROWS_PER_TASK)):
            keys, updates, decays = (log + sum(self.record[:part]) for part in (1, 2, 3))
            for row in code.range(task * _ROWS_PER_TASK, (task + 1) * _ROWS_PER_TASK):
                head, key_start = row // dim, row // (dim * self.heads // self.key_heads) * dim
                state = [code.variable((before + row * dim + at).load(code.lanes)) for at in offsets]
                for token in code.range(0, stop):
                    record, new = token * sum(self.record), token - start
                    key, decay, own = (
                        keys + record + key_start,
                        decays[record + head],
                        new * (self.heads * dim) + row,
                    )
                    with code.when(token + 1 > start):
                        unknown = values[own] - decay * dot(state, key)
                        (updates + record + row).store(betas[new * self.heads + head] * unknown)
                    update = updates[record + row]
                    for at, part in zip(offsets, state, strict=True):
                        part.value = (key + at).load(code.lanes).fma(update, part.value * decay)
                    with code.when(token + 1 > start):
                        (values + own).store(dot(state, queries + new * (self.key_heads * dim) + key_start))
                with code.when(stop > self.page_size - 1):
                    for at, part in zip(offsets, state, strict=True):
                        (after + row * dim + at).store(part.value)
