"""Who holds each page of the KV cache, and which idle pages are worth keeping."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

ROOT = 0  # the prefix before a sequence's first page


class CachedPage(NamedTuple):
    page: int
    prefix: int  # names every token up to the end of this page; never reused


class PagePool:
    """Page 0 is never handed out: padding rows write there.

    Every other page is free, held by sequences, or idle (held by none, but still in the prefix index).
    Index keys hold the tokens themselves, so two prefixes cannot collide.
    """

    def __init__(self, size: int, grow: Callable[[int], int]) -> None:
        """`grow(wanted)` enlarges the cache as far toward `wanted` pages as it can, and returns its size."""
        self.size = size
        self._grow = grow
        self._free = list(range(size - 1, 0, -1))
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest unused first
        self._index: dict[tuple[int, tuple[int, ...]], CachedPage] = {}
        self._keys: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._prefixes = count(ROOT + 1)

    @property
    def held(self) -> int:
        return len(self._holders)

    def can_supply(self, pages: int) -> bool:
        """Grows the cache if that is what it takes."""
        if self.held + pages >= self.size:
            size = self._grow(self.held + pages + 1)
            self._free.extend(range(size - 1, self.size - 1, -1))
            self.size = size
        return self.held + pages < self.size

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, contents: Iterable[tuple[int, ...]]) -> tuple[list[int], int]:
        """Takes a hold on the known pages that a sequence starts with. Returns them and their prefix."""
        pages, prefix = [], ROOT
        for tokens in contents:
            found = self._index.get((prefix, tokens))
            if found is None:
                break
            page, prefix = found
            pages.append(page)
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages, prefix

    def publish(self, prefix: int, tokens: Sequence[int], page: int) -> int:
        """Offers a full page for sharing, and returns the prefix that ends with it."""
        key = (prefix, tuple(tokens))
        if key not in self._index:
            self._index[key] = CachedPage(page, next(self._prefixes))
            self._keys[page] = key
        return self._index[key].prefix

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._index.clear()
        self._keys.clear()
