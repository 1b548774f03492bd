"""The constraint on a reply that begins with thoughts."""

import copy
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fastlook._prompt.detokenizer import Vocabulary
from fastlook._prompt.grammar import Grammar
from fastlook._prompt.thinking import Phase, Splitter, Thinking


class ThinkingGrammar(Grammar):
    """Leaves the thoughts free, closes them after `limit` tokens, and then hands over to `answer`."""

    def __init__(
        self,
        thinking: Thinking,
        phase: Phase,
        vocabulary: Vocabulary,
        end_tokens: Collection[int],
        limit: int | None,
        answer: Grammar | None,
    ) -> None:
        self._thinking = thinking
        self._vocabulary = vocabulary
        self._splitter = Splitter(thinking, phase)
        self._left = limit
        self._answer = answer
        self._barred = tuple(end_tokens) if answer else ()  # in thoughts, or there would be no answer
        self._forced: list[int] = []  # replaced, never changed in place
        self._may_open = phase is Phase.OPENING
        self._plan()

    @property
    def complete(self) -> bool:
        return self._answer is not None and self._is_answering and self._answer.complete

    @property
    def binds(self) -> bool:
        return self._answer is not None or self._splitter.phase is not Phase.ANSWER

    def fill_mask(self, row: NDArray[np.int32]) -> None:
        bits = row.view(np.uint32)
        if self._forced:
            row[:] = 0
            _allow(bits, self._forced[0])
        elif self._answer and self._is_answering:
            self._answer.fill_mask(row)
            if self._may_open:
                _allow(bits, self._thinking.opening_ids[0])
        else:
            row[:] = -1
            for token in self._barred:
                bits[token // 32] &= ~np.uint32(1 << token % 32)

    def accept(self, token_id: int) -> None:
        splitter = self._splitter
        if self._forced:
            self._forced = self._forced[1:]
        elif self._answer and self._is_answering:
            opens, self._may_open = self._opens(token_id), False
            if not opens:
                self._answer.accept(token_id)
                return
            self._forced = self._thinking.opening_ids[1:]
        elif self._left and splitter.phase is Phase.THINKING and not splitter.label:
            self._left -= 1
        if splitter.awaits(token_id):
            splitter.advance()
        else:
            splitter.push(self._vocabulary.rough_text(token_id))
        self._plan()

    def allowed_prefix(self, token_ids: list[int]) -> int:
        later = self.copy()
        for count, token_id in enumerate(token_ids):
            if later._forced:
                is_allowed = token_id == later._forced[0]
            elif later._answer and later._is_answering and not later._opens(token_id):
                return count + later._answer.allowed_prefix(token_ids[count:])
            else:
                is_allowed = token_id not in self._barred
            if not is_allowed:
                return count
            later.accept(token_id)
        return len(token_ids)

    def copy(self) -> "ThinkingGrammar":
        twin = copy.copy(self)
        twin._splitter = copy.copy(self._splitter)
        twin._answer = self._answer and self._answer.copy()
        return twin

    @property
    def _is_answering(self) -> bool:
        return not self._forced and self._splitter.phase is not Phase.THINKING

    def _opens(self, token_id: int) -> bool:
        return self._may_open and token_id == self._thinking.opening_ids[0]

    def _plan(self) -> None:
        """Decides which tokens, if any, must come next."""
        splitter, close, encode = self._splitter, self._thinking.markers.close, self._thinking.encode
        if self._forced:
            return
        if splitter.phase is not Phase.THINKING:
            if self._answer and splitter.gap:  # the model was trained to write it before any answer
                self._forced = encode(splitter.gap)
        elif self._answer and self._thinking.close_id is None and splitter.held.endswith(close[:-1]):
            self._forced = encode(close[-1])  # a longer token would begin the answer unchecked
        elif self._left == 0 and not splitter.label:
            self._forced = encode(close)


def _allow(bits: NDArray[np.uint32], token: int) -> None:
    bits[token // 32] |= np.uint32(1 << token % 32)
