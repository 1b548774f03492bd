"""A gated delta net in plain PyTorch, a page at a time. It reads the batch on the host."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlook._ops.types import AHEAD, LENGTHS, PAGE_SIZE, Batch, GatedDelta


class Piece(NamedTuple):
    """New tokens within one page. The log has their keys and decays already. All is float32."""

    before: Tensor  # the state at the page's start, [heads, values, keys]
    after: Tensor  # at its end; written if the piece gets there
    log: Tensor  # [PAGE_SIZE, record]
    start: int  # within the page
    queries: Tensor  # [rows, key_heads, head_dim]
    values: Tensor  # [rows, heads, head_dim], which the answers replace
    betas: Tensor  # [rows, heads]


def scan(delta: GatedDelta, piece: Piece) -> None:
    group, state = delta.heads // delta.key_heads, piece.before
    _, keys, updates, decays, _ = piece.log.split(
        delta.layout(delta.key_heads, delta.heads, delta.head_dim)[1], 1
    )
    keys = keys.unflatten(1, (delta.key_heads, -1)).repeat_interleave(group, 1)
    updates, queries = updates.unflatten(1, (delta.heads, -1)), piece.queries.repeat_interleave(group, 1)
    for at in range(piece.start + len(queries)):
        state, row = state * decays[at, :, None, None], at - piece.start
        if row >= 0:
            updates[at] = piece.betas[row, :, None] * (
                piece.values[row] - (state * keys[at, :, None]).sum(-1)
            )
        state = state.addcmul(updates[at, :, :, None], keys[at, :, None])
        if row >= 0:
            piece.values[row] = (state * queries[row, :, None]).sum(-1)
    if piece.start + len(queries) == PAGE_SIZE:
        piece.after.copy_(state)


def runs(batch: Batch) -> Iterator[tuple[int, int, int]]:
    """Each one's cached tokens, table and rows, up to the padding."""
    for (cached, table), rows in groupby(
        zip(*batch.fields[LENGTHS:AHEAD].tolist(), strict=True), lambda row: row[1:]
    ):
        if not (count := sum(length > 0 for length, *_ in rows)):
            return
        yield cached, table, count


def gated_delta(
    x: Tensor,
    gates: Tensor,
    delta: GatedDelta,
    cache: Tensor,
    batch: Batch,
    scan: Callable[[GatedDelta, Piece], None],
) -> Tensor:
    heads, dim = delta.heads, delta.head_dim
    state, (channels, keys, values, *_) = delta.layout(delta.key_heads, heads, dim)
    taps, norm, rates, biases = delta.parameters.split([4 * channels, dim, heads, heads])
    states, logs = (
        cache[:, :state].unflatten(1, (heads, dim, dim)),
        cache[:, state:].unflatten(1, (PAGE_SIZE, -1)),
    )
    inputs, gates = x[:, :channels].float(), gates.float()
    betas, decays = gates[:, :heads].sigmoid(), (rates * F.softplus(gates[:, heads:] + biases)).exp()
    answers, first = inputs.new_zeros(len(x), heads, dim), 0
    for cached, table, count in runs(batch):
        pages = batch.pages[delta.group][table, : (cached + count - 1) // PAGE_SIZE + 1].tolist()
        earlier = [
            logs[pages[at // PAGE_SIZE], at % PAGE_SIZE, None, :channels]
            for at in range(max(cached - 3, 0), cached)
        ]
        seen = F.pad(torch.cat([*earlier, inputs[first : first + count]]), (0, 0, 3 - len(earlier), 0))
        mixed = F.silu(sum(seen[tap : tap + count] * taps[tap::4] for tap in range(4)), inplace=True)  # type: ignore[arg-type]
        pair = mixed[:, : 2 * keys].unflatten(1, (2, -1, dim))
        queries, new_keys = (pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        queries = queries * dim**-0.5
        answers[first : first + count] = mixed[:, 2 * keys :].unflatten(1, (heads, dim))
        # Pages that nobody will read are all page 0, through which the state passes just as well.
        for index in range(cached // PAGE_SIZE, len(pages)):
            start, stop = max(index * PAGE_SIZE, cached), min((index + 1) * PAGE_SIZE, cached + count)
            own, here = (
                slice(start - cached, stop - cached),
                slice(first + start - cached, first + stop - cached),
            )
            log = logs[pages[index], start % PAGE_SIZE :][: stop - start]
            log[:, :channels], log[:, channels : channels + keys] = inputs[here], new_keys[own].flatten(1)
            log[:, channels + keys + values :][:, :heads] = decays[here]
            before = states[pages[index - 1]] if index else torch.zeros_like(states[0])
            page = states[pages[index]], logs[pages[index]], start % PAGE_SIZE
            scan(delta, Piece(before, *page, queries[own], answers[here], betas[here]))
        first += count
    gate = F.silu(x[:, channels : channels + values].float())
    return (F.rms_norm(answers, (dim,), norm, delta.eps).flatten(1) * gate).to(x.dtype)
