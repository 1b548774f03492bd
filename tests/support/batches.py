"""Inputs for single operations, and how their results are compared."""

from dataclasses import fields, is_dataclass, replace

import torch

from fastlook._kernels.attention import PagedAttention
from fastlook._ops.reference import Ops
from fastlook._ops.types import PAGE_SIZE, Batch, LinearSpec, Rotation, Run

BF16, FP16 = torch.bfloat16, torch.float16
REFERENCE = Ops(torch.device("cpu"), torch.float32)


def moved(value, device, dtype=None):
    """A deep copy on `device`, with floats in `dtype` if one is given."""
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
    if isinstance(value, Batch):
        return Batch(
            moved(value.fields, device), moved(value.page_tables, device), value.long_runs, value.one_run
        )
    if isinstance(value, tuple):
        parts = [moved(part, device, dtype) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if is_dataclass(value):
        return replace(value, **{f.name: moved(getattr(value, f.name), device, dtype) for f in fields(value)})
    return value


def assert_rounds_to(actual, expected, dtype, roundings=2):
    """Each row is within a few roundings to `dtype` of the float32 result."""
    actual, expected = actual.float().cpu().flatten(1), expected.float().flatten(1)
    error = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < roundings * torch.finfo(dtype).eps / 2, error


def project_qkv(ops, hidden, norm, attention, table, cache, batch):
    rotation = Rotation(attention, table, cache, batch.slots[0])
    return ops.linear(hidden, attention.qkv, LinearSpec(norm, rotation=rotation))


def attention_kernels(launcher, is_fp8=False):
    paged = PagedAttention(launcher, 32, 8, 128, is_dense=True, is_fp8=is_fp8)
    return [
        variant.kernel for variant in (paged._one_row, paged._any_rows, paged._short_run, paged._long_run)
    ]


def make_batch(sequences, padding=0, short_run=64):
    """A batch over shuffled pages for (cached, new) token counts, and the number of pages that it needs."""
    width = max(-(-(cached + new) // PAGE_SIZE) for cached, new in sequences)
    page_table = 1 + torch.randperm(len(sequences) * width).view(-1, width).int()
    rows, long_runs = [], []
    for table, (cached, new) in enumerate(sequences):
        if new > short_run:
            long_runs.append(Run(len(rows), new, cached, table))
        for place in range(cached, cached + new):
            slot = int(page_table[table, place // PAGE_SIZE]) * PAGE_SIZE + place % PAGE_SIZE
            rows.append((0, place, place + 1, 2 * place, place + 1, cached, table, 0, slot))
    one_run = len(sequences) - len(long_runs) == 1
    columns = torch.tensor(rows + [(0,) * 9] * padding, dtype=torch.int32).T.contiguous()
    return Batch(columns, page_table[None], tuple(long_runs), one_run), page_table.numel() + 1
