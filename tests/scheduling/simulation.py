"""The scheduler over a simulated KV store, driven in the engine's order."""

from dataclasses import dataclass
from typing import NamedTuple

from fastlook._scheduling.pages import PagePool
from fastlook._scheduling.scheduler import Progress, Scheduler

PAGE = 2
ENCODER_BUDGET = 4


class Item(NamedTuple):
    """A media item whose rows hold ordinary tokens."""

    start: int
    stop: int
    key: tuple
    cost: int


def next_token(tokens):
    """The simulated model. Two tokens are few enough that answers often continue each other's prompts."""
    return hash(tuple(tokens)) >> 7 & 1


@dataclass(eq=False, kw_only=True)
class Request(Progress):
    expected: list[int]  # the prompt, and the answer that it gets alone
    finished: bool = False


class Simulation:
    """A slot of the store holds every token up to its own, as a real key depends on them all."""

    def __init__(
        self,
        first_pages,
        max_pages,
        max_running,
        chunk_rows,
        runs_ahead,
        windows=(None,),
        spare=False,
        two_way=False,
        mixed_rows=None,
    ):
        self.max_pages, self.max_running, self.chunk_rows = max_pages, max_running, chunk_rows
        self.runs_ahead, self.spare, self.first_pages = runs_ahead, spare, first_pages
        self.two_way = two_way
        reaches = [(PAGE + 1, True) if each == "recurrent" else (each, False) for each in windows]
        self.pools = [PagePool(at, first_pages, self._grow, *reach) for at, reach in enumerate(reaches)]
        self.scheduler = Scheduler(self.pools, PAGE, max_running, chunk_rows, mixed_rows=mixed_rows)
        self.store = {}
        self.live = []
        self.in_flight = []
        self.encoded = []  # the items of each turn

    def _grow(self, group, wanted, needed):
        size = self.pools[group].size
        return min(max(wanted, size + 2), self.max_pages) if needed or self.spare else size

    def clear_caches(self):
        self.scheduler.forget_prefixes([self.first_pages] * len(self.pools))
        self.store = {slot: key for slot, key in self.store.items() if slot[1] < self.pools[slot[0]].size}

    def add(self, prompt, max_tokens, media=()):
        """`media` are the start, stop and cost of each item."""
        items = tuple(Item(start, stop, (start, *prompt[start:stop]), cost) for start, stop, cost in media)
        expected = list(prompt)
        for _ in range(max_tokens):
            expected.append(next_token(expected))
        request = Request(tokens=list(prompt), limit=len(expected), expected=expected, media=items)
        request.prompt_length = len(prompt)
        request.two_way = tuple(slice(item.start, item.stop) for item in items if self.two_way)
        self.live.append(request)
        self.scheduler.add(request)
        return request

    def end(self, request):
        request.finished = True
        self.scheduler.remove(request)
        self.live.remove(request)

    def turn(self, fails=False):
        wanted = self.scheduler.schedule_media(ENCODER_BUDGET)
        assert len(wanted) < 2 or sum(item.cost for _, item in wanted) <= ENCODER_BUDGET
        self.encoded.append([item for _, item in wanted])
        for request, item in wanted:
            request.features[item.key] = True
        chunks = self.scheduler.schedule()
        assert chunks or wanted or self.in_flight or not self.live, "stalled"
        assert sum(chunk.rows for chunk in chunks) <= self.chunk_rows + 2 * self.two_way
        for group, source, target in self.scheduler.take_copies():
            self.store |= {(group, target, at): self.store.get((group, source, at)) for at in range(PAGE)}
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
            assert rows > 0 and not any(span.start < cached + rows < span.stop for span in request.two_way)
            tokens = request.tokens + ([unseen[request]] if request in unseen else [])
            assert cached + rows <= len(tokens) and samples == (cached + rows == len(tokens))
            assert all(
                item.key in request.features
                for item in request.media
                if item.start < cached + rows and cached < item.stop
            )
            request.features = {
                item.key: True
                for item in request.media
                if item.stop > cached + rows and item.key in request.features
            }
            for group, (pool, pages) in enumerate(zip(self.pools, request.pages, strict=True)):
                for place in range(max(cached + 1 - pool.window, 0) if pool.window else 0, cached + rows):
                    slot, key = (
                        (group, pages[place // PAGE], place % PAGE),
                        (request.adapter, *tokens[: place + 1]),
                    )
                    if place < cached:
                        assert self.store.get(slot) == key, "read a key that is not its own"
                    elif slot[1] or not pool.sparse:  # a state passes through the pages that nobody will read
                        assert slot not in writes and pool._holders.get(slot[1]) == 1, (
                            "wrote to a shared page"
                        )
                        writes[slot] = "garbage" if fails else key
            if samples:
                sampled.append((request, next_token(tokens)))
        self.store |= writes
        return sampled

    def _deliver(self):
        arrived, self.in_flight = self.in_flight, []
        for request, token in arrived:
            if not request.finished:
                assert self.scheduler.settle(request, 0) == 1
                request.tokens.append(token)
                assert request.tokens == request.expected[: len(request.tokens)]
                if len(request.tokens) == request.limit:
                    self.end(request)

    def drain(self):
        """Every few turns must bring the oldest request a row nearer to its end."""
        for _ in range(3 * sum(request.limit for request in self.live) + 2):
            self.turn()
            self.check()
            if not self.live:
                break
        assert not self.live, "starved"
        assert not any(pool.held for pool in self.pools)

    def check(self):
        scheduler = self.scheduler
        assert [*scheduler.running, *scheduler.waiting] == self.live, "lost, doubled or overtaken"
        assert not any(request.pages for request in scheduler.waiting)
        for group, pool in enumerate(self.pools):
            by_request = [list(filter(None, request.pages[group])) for request in scheduler.running]
            held = [page for pages in by_request for page in pages]
            assert pool._holders == {page: held.count(page) for page in held}
            assert sorted([*pool._free, *pool._idle, *pool._holders]) == list(range(1, pool.size))
            assert all(prefix.pages[group] == page for page, prefix in pool._prefixes.items())
            assert pool._idle.keys() == pool._prefixes.keys() - pool._holders.keys()
            assert not pool.window or all(
                len(pages) <= (pool.window + max(self.chunk_rows, 3 * self.two_way)) // PAGE + 3
                for pages in by_request
            )
        prefixes = [child for root in scheduler._roots.values() for child in root.children.values()]
        for prefix in prefixes:
            assert prefix.pages or prefix.children, "a dead end stays in the tree"
            assert all(self.pools[group]._prefixes[page] is prefix for group, page in prefix.pages.items())
            prefixes += prefix.children.values()
        tables = [request.table for request in scheduler.running] + scheduler._free_tables
        assert sorted(tables) == list(range(self.max_running))
