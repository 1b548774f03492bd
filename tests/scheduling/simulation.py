"""The scheduler over a simulated KV store, driven in the engine's order."""

from dataclasses import dataclass

from fastlook._scheduling.pages import PagePool
from fastlook._scheduling.scheduler import Scheduler, Sequence

PAGE = 2


def next_token(tokens):
    """The simulated model. Two tokens are few enough that answers often continue each other's prompts."""
    return hash(tuple(tokens)) >> 7 & 1


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    expected: list[int]  # the prompt, and the answer that it gets alone
    finished: bool = False


class Simulation:
    """A slot of the store holds every token up to its own, as a real key depends on them all."""

    def __init__(self, first_pages, max_pages, max_running, chunk_rows, runs_ahead):
        self.max_pages, self.max_running, self.chunk_rows = max_pages, max_running, chunk_rows
        self.runs_ahead = runs_ahead
        self.pool = PagePool(first_pages, self._grow)
        self.scheduler = Scheduler(self.pool, PAGE, max_running, chunk_rows)
        self.store = {}
        self.live = []
        self.in_flight = []

    def _grow(self, wanted):
        return min(max(wanted, self.pool.size + 2), self.max_pages)

    def add(self, prompt, max_tokens):
        expected = list(prompt)
        for _ in range(max_tokens):
            expected.append(next_token(expected))
        request = Request(tokens=list(prompt), limit=len(expected), expected=expected)
        self.live.append(request)
        self.scheduler.add(request)
        return request

    def end(self, request):
        request.finished = True
        self.scheduler.remove(request)
        self.live.remove(request)

    def turn(self, fails=False):
        chunks = self.scheduler.schedule()
        assert chunks or self.in_flight or not self.live, "stalled"
        assert sum(chunk.rows for chunk in chunks) <= self.chunk_rows
        sampled = self._forward(chunks, fails)
        self._deliver()
        if fails and chunks:
            self.scheduler.retry(chunks)
        else:
            self.in_flight = sampled
        if not self.runs_ahead:
            self._deliver()
        return chunks

    def _forward(self, chunks, fails):
        """Reads come before writes, so that a page shared within the step that writes it is caught."""
        unseen, writes, sampled = dict(self.in_flight), {}, []
        for request, cached, rows, samples, _ in chunks:
            assert rows > 0
            tokens = request.tokens + ([unseen[request]] if request in unseen else [])
            assert cached + rows <= len(tokens) and samples == (cached + rows == len(tokens))
            for place in range(cached + rows):
                slot, key = (request.pages[place // PAGE], place % PAGE), tuple(tokens[: place + 1])
                if place < cached:
                    assert self.store.get(slot) == key, "read a key that is not its own"
                else:
                    assert slot not in writes and self.pool._holders[slot[0]] == 1, "wrote to a shared page"
                    writes[slot] = "garbage" if fails else key
            if samples:
                sampled.append((request, next_token(tokens)))
        self.store |= writes
        return sampled

    def _deliver(self):
        arrived, self.in_flight = self.in_flight, []
        for request, token in arrived:
            if not request.finished:
                self.scheduler.append(request, token)
                assert request.tokens == request.expected[: len(request.tokens)]
                if len(request.tokens) == request.limit:
                    self.end(request)

    def drain(self):
        """Every turn or two must bring the oldest request a row nearer to its end."""
        for _ in range(2 * sum(request.limit for request in self.live) + 2):
            self.turn()
            self.check()
            if not self.live:
                break
        assert not self.live, "starved"
        assert self.pool.held == 0

    def check(self):
        pool, scheduler = self.pool, self.scheduler
        assert [*scheduler.running, *scheduler.waiting] == self.live, "lost, doubled or overtaken"
        assert not any(request.pages for request in scheduler.waiting)
        held = [page for request in scheduler.running for page in request.pages]
        assert pool._holders == {page: held.count(page) for page in held}
        assert sorted([*pool._free, *pool._idle, *pool._holders]) == list(range(1, pool.size))
        assert {cached.page: key for key, cached in pool._index.items()} == pool._keys
        assert pool._idle.keys() == pool._keys.keys() - pool._holders.keys()
        tables = [request.table for request in scheduler.running] + scheduler._free_tables
        assert sorted(tables) == list(range(self.max_running))
