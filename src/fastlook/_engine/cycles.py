"""Tells an answer that has fallen into a cycle from one that copies a repetitive page."""

import re
from collections.abc import Callable

_CHECK_EVERY = 16
_LEAST_SPAN = 256  # tokens
_LEAST_REPEATS = 4
# What parts the cells of Markdown, HTML, DocTags, LaTeX, JSON and CSV. Or text with no letter, as a leader.
_LAYOUT = re.compile(r"[|\t]|</?t[dhr]\b|cel>|<nl>|\\\\|\":|\S[,;][!-~]|\A[\W\d_]*\Z")


class CycleDetector:
    """Only exact repeats count, so rows that differ in one figure never do."""

    def __init__(self, spell: Callable[[list[int]], str]) -> None:
        self._spell = spell
        self._unread: list[int] = []
        self._tokens = ""  # a character for each, since strings are searched in C

    def push(self, token: int) -> bool:
        """Whether the answer is in a cycle, now that it has this token."""
        self._unread.append(token)
        if len(self._unread) < _CHECK_EVERY:
            return False
        tokens = self._tokens = self._tokens + "".join(map(chr, self._unread))
        self._unread.clear()
        if not (period := _period(tokens)):
            return False
        if _LAYOUT.search(self._spell(list(map(ord, tokens[-period:])) * 2)):
            span = min(max(128 * period, 512), 4096)  # more equal rows, or more dots, than a page holds
        else:
            span = min(max(10 * period, _LEAST_SPAN), 1024)
        span = max(span, _LEAST_REPEATS * period)
        return len(tokens) >= span and tokens[period - span :] == tokens[-span:-period]


def without_cycle(text: str) -> str:
    """A looping answer, up to the end of its cycle's first round."""
    end = len(text)
    if period := _period(text):
        while end > period and text[end - 1] == text[end - 1 - period]:
            end -= 1
    return text[:end]


def _period(text: str) -> int:
    """How far back the ending was last seen, or 0."""
    found = text.rfind(text[-_LEAST_SPAN // 2 :], 0, -1)
    return len(text) - _LEAST_SPAN // 2 - found if found >= 0 and text else 0
