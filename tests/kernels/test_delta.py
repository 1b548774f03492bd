"""Gated delta nets on every backend, against the rule applied a token at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastlook._ops.cpu import CpuOps
from fastlook._ops.types import LENGTHS, PAGE_SIZE, Batch, GatedDelta, Run
from tests.cpu.processors import cpu_ops
from tests.support.batches import BF16, FP16, REFERENCE, assert_rounds_to, moved

EPS = 1e-6


def by_definition(x, delta):
    heads, dim, group = delta.heads, delta.head_dim, delta.heads // delta.key_heads
    keys = delta.key_heads * dim
    channels = 2 * keys + heads * dim
    taps, norm, rates, biases = delta.parameters.split([4 * channels, dim, heads, heads])
    inputs, gates, b, a = x.split([channels, heads * dim, heads, heads], 1)
    mixed = F.silu(F.conv1d(F.pad(inputs.T, (3, 0)), taps.view(-1, 1, 4), groups=channels)).T
    q, k, v = (each.unflatten(1, (-1, dim)) for each in mixed.split([keys, keys, heads * dim], 1))
    q, k = (
        (each * (each.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(group, 1) for each in (q, k)
    )
    state, out = torch.zeros(heads, dim, dim), []
    for t in range(len(x)):
        state = state * (rates * F.softplus(a[t] + biases)).exp()[:, None, None]
        update = b[t].sigmoid()[:, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
        state = state + update[:, :, None] * k[t][:, None]
        out.append(torch.einsum("hvk,hk->hv", state, q[t]) / dim**0.5)
    return F.rms_norm(torch.stack(out), (dim,), norm, EPS).flatten(1) * F.silu(gates)


def check(ops, shape, steps):
    """A step lists (sequence, cached, rows). A run that starts before the last one ended rolls it back."""
    key_heads, heads, dim = shape
    state, record = GatedDelta.layout(*shape)
    parts = (
        0.5 * torch.randn(4 * record[0]),
        1 + 0.2 * torch.randn(dim),
        -(1.5 * torch.randn(heads) - 3).exp(),
    )
    delta = GatedDelta(key_heads, heads, dim, torch.cat((*parts, torch.randn(heads))), EPS)
    runs = [run for step in steps for run in step]
    count, width = 1 + max(run[0] for run in runs), max(sum(run[1:]) for run in runs) // PAGE_SIZE + 1
    pages, tokens = torch.zeros(count, width, dtype=torch.int32), [torch.empty(0)] * count
    free = iter(range(1, count * width + 1))
    cache = torch.full((count * width + 1, state + PAGE_SIZE * sum(record)), torch.nan, device=ops.device)
    for step in steps:
        fields, long_runs, inputs = [], [], []
        for table, cached, rows in step:
            for page in range(max((cached + rows - 6) // PAGE_SIZE - 1, 0), -(-(cached + rows) // PAGE_SIZE)):
                pages[table, page] = pages[table, page] or next(free)  # a long run's first pages stay holes
            inputs.append(torch.randn(rows, record[0] + heads * (dim + 2)).to(ops.dtype).float())
            tokens[table] = torch.cat((tokens[table][:cached], inputs[-1]))
            if rows > ops.short_run:
                long_runs.append(Run(len(fields), rows, cached, table))
            fields += [(0,) * LENGTHS + (at + 1, cached, table, 0, 0) for at in range(cached, cached + rows)]
        real, padding = len(fields), 0 if long_runs else 2
        columns = F.pad(torch.tensor(fields).int(), (0, 0, 0, padding)).T.contiguous()
        x = moved(F.pad(torch.cat(inputs), (0, 0, 0, padding)), ops.device, ops.dtype)
        batch = moved(Batch(columns, pages[None], tuple(long_runs)), ops.device)
        actual = ops.gated_delta(x, x[:, -2 * heads :], moved(delta, ops.device), cache, batch)[:real]
        expected = torch.cat([by_definition(tokens[table], delta)[cached:] for table, cached, _ in step])
        if ops.dtype == torch.float32:
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        else:
            assert_rounds_to(actual[None], expected[None], ops.dtype)
            assert_rounds_to(actual, expected, ops.dtype, 8)  # the norm magnifies a row whose terms cancel


STEPS = [
    [(0, 0, 14), (1, 0, 2), (2, 0, 99)],
    [(0, 14, 5), (1, 2, 1), (2, 99, 1)],
    [(0, 15, 1), (1, 3, 45), (2, 100, 76)],  # after four rejected drafts
    [(0, 16, 1), (2, 176, 1), (1, 48, 80)],
    [(1, 128, 3)],
]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (BF16, (1, 2, 32)),
        (FP16, (1, 3, 64)),
        (BF16, (1, 1, 128)),
        *(pytest.param(BF16, (16, heads, 128), marks=pytest.mark.gpu) for heads in (16, 32, 48)),
    ],
)
def test_the_kernels(fast_ops, dtype, shape):
    check(fast_ops(dtype), shape, STEPS)


@pytest.mark.parametrize(
    "ops", [REFERENCE, CpuOps(torch.device("cpu"), torch.float32)], ids=["reference", "cpu"]
)
def test_in_float32(ops):
    torch.manual_seed(0)
    check(ops, (2, 4, 32), [sorted(step, key=lambda run: run[2] > 1) for step in STEPS])


@pytest.mark.parametrize("level", ["native", "plain"])
def test_on_a_cpu_in_bfloat16(level):
    torch.manual_seed(0)
    check(cpu_ops(BF16, level), (2, 6, 64), [sorted(step, key=lambda run: run[2] > 1) for step in STEPS])
