"""What a request learns from rows that yield no token: log-probabilities of given tokens, or a pooled state.

Results start for the host within their step, so they are there once its `StepOutput`, or a later one, is.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._models.decoder import Decoder
from fastlook._ops.types import Run
from fastlook._scheduling.scheduler import Chunk

_Part = tuple[list[np.ndarray], int, int]  # what a step found, and a place's row and first value in it


class Logprobs(NamedTuple):
    """At one place."""

    asked: list[float]
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Reading:
    places: Sequence[int]  # in the sequence, ascending, of the rows that no step has read yet


@dataclass(eq=False)
class TokenReading(Reading):
    asked: Sequence[Sequence[int]]  # for each place, the tokens that might follow it
    top: int = 0  # how many of the likeliest are wanted too
    _parts: list[_Part] = field(default_factory=list)

    def results(self) -> list[Logprobs]:
        results = []
        for tokens, ((values, *top), row, at) in zip(self.asked, self._parts, strict=True):
            likeliest = zip(*(each[row, : self.top].tolist() for each in top[::-1]), strict=True)
            results.append(Logprobs(values[at : at + len(tokens)].tolist(), list(likeliest)))
        return results


@dataclass(eq=False)
class StateReading(Reading):
    weights: np.ndarray  # float32, for each place
    _parts: list[np.ndarray] = field(default_factory=list)

    def result(self) -> np.ndarray:
        """The weighted sum of the final states."""
        return np.sum(self._parts, axis=0)


Due = list[tuple[Reading, list[int]]]  # with the rows of the batch that each reads


def due(chunks: list[Chunk[Any]], runs: list[Run]) -> Due:
    found = []
    for (sequence, cached, rows, *_), run in zip(chunks, runs, strict=True):
        if (reading := sequence.reading) and (count := bisect_left(reading.places, cached + rows)):
            found.append((reading, [run.first_row + place - cached for place in reading.places[:count]]))
    return found


def take(read: Due, hidden: Tensor, decoder: Decoder, most_rows: int) -> None:
    """No reading changes before all the work is launched, so a step that fails can be run again."""
    if not read:
        return
    tokens = [(reading, rows) for reading, rows in read if isinstance(reading, TokenReading)]
    states = [
        (each, _pool(each, rows, hidden, decoder)) for each, rows in read if isinstance(each, StateReading)
    ]
    wanted = [
        (reading, row, reading.asked[at])
        for reading, rows in tokens
        for at, row in enumerate(rows, len(reading._parts))
    ]
    parts = [
        part
        for first in range(0, len(wanted), most_rows)  # logits are large
        for part in _score(wanted[first : first + most_rows], hidden, decoder)
    ]
    for (scored, *_), part in zip(wanted, parts, strict=True):
        scored._parts.append(part)
    for pooled, state in states:
        pooled._parts.append(state)
    for reading, rows in read:
        reading.places = reading.places[len(rows) :]


def _score(
    wanted: list[tuple[TokenReading, int, Sequence[int]]], hidden: Tensor, decoder: Decoder
) -> list[_Part]:
    size, upload = decoder.config.vocab_size, decoder.ops.upload
    logprobs = decoder.logits(hidden[upload(np.array([row for _, row, _ in wanted]))]).log_softmax(-1)
    flat = [at * size + token for at, (*_, asked) in enumerate(wanted) for token in asked]
    found = [logprobs.view(-1)[upload(np.array(flat, np.int64))]]
    if top := max(reading.top for reading, *_ in wanted):
        found += logprobs.topk(top)
    on_host = [_to_host(each) for each in found]
    starts = accumulate((len(asked) for *_, asked in wanted), initial=0)
    return [(on_host, row, start) for row, start in zip(range(len(wanted)), starts, strict=False)]


def _pool(reading: StateReading, rows: list[int], hidden: Tensor, decoder: Decoder) -> np.ndarray:
    assert decoder.head
    ops, weights = decoder.ops, reading.weights[-len(reading.places) :][: len(rows)]
    states = ops.rms_norm(hidden[ops.upload(np.array(rows))], decoder.head.norm)
    return _to_host(torch.sum(states * ops.upload(weights)[:, None], 0))


def _to_host(values: Tensor) -> np.ndarray:
    """The array is filled once the device gets here."""
    return values.to("cpu", non_blocking=values.is_cuda).numpy()
