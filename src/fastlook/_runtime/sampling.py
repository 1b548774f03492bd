"""How one request draws its tokens. Penalties and biases are a short list of edits to a row of logits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field

import numpy as np

NEVER = -1e4  # a bias that is finite, so that a format which allows nothing else can still be met


@dataclass(frozen=True, kw_only=True)
class Sampling:
    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()  # what `min_tokens` holds back


class Bans:
    """The tokens that may not come next. As in transformers, the prompt's n-grams count too."""

    def __init__(self, sampling: Sampling, prompt_text: Iterable[int]) -> None:
        self._sampling, self._size = sampling, sampling.no_repeat_ngram_size
        self._tokens: list[int] = []
        self._followers = defaultdict[int, set[int]](set)  # by the hash of the n - 1 tokens before
        for token in prompt_text:
            self.record(token)
        self._earliest_end = len(self._tokens) + sampling.min_tokens

    def record(self, token: int) -> None:
        if 0 < self._size <= (at := len(self._tokens)) + 1:
            self._followers[hash(tuple(self._tokens[at + 1 - self._size :]))].add(token)
        self._tokens.append(token)

    def after(self, draft: list[int]) -> set[int]:
        tokens, before = self._tokens, self._size - 1
        banned = set(self._sampling.end_tokens if len(tokens) + len(draft) < self._earliest_end else ())
        if self._size:
            tail = tokens[max(len(tokens) - before, 0) :] + draft
            start = tail[max(len(tail) - before, 0) :]
            banned.update(self._followers.get(hash(tuple(start)), ()))
            banned.update(tail[at] for at in range(before, len(tail)) if tail[at - before : at] == start)
        return banned


class Penalties:
    """Repetition covers prompt and answer, as in transformers; the others the answer, as in OpenAI's API."""

    def __init__(self, sampling: Sampling, repeated: Iterable[int], bans: Bans | None = None) -> None:
        self._sampling, self._bans = sampling, bans
        self._answered: set[int] = set()
        self._column = {token: column for column, token in enumerate({*repeated})}
        self._edits = np.empty((3, len(self._column) + 64), np.float32)  # token, divisor, addend
        self._edits[0, : len(self)] = list(self._column)
        self._edits[1] = sampling.repetition_penalty
        self._edits[2] = 0
        for token, bias in sampling.logit_bias.items():
            self._edit_of(token)[2] = bias

    @classmethod
    def of(cls, sampling: Sampling, prompt_text: list[int]) -> "Penalties | None":
        bans = Bans(sampling, prompt_text) if sampling.no_repeat_ngram_size or sampling.min_tokens else None
        if sampling.repetition_penalty != 1:
            return cls(sampling, prompt_text, bans)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias or bans:
            return cls(sampling, (), bans)
        return None

    def __len__(self) -> int:
        return len(self._column)

    @property
    def edits(self) -> np.ndarray:
        return self._edits[:, : len(self)]

    def record(self, token: int) -> None:
        self._penalize(token)
        if self._bans:
            self._bans.record(token)

    def after(self, tokens: list[int]) -> "Penalties":
        """For the next token, bans included, if the answer went on with `tokens`. Only to be read."""
        banned = self._bans.after(tokens) if self._bans else ()
        if not tokens and not banned:
            return self
        later = copy(self)
        later._answered, later._column, later._edits = (
            copy(self._answered),
            copy(self._column),
            copy(self._edits),
        )
        for token in tokens:
            later._penalize(token)
        for token in banned:
            later._edit_of(token)[2] += NEVER
        return later

    def _penalize(self, token: int) -> None:
        sampling = self._sampling
        if (
            sampling.repetition_penalty == 1
            and not sampling.frequency_penalty
            and not sampling.presence_penalty
        ):
            return
        edit = self._edit_of(token)
        edit[1] = sampling.repetition_penalty
        edit[2] -= sampling.frequency_penalty
        if token not in self._answered:
            self._answered.add(token)
            edit[2] -= sampling.presence_penalty

    def _edit_of(self, token: int) -> np.ndarray:
        if token not in self._column:
            if len(self) == self._edits.shape[1]:
                self._edits = np.concatenate((self._edits, self._edits), axis=1)
            self._edits[:, len(self)] = token, 1, 0
            self._column[token] = len(self)
        return self._edits[:, self._column[token]]
