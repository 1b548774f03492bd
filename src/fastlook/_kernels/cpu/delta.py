"""A gated delta net over one run of a sequence, a page at a time. Key heads do not depend on each other."""

from dataclasses import dataclass
from functools import reduce

from fastlook._kernels.cpu.arithmetic import LOG2_E, exp2, fold, inverse_rms, read, write
from fastlook._kernels.cpu.code import Code, Variable
from fastlook._kernels.cpu.rowwise import activated
from fastlook._kernels.cpu.values import Pointer, Value

_TAPS = 4
_PREFETCH_ROWS = 8  # of a state


@dataclass(frozen=True)
class DeltaRun:
    kind: str
    key_heads: int
    heads: int
    dim: int
    eps: float
    page_size: int
    record: tuple[int, ...]  # the sizes of the parts of a token's log

    def write(self, code: Code) -> None:
        x, gates, out = (code.pointer(name, self.kind) for name in ("x", "gates", "out"))
        parameters, cache = code.pointer("parameters", "float"), code.pointer("cache", "float")
        pages = code.pointer("pages", "i32")
        x_stride, gate_stride, page_stride = map(code.integer, ("x_stride", "gate_stride", "page_stride"))
        cached, count = code.integer("cached"), code.integer("count")
        size, state = self.page_size, self.heads * self.dim**2

        def page_of(position: Value) -> Pointer:
            return cache + pages[position // size].cast("sext", "i64") * page_stride

        def log_of(position: Value) -> Pointer:
            return page_of(position) + state + position % size * sum(self.record)

        for task in code.tasks(code.index(self.key_heads)):
            head, end = _KeyHead(self, code, task, parameters), cached + count
            for position in code.range((cached - (_TAPS - 1)).at_least(0), cached):
                head.remember(log_of(position), position)
            for first in code.range(cached // size * size, end, size):
                start, stop = first.at_least(cached), end.at_most(first + size)
                for position in code.range(start, stop):
                    row = position - cached
                    head.convolve(x + row * x_stride, log_of(position), position)
                    head.open_gates(gates + row * gate_stride, log_of(position), position % size)
                before = page_of((first - 1).at_least(0))
                head.scan(before, first > 0, page_of(first), log_of(first), start - first, stop - first)
                for position in code.range(start, stop):
                    row = position - cached
                    head.answer(position % size, x + row * x_stride, out + row * (self.heads * self.dim))


class _KeyHead:
    """A key head with its value heads. Its own channels are the query's, the key's, then the values'."""

    def __init__(self, shape: DeltaRun, code: Code, index: Value, parameters: Pointer) -> None:
        self._shape, self._code, self._index = shape, code, index
        self._group = shape.heads // shape.key_heads
        self._width = (2 + self._group) * shape.dim
        self._taps, self._norm = parameters, parameters + _TAPS * shape.record[0]
        self._inputs = code.buffer("float", _TAPS * self._width)  # the last few, in a ring
        self._mixed = code.buffer("float", shape.page_size * self._width)  # answers replace the values
        self._betas = code.buffer("float", shape.page_size * self._group)
        for start in code.range(0, _TAPS * self._width, code.lanes):
            (self._inputs + start).store(code.floats(0))

    def _channel(self, own: Value) -> Value:
        dim, keys = self._shape.dim, self._shape.record[1]
        of_values = self._index * (self._group * dim) + own + (2 * keys - 2 * dim)
        return (own // dim * keys + self._index * dim + own % dim).where(own < 2 * dim, of_values)

    def _input(self, position: Value, own: Value) -> Pointer:
        return self._inputs + position % _TAPS * self._width + own

    def remember(self, log: Pointer, position: Value) -> None:
        for own in self._code.range(0, self._width, self._code.lanes):
            self._input(position, own).store((log + self._channel(own)).load(self._code.lanes))

    def convolve(self, x: Pointer, log: Pointer, position: Value) -> None:
        code, lanes, dim = self._code, self._code.lanes, self._shape.dim
        mixed = self._mixed + position % self._shape.page_size * self._width
        for own in code.range(0, self._width, lanes):
            channel = self._channel(own)
            value, taps = read(x + channel, lanes, lanes), (self._taps + channel * _TAPS).load(_TAPS * lanes)
            (log + channel).store(value)
            self._input(position, own).store(value)
            total = code.floats(0)
            for tap in range(_TAPS):
                seen = self._input(position + (tap + 1), own).load(lanes)
                total = seen.fma(taps.pick(range(tap, taps.lanes, _TAPS)), total)
            (mixed + own).store(activated(total, "silu"))
        key = log + self._shape.record[0] + self._index * dim
        for source, target, gain in (mixed, mixed, 1 / dim), (mixed + dim, key, dim**-0.5):
            factor = inverse_rms(code, source, dim, 1e-6 / dim) * gain
            for start in code.range(0, dim, lanes):
                (target + start).store((source + start).load(lanes) * factor)

    def open_gates(self, gates: Pointer, log: Pointer, token: Value) -> None:
        code, shape = self._code, self._shape
        rates = self._norm + shape.dim
        for own in code.range(0, self._group):
            head = self._index * self._group + own
            b, a = (read(gates + head + offset, 1, 1) for offset in (0, shape.heads))
            one = code.floats(1).pick([0])
            (self._betas + token * self._group + own).store(one / (exp2(b * -LOG2_E) + 1))
            rate = rates[head] * _softplus(a + rates[head + shape.heads])
            (log + sum(shape.record[:3]) + head).store(exp2(rate * LOG2_E))

    def scan(
        self, before: Pointer, is_later: Value, after: Pointer, log: Pointer, start: Value, stop: Value
    ) -> None:
        """Replays the page's log up to `start`, and goes on. Each row of a state depends on no other."""
        code, shape, dim = self._code, self._shape, self._shape.dim
        offsets = range(0, dim, code.lanes)

        def dot(state: list[Variable], vector: Pointer) -> Value:
            terms = [
                part.value * (vector + at).load(code.lanes) for at, part in zip(offsets, state, strict=True)
            ]
            while len(terms) > 1:  # in pairs, so that the additions overlap
                terms = [*terms[2:], terms[0] + terms[1]]
            return fold(terms[0])

        keys, updates, decays = (log + sum(shape.record[:part]) for part in (1, 2, 3))
        for own in code.range(0, self._group * dim):
            row, state = self._index * (self._group * dim) + own, []
            for at in offsets:
                (before + (row + _PREFETCH_ROWS) * dim + at).prefetch()
                state.append(code.variable((before + row * dim + at).load(code.lanes).where(is_later, 0)))
            for token in code.range(0, stop):
                record, mixed = token * sum(shape.record), self._mixed + token * self._width
                key, decay = keys + record + self._index * dim, decays[record + row // dim]
                with code.when(token + 1 > start):
                    unknown = mixed[own + 2 * dim] - decay * dot(state, key)
                    (updates + record + row).store(self._betas[token * self._group + own // dim] * unknown)
                update = updates[record + row]
                for at, part in zip(offsets, state, strict=True):
                    part.value = (key + at).load(code.lanes).fma(update, part.value * decay)
                with code.when(token + 1 > start):
                    (mixed + own + 2 * dim).store(dot(state, mixed))
            with code.when(stop > shape.page_size - 1):
                for at, part in zip(offsets, state, strict=True):
                    (after + row * dim + at).store(part.value)

    def answer(self, token: Value, x: Pointer, out: Pointer) -> None:
        code, lanes, dim = self._code, self._code.lanes, self._shape.dim
        for own in code.range(0, self._group):
            answers = self._mixed + token * self._width + (own + 2) * dim
            factor, first = (
                inverse_rms(code, answers, dim, self._shape.eps),
                (self._index * self._group + own) * dim,
            )
            for start in code.range(0, dim, lanes):
                gate = activated(read(x + self._shape.record[0] + first + start, lanes, lanes), "silu")
                normed = (answers + start).load(lanes) * factor * (self._norm + start).load(lanes)
                write(out + first + start, normed * gate, lanes)


def _softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)), the logarithm by the series of 2 atanh."""
    small = exp2(x.at_most(x * -1) * LOG2_E)
    ratio = small / (small + 2)
    square = ratio * ratio
    series = reduce(lambda total, n: total.fma(square, 2 / n), range(13, 0, -2), square * 0 + 2 / 15)
    return series.fma(ratio, x.at_least(0))
