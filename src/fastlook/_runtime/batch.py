"""The one place that describes a step to the device."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlook._models.decoder import DeepFeatures
from fastlook._ops.reference import Ops
from fastlook._ops.types import (
    AHEAD,
    CACHED,
    LENGTHS,
    PAGE_SIZE,
    POSITIONS,
    SLOTS,
    TABLES,
    TOKENS,
    Batch,
    Run,
)
from fastlook._runtime.sequence import Sequence
from fastlook._scheduling.scheduler import Chunk

_MOST_PLAIN_ROWS = 16  # so few are packed faster one by one


class Shape(NamedTuple):
    """All that the host must know of a batch to launch it. It names the batch's graph."""

    rows: int
    table_width: int
    one_run: bool = False
    decoder: int = 0
    graphed: bool = False
    adapted: bool = False  # whether its fields end in a row of adapters
    long_runs: tuple[Run, ...] = ()

    def batch(self, fields: Tensor, page_tables: Tensor) -> Batch:
        return Batch(fields, page_tables[..., : self.table_width], self.long_runs, self.one_run)


def two_way_spans(sequence: Sequence, start: int, stop: int) -> list[slice]:
    return [span for span in sequence.two_way if start < span.stop and span.start < stop]


def lay_out(chunks: list[Chunk[Sequence]], short_run: int) -> tuple[list[Chunk[Sequence]], list[Run]]:
    """Puts short runs first."""
    ordered, runs, long, row = [], [], [], 0
    for chunk in chunks:
        sequence, cached, rows, _, _ = chunk
        spans = sequence.two_way and two_way_spans(sequence, cached, cached + rows)
        run = Run(row, rows, cached, sequence.table, max(x.stop - x.start for x in spans) if spans else 0)
        if run.is_long(short_run):
            long.append((chunk, run))
        else:
            ordered.append(chunk)
            runs.append(run)
            row += rows
    for chunk, run in long:
        ordered.append(chunk)
        runs.append(run._replace(first_row=row))
        row += run.rows
    return ordered, runs


def pack(chunks: Iterable[Chunk[Sequence]], rows: int, groups: int, adapted: bool = False) -> np.ndarray:
    """`Batch.fields`. Rows past the chunks are padding."""
    fields = np.zeros((SLOTS + groups + adapted, rows), np.int32)
    packed, row = fields[: SLOTS + groups], 0
    for sequence, cached, count, _, draft in chunks:
        tokens = sequence.tokens[cached : cached + count]
        if len(tokens) + len(draft) < count:
            tokens.append(-1 - sequence.sampled_row)
        tokens += draft
        if cached >= sequence.prompt_length and count <= _MOST_PLAIN_ROWS:
            for at, token in enumerate(tokens, cached):
                positions = (at + sequence.position_shift,) * 3
                slots = [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for pages in sequence.pages]
                packed[:, row + at - cached] = token, *positions, at + 1, cached, sequence.table, 0, *slots
        else:
            _pack_run(packed[:, row : row + count], sequence, cached, tokens)
        if adapted:
            fields[-1, row : row + count] = sequence.adapter
        row += count
    return fields


def _pack_run(out: np.ndarray, sequence: Sequence, cached: int, tokens: list[int]) -> None:
    end = cached + out.shape[1]
    places = np.arange(cached, end)
    in_prompt = max(sequence.prompt_length - cached, 0)
    # Features replace a media item's rows, whose numbers are not tokens.
    blank = sequence.prompt.blank_token
    out[TOKENS] = [token if token >= 0 else blank for token in tokens[:in_prompt]] + tokens[in_prompt:]
    from_prompt = sequence.prompt.positions[:, cached:end]
    out[POSITIONS] = places + sequence.position_shift
    out[POSITIONS, : from_prompt.shape[1]] = from_prompt
    out[LENGTHS], out[CACHED], out[TABLES] = places + 1, cached, sequence.table
    for span in two_way_spans(sequence, cached, end):
        rows = slice(max(span.start - cached, 0), span.stop - cached)
        out[AHEAD, rows] = span.stop - 1 - places[rows]
    for slots, pages in zip(out[SLOTS:], sequence.pages, strict=True):
        slots[:] = np.array(pages)[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE


def moves(chunks: list[Chunk[Sequence]], runs: list[Run]) -> list[tuple[int, int, int]]:
    """The rows that were packed as if the drafts in flight were all accepted, as `Ops.rebase` takes them."""
    return [
        (row, sequence.sampled_row, len(sequence.in_flight[0]))
        for (sequence, _, _, samples, _), run in zip(chunks, runs, strict=True)
        if len(sequence.in_flight) > samples and sequence.in_flight[0]
        for row in range(run.first_row, run.first_row + run.rows)
    ]


def following_tokens(chunks: list[Chunk[Sequence]], rows: int) -> np.ndarray:
    """The token after each row, as `Ops.embed` takes them once the step has drawn its own."""
    tokens, drawn = [], 0
    for sequence, cached, count, samples, draft in chunks:
        drawing, prompt = len(draft) + samples, sequence.prompt.token_ids
        start, stop = cached + 1, cached + count + 1 - drawing
        tokens += prompt[start:stop] + sequence.tokens[max(start, len(prompt)) : stop]
        tokens += [0] * (stop - max(start, len(sequence.tokens)))  # in flight since before a preemption
        tokens += range(-1 - drawn, -1 - drawn - drawing, -1)
        drawn += drawing
    return np.array(tokens + [0] * (rows - len(tokens)), np.int32)


def take_features(
    chunks: list[Chunk[Sequence]], runs: list[Run], ops: Ops, shift: int = 0
) -> DeepFeatures | None:
    """Those of the chunks' rows, at every depth. Sequences let go of the items that they have passed.

    With a `shift`, each row gets those of a later one, and nothing is let go.
    """
    rows, features = [], []
    for (sequence, cached, count, *_), run in zip(chunks, runs, strict=True):
        if not sequence.features:
            continue
        for item in sequence.media:
            first, end = item.rows_before(cached + shift), item.rows_before(cached + shift + count)
            if first < end and item.key in sequence.features:
                rows.append(item.rows[first:end] + (run.first_row - cached - shift))
                features.append(sequence.features[item.key][:, first:end])
        ahead = {item.key for item in sequence.media if shift or item.stop > cached + count}
        sequence.features = {key: held for key, held in sequence.features.items() if key in ahead}
    if not rows:
        return None
    joined = features[0] if len(features) == 1 else torch.cat(features, dim=1)
    return DeepFeatures(ops.write(np.concatenate(rows).view(np.int32)).view(torch.int64), joined)
