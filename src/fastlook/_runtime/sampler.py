"""From a step's logits to its tokens, without waiting for the device."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._errors import GenerationError
from fastlook._ops.reference import Ops
from fastlook._ops.reference_sampling import SETTINGS
from fastlook._runtime.job import Job
from fastlook._runtime.penalties import apply_penalties

_WORD64 = 2**64 - 1


class Scores(NamedTuple):
    """Log-probabilities at one place: the chosen token's, then the likeliest tokens'."""

    chosen: float
    top: list[tuple[int, float]]


@dataclass
class Samples:
    """One step's results, on their way to the host."""

    jobs: list[Job]
    on_device: Tensor
    _host: list[Tensor]  # tokens, then (if any job wants them) chosen scores, top scores, top tokens
    _arrival: torch.Event | None

    def __del__(self) -> None:
        with suppress(RuntimeError):  # the device is lost
            self._wait()  # a kernel must not write to host memory that has been given back

    def tokens(self) -> list[int]:
        self._wait()
        return self._host[0].tolist()

    def _wait(self) -> None:
        if self._arrival:
            self._arrival.synchronize()
            self._arrival = None

    def scores(self, row: int, count: int) -> Scores:
        chosen, values, tokens = (tensor[row].tolist() for tensor in self._host[1:])
        return Scores(chosen[0], list(zip(tokens[:count], values[:count], strict=True)))


def _noise_key(seed: int, place: int) -> tuple[int, int]:
    """SplitMix64's output at `place` in the stream of `seed`."""
    z = (seed * 0xD1342543DE82EF95 + (place + 1) * 0x9E3779B97F4A7C15) & _WORD64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _WORD64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _WORD64
    return divmod(z ^ (z >> 31), 2**32)


def _settings(jobs: list[Job], guesses: list[list[int]]) -> np.ndarray:
    rows = [
        (s.temperature, s.top_p, s.min_p, s.top_k, *_noise_key(s.seed, job.generated + len(guessed)))
        for job, guessed in zip(jobs, guesses, strict=True)
        for s in (job.sampling,)
    ]
    return np.array(rows, SETTINGS).view(np.int32).reshape(len(jobs), -1)


def _apply_grammars(logits: Tensor, jobs: list[Job], guesses: list[list[int]], ops: Ops) -> None:
    allowed = np.full((len(jobs), -(-logits.shape[1] // 32)), -1, np.int32)
    for job, guessed, row in zip(jobs, guesses, allowed, strict=True):
        if job.grammar and not job.finished:
            try:
                job.grammar.after(guessed).fill_mask(row)
            except GenerationError as error:  # raising would make every other job start again
                job.failure = error.with_traceback(None)
    ops.mask_logits(logits, ops.upload(allowed))


def _guesses(jobs: list[Job]) -> list[list[int]]:
    """The draft tokens that each row takes for granted. A job with a draft has consecutive rows."""
    drafts = ((job.in_flight[-1] if job.in_flight else [], rows) for job, rows in groupby(jobs))
    return [draft[:taken] for draft, rows in drafts for taken, _ in enumerate(rows)]


def sample(logits: Tensor, jobs: list[Job], ops: Ops) -> Samples:
    """Each job's earlier tokens must have reached the host. Overwrites `logits`."""
    wanted = [job.sampling.logprobs for job in jobs if job.sampling.logprobs is not None]
    logprobs = logits.log_softmax(-1) if wanted else None
    traces = {row: job.trace for row, job in enumerate(jobs) if job.trace and not job.finished}
    for row, trace in traces.items():
        trace.logits.append(logits[row].to("cpu", copy=True))
    guesses = _guesses(jobs)
    edits = {
        row: job.penalties.after(guesses[row]) for row, job in enumerate(jobs) if job.penalties is not None
    }
    if penalties := {row: each for row, each in edits.items() if each}:
        apply_penalties(logits, penalties, ops)
    if any(job.grammar for job in jobs):
        _apply_grammars(logits, jobs, guesses, ops)
    tokens = ops.sample(logits, ops.write(_settings(jobs, guesses)))
    for row, trace in traces.items():
        tokens[row] = trace.forced[jobs[row].generated]
    for row, job in reversed(list(enumerate(jobs))):
        job.sampled_row = row

    host = [ops.download(tokens)]
    if logprobs is not None:
        scores = logprobs.gather(1, tokens.long().clamp(min=0)[:, None]), *logprobs.topk(max(wanted))
        host += [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in scores]
    arrived = torch.cuda.current_stream(ops.device).record_event() if tokens.is_cuda else None
    return Samples(jobs, tokens, host, arrived)
