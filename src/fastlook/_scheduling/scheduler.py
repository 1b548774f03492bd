"""Chooses what each step encodes and computes: continuous batching, chunked prefill and preemption."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from fastlook._scheduling.pages import PagePool, Prefix

_LOOKAHEAD = 16  # waiting sequences whose media may be encoded before their turn
_OPENING_TOKENS = 8  # a template may open the answer with so many, and leave them out of the next turn
_MOST_MEDIA_SNAPSHOTS = 3
PageCopy = tuple[int, int, int]  # a pool, a page of it, and the page that must become its copy


@dataclass(eq=False, kw_only=True)
class Progress:
    """A sequence as the scheduler sees it. It alone writes the fields from `in_flight` on."""

    tokens: list[int]  # what is known so far; a media item's rows are negative, and the first names it
    limit: int  # it ends at this many tokens, the last of which never enters the cache
    media: tuple[Any, ...] = ()  # `MediaItem`s, in order
    features: dict[bytes, Any] = field(
        default_factory=dict
    )  # by key, of items that its prefill has not passed
    cuts: tuple[int, ...] = ()  # places that no chunk may cross
    two_way: tuple[slice, ...] = ()  # rows that see one another, so that no chunk may end among them
    shares_prefix: bool = True
    prompt_length: int = 0
    follows: "Progress | None" = None  # one with the same prompt, whose prefill it waits for
    adapter: int = 0  # each has its own prefixes
    # A branch goes on from its trunk's end. It waits for the trunk's pages, and copies the unfilled one.
    trunk: "Progress | None" = None
    is_awaited: bool = False  # by branches; the scheduler clears it
    # For each launched step whose tokens the host has not seen, oldest first, the draft that it verifies.
    in_flight: list[list[int]] = field(default_factory=list)
    computed: int = 0  # tokens that are cached, or will be by launched steps if every draft is accepted
    drafted: int = 0
    accepted: int = 0
    pages: list[list[int]] = field(default_factory=list)  # by pool; 0 for those that nobody will read
    table: int = -1  # its row of the page tables while it runs
    published: int = 0  # leading pages already offered to the prefix tree
    prefix: Prefix = field(default_factory=Prefix)  # the node of those
    reused: int | None = None  # tokens found in the prefix cache when it was first admitted

    @property
    def length(self) -> int:
        """Once the steps in flight have ended, if every draft is accepted."""
        return sum(map(len, self.in_flight), len(self.tokens) + len(self.in_flight))

    @property
    def reusable(self) -> int:
        """The most tokens that may come from the prefix cache. The last must run."""
        return (len(self.tokens) - 1) * self.shares_prefix

    @property
    def awaits_trunk(self) -> bool:
        return self.trunk is not None and self.trunk.is_awaited


S = TypeVar("S", bound=Progress)


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    cached: int
    rows: int
    samples: bool  # whether its last row yields a token; with a draft, every row does
    draft: tuple[int, ...] = ()  # its last rows


class Scheduler(Generic[S]):
    """Oldest first. Steps run in order on one stream, so pages can be reused while a step is in flight."""

    def __init__(
        self,
        pools: list[PagePool],
        page_size: int,
        max_running: int,
        chunk_rows: int,
        lookahead: int = 0,
        mixed_rows: int | None = None,
    ) -> None:
        self.pools = pools
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions, self.admits = 0, True
        self._roots = defaultdict[int, Prefix](Prefix)  # by adapter
        self._copies: list[PageCopy] = []
        self._page_size = page_size
        self._chunk_rows = chunk_rows
        self._mixed_rows = mixed_rows  # fewer, while answers are being written
        self._lookahead = lookahead  # places that a draft head writes past a step's rows
        self._free_tables = list(range(max_running - 1, -1, -1))
        self._running_cap: int | None = None
        self._suspects: set[S] = set()  # those in the last failed step; the cap lasts until they have ended

    @property
    def is_decoding(self) -> bool:
        return any(each.computed >= each.prompt_length for each in self.running)

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def settle(self, sequence: S, accepted: int) -> int:
        """Ends its oldest step in flight. Returns how many of the step's tokens stand, to be appended."""
        draft = sequence.in_flight.pop(0)
        accepted = min(accepted, len(draft))  # preemption drops a draft
        sequence.accepted += accepted
        sequence.computed -= len(draft) - accepted
        return accepted + 1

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
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                if pool.sparse and sequence.published:  # a snapshot at the answer's end
                    pool.publish(sequence.prefix, pages[sequence.published - 1])
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.is_awaited = False
        self._suspects.discard(sequence)
        if not self._suspects:
            self._running_cap = None

    def schedule_media(self, budget: int) -> list[tuple[S, Any]]:
        """The items that the next chunks lack: as many as `budget` pays for, and at least one."""
        chosen: list[tuple[S, Any]] = []
        spent = ahead = 0  # the second bounds the features that wait for their turn
        next_up = islice((each for each in self.waiting if not each.awaits_trunk), _LOOKAHEAD)
        for sequence in (*self.running, *next_up):
            if not sequence.media or sequence.computed >= sequence.media[-1].stop:
                continue
            is_waiting = sequence.table < 0
            start = self._find_hit(sequence)[2] if is_waiting else sequence.computed
            for item in self._media_from(sequence, start):
                if item.key in sequence.features:
                    ahead += is_waiting * item.cost
                    continue
                spent += item.cost
                if chosen and spent > budget:
                    return chosen
                chosen.append((sequence, item))
            if ahead >= budget:
                break
        return chosen

    def schedule(self, drafts: Mapping[S, list[int]] | None = None) -> list[Chunk[S]]:
        """A draft follows the last token of the step in flight, if there is one."""
        chunks: list[Chunk[S]] = []
        budget = whole = self._mixed_rows if self._mixed_rows and self.is_decoding else self._chunk_rows
        preemptions = self.preemptions
        # Not sooner: a page must not be shared within the step that writes it.
        for sequence in self.running:
            self._publish(sequence)
        index = 0
        while budget > 0 and (
            index < len(self.running) or (self.preemptions == preemptions and self._admit())
        ):
            sequence = self.running[index]
            index += 1
            length = sequence.length
            if length >= sequence.limit or not self._is_encoded(sequence, sequence.computed):
                continue
            is_one_row = length == sequence.computed + 1 and not (drafts or self._lookahead)
            if is_one_row and length % self._page_size > 1:  # the usual case, which needs no new page
                chunks.append(self._advance(sequence, length, []))
                budget -= 1
                continue
            most = max(budget - (len(self.running) - index), 1)  # younger answers keep a row each
            draft = drafts.get(sequence, []) if drafts and sequence.length == sequence.computed + 1 else []
            draft = draft[: min(most, sequence.limit - sequence.length) - 1]
            cuts = (cut for cut in sequence.cuts if cut > sequence.computed)
            end = min(sequence.length + len(draft), sequence.computed + most, *cuts)
            if span := next((span for span in sequence.two_way if span.start < end < span.stop), None):
                overdraws = span.start <= sequence.computed and 2 * budget > whole
                end = span.stop if overdraws else span.start
            if end > sequence.computed and self._make_room(sequence, end, len(draft)):
                chunks.append(self._advance(sequence, end, draft))
                budget -= chunks[-1].rows
        return chunks

    def take_copies(self) -> list[PageCopy]:
        """Those that must be made before the step that was just scheduled."""
        copies, self._copies = self._copies, []
        return copies

    def forget_prefixes(self, sizes: list[int] | None = None) -> None:
        """Also shrinks the pools toward `sizes`."""
        for root in self._roots.values():
            root.children.clear()
        for pool in self.pools:
            pool.reset(sizes[pool.group] if sizes else pool.size)

    def retry(self, failed: list[Chunk[S]]) -> None:
        """After a failed step, starts everything again with fewer at once, until the culprit runs alone.

        Tokens that have not reached the host by now are computed again.
        """
        for sequence in reversed(self.running.copy()):
            self._preempt(sequence)
        for sequence in self.waiting:
            sequence.in_flight.clear()
        self.forget_prefixes()
        self._suspects = {chunk.sequence for chunk in failed}.intersection(self.waiting)
        self._running_cap = len(self._suspects) // 2 or None

    def _media_from(self, sequence: S, start: int) -> list[Any]:
        if not sequence.media or start >= sequence.media[-1].stop:  # a clip has hundreds of items
            return []
        return [
            item for item in sequence.media if start < item.stop and item.start < start + self._chunk_rows
        ]

    def _is_encoded(self, sequence: S, start: int) -> bool:
        return all(item.key in sequence.features for item in self._media_from(sequence, start))

    def _first_page(self, pool: PagePool, pages: int) -> int:
        """The first that is still read once so many are full."""
        return max(pages * self._page_size + 1 - pool.window, 0) // self._page_size if pool.window else 0

    def _find_prefix(self, sequence: S) -> list[Prefix]:
        """The longest one after which every pool has what the next row reads."""
        tokens = islice(sequence.tokens, sequence.reusable)
        found, prefix = [], self._roots[sequence.adapter]
        for page in zip(*[tokens] * self._page_size, strict=False):
            if page not in prefix.children:
                break
            found.append(prefix := prefix.children[page])
        while gaps := [
            at
            for pool in self.pools
            for at in range(self._first_page(pool, len(found)), len(found))
            if pool.group not in found[at].pages
        ] or [  # such a picture's later rows may need keys that have left the window
            span.start // self._page_size
            for span in sequence.two_way
            if span.start < len(found) * self._page_size < span.stop
            and any(span.stop - span.start > pool.window for pool in self.pools if pool.window)
        ]:
            del found[min(gaps) :]
        return found

    def _find_hit(self, sequence: S) -> tuple[list[Prefix], Prefix | None, int]:
        """The full pages that it finds, its trunk's unfilled one, and the tokens of both."""
        found = self._find_prefix(sequence)
        full, end = len(found) * self._page_size, sequence.prompt_length
        if sequence.trunk and full < end < full + self._page_size and end <= sequence.reusable:
            parent = found[-1] if found else self._roots[sequence.adapter]
            tail = parent.children.get(tuple(sequence.tokens[full:end]))
            if tail and len(tail.pages) == len(self.pools):
                return found, tail, end
        return found, None, full

    def _admit(self) -> bool:
        if not (self.admits and self.waiting and self._free_tables) or len(self.running) == self._running_cap:
            return False
        sequence = self.waiting[0]
        leader, shared = sequence.follows, (sequence.prompt_length - 1) // self._page_size
        if leader and leader.table >= 0 and leader.published < shared:
            return False
        found, tail, cached = self._find_hit(sequence)
        if sequence.awaits_trunk or not self._is_encoded(sequence, cached):
            return False
        sequence.prefix = found[-1] if found else self._roots[sequence.adapter]
        sequence.published, sequence.computed = len(found), cached
        for pool in self.pools:
            first = self._first_page(pool, len(found))
            sequence.pages.append([0] * first + [prefix.pages[pool.group] for prefix in found[first:]])
            pool.hold(sequence.pages[-1][first:])
        short = self._pages_short(sequence, min(sequence.length, sequence.computed + self._chunk_rows), 0)
        if not all(pool.can_supply(sum(wanted) + self._spare_pages(pool)) for pool, wanted in short):
            self._drop_pages(sequence)
            return False
        for group, source in list(tail.pages.items()) if tail else ():
            # If that was the only page to be had, it is taken as it is.
            sequence.pages[group].append(own := self.pools[group].take())
            self._copies += [(group, source, own)] * (own != source)
        if sequence.reused is None:
            sequence.reused = sequence.computed
        sequence.table, sequence.follows = self._free_tables.pop(), None
        self.running.append(self.waiting.popleft())
        return True

    def _spare_pages(self, pool: PagePool) -> int:
        """They keep a newcomer from being preempted at once. States come back as fast as they go."""
        return -(-len(self.running) // 4) if pool.sparse else len(self.running)

    def _publish(self, sequence: S) -> None:
        """Offers its full pages, and lets go of those that leave a window. Nothing rolls back past these."""
        size = self._page_size
        while (at := sequence.published) < min(sequence.computed, len(sequence.tokens)) // size:
            sequence.prefix = sequence.prefix.child(tuple(sequence.tokens[at * size : at * size + size]))
            sequence.published += 1
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                if pages[at] and (not pool.sparse or at in self._snapshots(sequence)):
                    pool.publish(sequence.prefix, pages[at])
                if pool.window and (behind := self._first_page(pool, at)) < self._first_page(pool, at + 1):
                    pool.release([pages[behind]])
                    pages[behind] = 0
        if sequence.is_awaited and sequence.computed >= sequence.prompt_length:
            sequence.is_awaited, full = False, sequence.published
            tail = tuple(sequence.tokens[full * size : sequence.prompt_length])
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                if full and pool.sparse:  # a snapshot
                    pool.publish(sequence.prefix, pages[full - 1])
                if tail:
                    pool.publish(sequence.prefix.child(tail), pages[full])

    def _snapshots(self, sequence: S) -> set[int]:
        """The pages of a sparse pool at which a later request is likely to part from this one."""
        ends = [item.stop for item in sequence.media[-_MOST_MEDIA_SNAPSHOTS:]]
        ends += [sequence.prompt_length - 1, sequence.prompt_length - _OPENING_TOKENS]
        return {end // self._page_size - 1 for end in ends}

    def _pages_short(self, sequence: S, end: int, drafted: int) -> list[tuple[PagePool, list[bool]]]:
        """For each place that a pool has not yet reached, whether it needs a page there.

        A pool with a window gives pages a chunk at a time. A rejected draft leaves pages over.
        """
        size, short = self._page_size, []
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            places = range(
                len(pages), -(-(end if pool.window else max(end, sequence.length) + self._lookahead) // size)
            )
            if places and pool.sparse:
                first, kept = (end - drafted - 1) // size - 1, self._snapshots(sequence)
                short.append((pool, [at >= first or at in kept for at in places]))
            else:
                short.append((pool, [True] * len(places)))
        return short

    def _make_room(self, sequence: S, end: int, drafted: int) -> bool:
        """Gives a sequence the pages that it lacks, preempting the youngest, which may be itself."""
        for (pool, wanted), pages in zip(
            self._pages_short(sequence, end, drafted), sequence.pages, strict=True
        ):
            while wanted and not pool.can_supply(sum(wanted)):
                youngest = self.running[-1]
                self._preempt(youngest)
                if youngest is sequence:
                    return False
            pages.extend(pool.take() if is_wanted else 0 for is_wanted in wanted)
        return True

    def _advance(self, sequence: S, end: int, draft: list[int]) -> Chunk[S]:
        chunk = Chunk(
            sequence, sequence.computed, end - sequence.computed, end >= sequence.length, tuple(draft)
        )
        sequence.drafted += len(draft)
        sequence.computed = end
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
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            pool.release(pages)
        sequence.pages, sequence.in_flight = [], [[] for _ in sequence.in_flight]
        sequence.computed = sequence.published = 0
