"""Chooses what each step computes: continuous batching, chunked prefill and preemption."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from fastlook._scheduling.pages import ROOT, PagePool


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One request's progress. The scheduler alone writes the fields that have defaults."""

    tokens: list[int]  # what is known so far; an image's rows are negative, and the first names the image
    limit: int  # it ends at this many tokens, the last of which never enters the cache
    # For each launched step whose tokens the host has not seen, oldest first, the guesses that it checks.
    in_flight: list[list[int]] = field(default_factory=list)
    computed: int = 0  # tokens whose keys are written, or will be by launched steps if every guess is right
    drafted: int = 0
    accepted: int = 0
    pages: list[int] = field(default_factory=list)
    table: int = -1  # its row of the page table while it runs
    published: int = 0  # leading pages already offered to the prefix index
    prefix: int = ROOT
    reused: int | None = None  # tokens found in the prefix cache when it was first admitted

    @property
    def length(self) -> int:
        """Once the steps in flight have ended, if every guess is right."""
        return sum(map(len, self.in_flight), len(self.tokens) + len(self.in_flight))


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    cached: int
    rows: int
    samples: bool  # whether its last row yields a token; with a draft, every row does
    draft: tuple[int, ...] = ()  # its last rows


class Scheduler(Generic[S]):
    """Oldest first. Steps run in order on one stream, so pages can be reused while a step is in flight."""

    def __init__(self, pool: PagePool, page_size: int, max_running: int, chunk_rows: int) -> None:
        self.pool = pool
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._page_size = page_size
        self._chunk_rows = chunk_rows
        self._free_tables = list(range(max_running - 1, -1, -1))
        self._running_cap: int | None = None
        self._suspects: set[S] = set()  # those in the last failed step; the cap lasts until they have ended

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def append(self, sequence: S, token: int) -> bool:
        """Records a token that reached the host. True if it was guessed, so the next row's token stands."""
        sequence.tokens.append(token)
        draft = sequence.in_flight[0]
        if draft and draft[0] == token:
            del draft[0]
            sequence.accepted += 1
            return True
        sequence.computed -= len(sequence.in_flight.pop(0))
        return False

    def rewrite(self, sequence: S, tokens: list[int], keep: int) -> None:
        """Replaces the tokens of a sequence with no step in flight. The first `keep` have not changed."""
        same = min(sequence.computed, len(tokens) - 1)
        same = next((at for at in range(keep, same) if sequence.tokens[at] != tokens[at]), same)
        sequence.tokens, sequence.computed = tokens, same
        if same < sequence.published * self._page_size:  # others may share that page, so it cannot be written
            self._preempt(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.table >= 0:
            self._publish(sequence)
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
        self._suspects.discard(sequence)
        if not self._suspects:
            self._running_cap = None

    def schedule(self, drafts: Mapping[S, list[int]] | None = None) -> list[Chunk[S]]:
        """A draft follows the last token of the step in flight, if there is one."""
        chunks: list[Chunk[S]] = []
        budget, preemptions = self._chunk_rows, self.preemptions
        # Not sooner: a page must not be shared within the step that writes it.
        for sequence in self.running:
            self._publish(sequence)
        index = 0
        while budget and (index < len(self.running) or (self.preemptions == preemptions and self._admit())):
            sequence = self.running[index]
            index += 1
            if sequence.length >= sequence.limit:
                continue
            draft = drafts.get(sequence, []) if drafts and sequence.length == sequence.computed + 1 else []
            draft = draft[: min(budget, sequence.limit - sequence.length) - 1]
            if self._make_room(sequence, len(draft)):
                chunks.append(self._advance(sequence, budget, draft))
                budget -= chunks[-1].rows
        return chunks

    def retry(self, failed: list[Chunk[S]]) -> None:
        """After a failed step, starts everything again with fewer at once, until the culprit runs alone.

        Tokens that have not reached the host by now are computed again.
        """
        for sequence in reversed(self.running.copy()):
            self._preempt(sequence)
        for sequence in self.waiting:
            sequence.in_flight.clear()
        self.pool.forget_prefixes()
        self._suspects = {chunk.sequence for chunk in failed}.intersection(self.waiting)
        self._running_cap = len(self._suspects) // 2 or None

    def _pages_short(self, sequence: S, guesses: int = 0) -> int:
        return -(-(sequence.length + guesses) // self._page_size) - len(sequence.pages)

    def _admit(self) -> bool:
        if not self.waiting or not self._free_tables or len(self.running) == self._running_cap:
            return False
        sequence = self.waiting[0]
        self._share_prefix(sequence)
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if not self.pool.can_supply(self._pages_short(sequence) + len(self.running)):
            self._drop_pages(sequence)
            return False
        if sequence.reused is None:
            sequence.reused = sequence.computed
        sequence.table = self._free_tables.pop()
        self.running.append(self.waiting.popleft())
        return True

    def _share_prefix(self, sequence: S) -> None:
        size = self._page_size
        tokens = islice(sequence.tokens, len(sequence.tokens) - 1)  # the last must be computed
        sequence.pages, sequence.prefix = self.pool.share(zip(*[tokens] * size, strict=False))
        sequence.published = len(sequence.pages)
        sequence.computed = len(sequence.pages) * size

    def _publish(self, sequence: S) -> None:
        size = self._page_size
        while sequence.published < min(sequence.computed, len(sequence.tokens)) // size:
            start = sequence.published * size
            page = sequence.pages[sequence.published]
            sequence.prefix = self.pool.publish(sequence.prefix, sequence.tokens[start : start + size], page)
            sequence.published += 1

    def _make_room(self, sequence: S, guesses: int) -> bool:
        """Gives a sequence the pages that it lacks, preempting the youngest, which may be itself."""
        short = max(self._pages_short(sequence, guesses), 0)  # a rejected draft leaves pages over
        while short and not self.pool.can_supply(short):
            youngest = self.running[-1]
            self._preempt(youngest)
            if youngest is sequence:
                return False
        sequence.pages.extend(self.pool.take() for _ in range(short))
        return True

    def _advance(self, sequence: S, budget: int, draft: list[int]) -> Chunk[S]:
        behind = sequence.length + len(draft) - sequence.computed
        chunk = Chunk(sequence, sequence.computed, min(behind, budget), behind <= budget, tuple(draft))
        sequence.drafted += len(draft)
        sequence.computed += chunk.rows
        if chunk.samples:
            sequence.in_flight.append(draft)
        return chunk

    def _preempt(self, sequence: S) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._free_tables.append(sequence.table)
        sequence.table = -1
        self._drop_pages(sequence)

    def _drop_pages(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.in_flight = [], [[] for _ in sequence.in_flight]
        sequence.computed = sequence.published = 0
        sequence.prefix = ROOT
