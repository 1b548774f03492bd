"""How one request draws its tokens. Penalties and biases are a short list of edits to a row of logits."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field

import numpy as np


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


class Penalties:
    """Repetition covers prompt and answer, as in transformers; the others the answer, as in OpenAI's API."""

    def __init__(self, sampling: Sampling, repeated: Iterable[int]) -> None:
        self._sampling = sampling
        self._answered: set[int] = set()
        self._column = {token: column for column, token in enumerate({*repeated})}
        self._edits = np.empty((3, len(self._column) + 64), np.float32)  # token, divisor, addend
        self._edits[0, : len(self)] = list(self._column)
        self._edits[1] = sampling.repetition_penalty
        self._edits[2] = 0
        for token, bias in sampling.logit_bias.items():
            self._edit_of(token)[2] = bias

    @classmethod
    def of(cls, sampling: Sampling, prompt_text: Iterable[int]) -> "Penalties | None":
        if sampling.repetition_penalty != 1:
            return cls(sampling, prompt_text)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias:
            return cls(sampling, ())
        return None

    def __len__(self) -> int:
        return len(self._column)

    @property
    def edits(self) -> np.ndarray:
        return self._edits[:, : len(self)]

    def record(self, token: int) -> None:
        edit = self._edit_of(token)
        edit[1] = self._sampling.repetition_penalty
        edit[2] -= self._sampling.frequency_penalty
        if token not in self._answered:
            self._answered.add(token)
            edit[2] -= self._sampling.presence_penalty

    def after(self, tokens: list[int]) -> "Penalties":
        """What they would be if the answer went on with `tokens`."""
        if not tokens:
            return self
        later = copy(self)
        later._answered, later._column, later._edits = (
            copy(self._answered),
            copy(self._column),
            copy(self._edits),
        )
        for token in tokens:
            later.record(token)
        return later

    def _edit_of(self, token: int) -> np.ndarray:
        if token not in self._column:
            if len(self) == self._edits.shape[1]:
                self._edits = np.concatenate((self._edits, self._edits), axis=1)
            self._edits[:, len(self)] = token, 1, 0
            self._column[token] = len(self)
        return self._edits[:, self._column[token]]
