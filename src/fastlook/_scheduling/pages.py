"""Who holds each page of the cache, and which idle pages are worth keeping."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class Prefix:
    """A node of the prefix tree: every token up to the end of one page. Edges hold the tokens themselves."""

    def __init__(self, parent: "Prefix | None" = None, tokens: tuple[int, ...] = ()) -> None:
        self.parent, self.tokens = parent, tokens
        self.children: dict[tuple[int, ...], Prefix] = {}
        self.pages: dict[int, int] = {}  # by cache group, of those that still have that page

    def child(self, tokens: tuple[int, ...]) -> "Prefix":
        return self.children.get(tokens) or self.children.setdefault(tokens, Prefix(self, tokens))

    def prune(self) -> None:
        while self.parent and not self.pages and not self.children:
            if self.parent.children.get(self.tokens) is self:
                del self.parent.children[self.tokens]
            self = self.parent


class PagePool:
    """One cache group's pages. Page 0 is never handed out: padding rows write there.

    Every other page is free, held by sequences, or idle (held by none, but still in the prefix tree).
    """

    def __init__(
        self, group: int, size: int, grow: Callable[[int, int, bool], int], window: int | None = None
    ) -> None:
        """`grow(group, wanted, needed)` enlarges the cache toward `wanted` pages, and returns its size.

        Growth that is not `needed` would only keep idle pages.
        """
        self.group, self.size, self.window = group, size, window
        self._grow = grow
        self._free = list(range(size - 1, 0, -1))
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest unused first
        self._prefixes: dict[int, Prefix] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def can_supply(self, pages: int) -> bool:
        """Grows the cache before it gives up idle pages."""
        if len(self._free) < pages:
            size = self._grow(self.group, self.size + pages - len(self._free), self.held + pages >= self.size)
            self._free[:0] = range(size - 1, self.size - 1, -1)
            self.size = size
        return self.held + pages < self.size

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            prefix = self._prefixes.pop(page)
            del prefix.pages[self.group]
            prefix.prune()
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, prefix: Prefix, page: int) -> None:
        """Offers a full page for sharing."""
        if prefix.pages.setdefault(self.group, page) == page:
            self._prefixes[page] = prefix

    def release(self, pages: list[int]) -> None:
        for page in filter(None, reversed(pages)):  # so that a prefix is evicted from its end
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._prefixes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def reset(self, least: int) -> None:
        """Forgets its prefixes, and shrinks as far toward `least` pages as the held ones allow."""
        for prefix in self._prefixes.values():
            del prefix.pages[self.group]
        self._prefixes.clear()
        self._idle.clear()
        self.size = max(min(least, self.size), max(self._holders, default=0) + 1)
        self._free = [page for page in range(self.size - 1, 0, -1) if page not in self._holders]
