"""From a step's logits to its tokens, without waiting for the device."""

from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import GenerationError
from fastlook._ops.reference import Ops
from fastlook._ops.reference_sampling import SETTINGS
from fastlook._ops.types import NO_DRAFT
from fastlook._runtime.sequence import Sequence

_WORD64 = 2**64 - 1
_GREEDY = 0.0, 1.0, 0.0, 0, 0, 0


class Scores(NamedTuple):
    """Log-probabilities at one place: the chosen token's, then the likeliest tokens'."""

    chosen: float
    top: list[tuple[int, float]]


class StepOutput:
    """One step's results. The next step reads them on the device, while their copies travel to the host."""

    def __init__(
        self,
        sequences: list[Sequence],
        on_device: list[Tensor],
        on_host: list[Tensor],
        details: Callable[[int], Any],
    ) -> None:
        """Each list has a token for each row and, if any row has a draft, what `Ops.accept` makes of them.

        `details(row)` is what a request gets beside a token, once `results` has returned.
        """
        self.sequences, self.on_device, self.details, self._on_host = sequences, on_device, details, on_host
        self._arrival = torch.cuda.current_stream().record_event() if on_device[0].is_cuda else None

    def __del__(self) -> None:
        with suppress(RuntimeError):  # the device is lost
            self._wait()  # a kernel must not write to host memory that has been given back

    def results(self) -> list[tuple[Sequence, int, list[int]]]:
        """Each sequence, its first row, and its tokens: the accepted drafts, and one more."""
        self._wait()
        tokens, *accepted = (tensor.tolist() for tensor in self._on_host)
        return [
            (sequence, row, tokens[row : row + 1 + (accepted[0][row] if accepted else 0)])
            for row, sequence in enumerate(self.sequences)
            if row == 0 or sequence is not self.sequences[row - 1]
        ]

    def tokens(self) -> list[int]:
        self._wait()
        return self._on_host[0].tolist()

    def _wait(self) -> None:
        if self._arrival:
            self._arrival.synchronize()
            self._arrival = None


class Sampler:
    """Draws tokens. A model that writes something else, such as sound, has a subclass."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def warm_up(self, logits: Tensor) -> None:
        self.ops.sample(logits, logits.new_zeros(len(logits), SETTINGS.itemsize // 4, dtype=torch.int32))

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> StepOutput:
        """Each sequence's earlier tokens must have reached the host. Overwrites `logits`."""
        ops, rows = self.ops, _rows(sequences)
        counts = [sequence.sampling.logprobs for sequence in sequences]
        wanted = [count for count in counts if count is not None]
        logprobs = logits.log_softmax(-1) if wanted else None
        traces = {at: each.trace for at, each in enumerate(sequences) if each.trace and not each.finished}
        for row, trace in traces.items():
            trace.logits.append(logits[row].to("cpu", copy=True))
        _apply_penalties(logits, rows, ops)
        if any(sequence.grammar for sequence in sequences):
            _apply_grammars(logits, rows, ops)
        tokens = ops.sample(
            logits, ops.write(draw_settings([(row.sequence, len(row.taken)) for row in rows]))
        )
        for row, trace in traces.items():
            tokens[row] = trace.forced[sequences[row].generated]
        on_device, scores = [tokens], []
        if len(rows) > len(set(sequences)):
            on_device.append(ops.accept(tokens, ops.write(np.array([row.draft for row in rows], np.int32))))
        if logprobs is not None:
            found = logprobs.gather(1, tokens.long().clamp(min=0)[:, None]), *logprobs.topk(max(wanted))
            scores = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in found]

        def scores_of(row: int) -> Scores | None:
            if counts[row] is None:
                return None
            chosen, values, top = (tensor[row].tolist() for tensor in scores)
            return Scores(chosen[0], list(zip(top, values, strict=True))[: counts[row]])

        return StepOutput(sequences, on_device, [ops.download(each) for each in on_device], scores_of)


class _Row(NamedTuple):
    sequence: Sequence
    taken: list[int]  # the draft tokens that it takes for granted
    draft: int  # the one that it verifies


def _rows(sequences: list[Sequence]) -> list[_Row]:
    """A sequence with a draft has consecutive rows."""
    drafts = ((each, each.in_flight[-1] if each.in_flight else [], rows) for each, rows in groupby(sequences))
    return [
        _Row(
            sequence,
            [token for token in draft[:at] if token >= 0],
            draft[at] if at < len(draft) else NO_DRAFT,
        )
        for sequence, draft, rows in drafts
        for at, _ in enumerate(rows)
    ]


def _noise_key(seed: int, place: int) -> tuple[int, int]:
    """SplitMix64's output at `place` in the stream of `seed`."""
    z = (seed * 0xD1342543DE82EF95 + (place + 1) * 0x9E3779B97F4A7C15) & _WORD64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _WORD64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _WORD64
    return divmod(z ^ (z >> 31), 2**32)


def draw_settings(places: list[tuple[Sequence, int]]) -> np.ndarray:
    """For tokens that come so many after a sequence's next one."""
    values = [
        (s.temperature, s.top_p, s.min_p, s.top_k, *_noise_key(s.seed, sequence.generated + ahead))
        if s.temperature > 0
        else _GREEDY
        for sequence, ahead in places
        for s in (sequence.sampling,)
    ]
    return np.array(values, SETTINGS).view(np.int32).reshape(len(places), -1)


def _apply_penalties(logits: Tensor, rows: list[_Row], ops: Ops) -> None:
    """Edits every row at once, in place."""
    by_row = {
        at: penalties.edits
        for at, (sequence, taken, _) in enumerate(rows)
        if sequence.penalties is not None and (penalties := sequence.penalties.after(taken))
    }
    if not by_row:
        return
    edits = np.concatenate(list(by_row.values()), axis=1)
    starts = np.repeat(list(by_row), [each.shape[1] for each in by_row.values()]) * logits.shape[1]
    edits[0] = (edits[0].astype(np.int32) + starts).astype(np.int32).view(np.float32)
    places, divisors, addends = ops.upload(edits)
    places, flat = places.view(torch.int32), logits.view(-1)
    old = flat.index_select(0, places)
    flat[places] = torch.where(old > 0, old / divisors, old * divisors).add_(addends)


def _apply_grammars(logits: Tensor, rows: list[_Row], ops: Ops) -> None:
    allowed = np.full((len(rows), -(-logits.shape[1] // 32)), -1, np.int32)
    for (sequence, taken, _), mask in zip(rows, allowed, strict=True):
        if sequence.grammar and not sequence.finished:
            try:
                sequence.grammar.after(taken).fill_mask(mask)
            except GenerationError as error:  # raising would make every other sequence start again
                sequence.failure = error.with_traceback(None)
    ops.mask_logits(logits, ops.upload(allowed))
