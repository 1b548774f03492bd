"""Packs a step's chunks into one array, which is all that the device needs to be told."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from fastlook._ops.types import NO_GUESS, PAGE_SIZE, Run, Step
from fastlook._runtime.job import Job
from fastlook._scheduling.scheduler import Chunk

TOKENS, POSITIONS, SLOTS, LENGTHS, CACHED, TABLES = 0, slice(1, 4), 4, 5, 6, 7
FIELDS = 8
_MOST_PLAIN_ROWS = 16  # so few are packed faster one by one


def pack(chunks: Iterable[Chunk[Job]], rows: int) -> np.ndarray:
    """int32 [FIELDS, rows]. Rows past the chunks are padding."""
    packed = np.zeros((FIELDS, rows), np.int32)
    row = 0
    for job, cached, count, _, draft in chunks:
        tokens = job.tokens[cached : cached + count]
        if len(tokens) + len(draft) < count:
            tokens.append(-1 - job.sampled_row)
        tokens += draft
        if cached >= job.prompt_length and count <= _MOST_PLAIN_ROWS:
            for at, token in enumerate(tokens, cached):
                position = at + job.position_shift
                slot = job.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
                fields = token, position, position, position, slot, at + 1, cached, job.table
                packed[:, row + at - cached] = fields
        else:
            _pack_run(packed[:, row : row + count], job, cached, tokens)
        row += count
    return packed


def assumptions(chunks: Iterable[Chunk[Job]]) -> np.ndarray | None:
    """The rows that were packed as if the guesses in flight were all right, as `Ops.rebase` takes them."""
    found, row = [], 0
    for job, _, count, samples, _ in chunks:
        if len(job.in_flight) > samples and (guesses := job.in_flight[0]):
            found += [[row + offset, job.sampled_row, *guesses] for offset in range(count)]
        row += count
    if not found:
        return None
    width = max(map(len, found))
    return np.array([each + [NO_GUESS] * (width - len(each)) for each in found], np.int32)


def _pack_run(out: np.ndarray, job: Job, cached: int, tokens: list[int]) -> None:
    end = cached + out.shape[1]
    places = np.arange(cached, end)
    in_prompt = max(job.prompt_length - cached, 0)
    # Features replace an image's rows, whose numbers are not tokens.
    out[TOKENS] = [token if token > 0 else 0 for token in tokens[:in_prompt]] + tokens[in_prompt:]
    from_prompt = job.prompt.positions[:, cached:end]
    out[POSITIONS] = places + job.position_shift
    out[POSITIONS, : from_prompt.shape[1]] = from_prompt
    out[SLOTS] = np.array(job.pages)[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
    out[LENGTHS] = places + 1
    out[CACHED] = cached
    out[TABLES] = job.table


def unpack(
    packed: Tensor, page_table: Tensor, long_runs: tuple[Run, ...] = (), one_run: bool = False
) -> Step:
    slots, lengths, cached, tables = packed[SLOTS:]
    return Step(packed[POSITIONS], slots, lengths, cached, tables, page_table, long_runs, one_run)
