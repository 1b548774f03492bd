from dataclasses import replace

import pytest
import torch

from fastlook._kernels.attention import PagedAttention
from fastlook._kernels.launcher import Card, Launcher
from fastlook._kernels.packing import Format, Matrix
from fastlook._ops.types import PAGE_SIZE, Attention, Linear
from tests.support.batches import (
    BF16,
    FP16,
    REFERENCE,
    assert_rounds_to,
    attention_kernels,
    make_batch,
    moved,
)

GAIN = 0.8  # on the usual scale of the scores


def attention_of(heads, kv_heads, head_dim, window, kind=Format.DENSE):
    return Attention(
        Linear(Matrix(kind, 0, 0, None)), heads, kv_heads, head_dim, GAIN * head_dim**-0.5, window
    )


def by_definition(queries, cache, batch, window):
    out = []
    for query, length, table, ahead in zip(queries, batch.lengths, batch.tables, batch.ahead, strict=False):
        places = torch.arange(max(0, length - (window or length)), length + ahead)
        keys, values = cache[batch.pages[0][table][places // PAGE_SIZE], :, :, places % PAGE_SIZE].unbind(1)
        grouped = query.unflatten(0, (keys.shape[1], -1))
        weights = (torch.einsum("kgd,nkd->kgn", grouped, keys) * GAIN / query.shape[-1] ** 0.5).softmax(-1)
        out.append(torch.einsum("kgn,nkd->kgd", weights, values).flatten())
    return torch.stack(out)


def filled_cache(batch, pages, kv_heads, head_dim, dtype, window=None):
    """Random where a sequence has keys, and NaN everywhere else, as in the pages behind its window."""
    cache = torch.full((pages, 2, kv_heads, PAGE_SIZE, head_dim), torch.nan)
    for table in batch.tables.unique():
        own = batch.lengths[(batch.tables == table) & (batch.lengths > 0)]
        first = max(own.min() - window, 0) // PAGE_SIZE * PAGE_SIZE if window else 0
        places = torch.arange(first, own.max())
        held = torch.randn(len(places), 2, kv_heads, head_dim).to(dtype).float()
        cache[batch.pages[0][table][places // PAGE_SIZE], :, :, places % PAGE_SIZE] = held
    return cache


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "window", "sequences"),
    [
        (BF16, 8, 2, 128, None, [(0, 1)]),
        (BF16, 8, 2, 128, None, [(900, 1)]),
        (BF16, 8, 2, 128, None, [(398, 5), (15, 1), (16, 1), (0, 3)]),
        (BF16, 8, 2, 128, None, [(398, 5)]),
        (BF16, 4, 1, 128, None, [(300, 19)]),
        (FP16, 7, 1, 80, 100, [(140, 9)]),
        (FP16, 2, 2, 64, None, [(0, 37)]),
        (BF16, 8, 2, 128, None, [(1100, 33)]),
        (BF16, 6, 1, 64, 150, [(500, 62)]),
        (BF16, 4, 1, 32, None, [(300, 19)]),
        (FP16, 7, 1, 32, 100, [(140, 9)]),
        (BF16, 8, 2, 128, 50, [(398, 5), (20, 1)]),
        (FP16, 2, 2, 64, 220, [(300, 11), (7, 2)]),
        (FP16, 7, 1, 80, None, [(230, 2)]),
        (BF16, 12, 1, 16, None, [(230, 2)]),
        (BF16, 6, 2, 32, 30, [(40, 1), (0, 70), (21, 66)]),
        (BF16, 4, 2, 128, None, [(40, 1), (0, 150), (85, 66)]),
        (FP16, 1, 1, 128, None, [(391, 137)]),
        (FP16, 2, 1, 64, 90, [(230, 140)]),
        (BF16, 2, 1, 256, 100, [(140, 1), (130, 70)]),
        (BF16, 4, 1, 256, None, [(70, 9)]),
        (BF16, 2, 1, 512, None, [(40, 2), (70, 66)]),
        (FP16, 4, 1, 512, None, [(70, 9)]),
        pytest.param(BF16, 32, 8, 128, None, [(2500, 1)], marks=pytest.mark.gpu),
        pytest.param(BF16, 32, 8, 128, None, [(2500, 5)], marks=pytest.mark.gpu),
        pytest.param(BF16, 32, 8, 128, None, [(2336, 33)], marks=pytest.mark.gpu),
        pytest.param(BF16, 8, 4, 256, None, [(3000, 21)], marks=pytest.mark.gpu),
        pytest.param(
            BF16, 32, 8, 128, None, [(9000, 1), (2340, 20), (0, 700), (1000, 300)], marks=pytest.mark.gpu
        ),
        pytest.param(FP16, 9, 3, 64, 200, [(37 * n, 1) for n in range(70)], marks=pytest.mark.gpu),
        pytest.param(BF16, 8, 4, 256, None, [(3000, 2)], marks=pytest.mark.gpu),
    ],
)
def test_attention_over_pages(fast_ops, dtype, heads, kv_heads, head_dim, window, sequences):
    ops = fast_ops(dtype)
    has_long_runs = any(new > ops.short_run for _, new in sequences)
    batch, pages = make_batch(
        sequences, padding=0 if has_long_runs or sum(new for _, new in sequences) == 1 else 2
    )
    cache = filled_cache(batch, pages, kv_heads, head_dim, dtype, window)
    queries = (2 * torch.randn(len(batch.slots[0]), heads, head_dim)).to(dtype).float()
    qkv = torch.cat(
        (queries, cache[batch.slots[0] // PAGE_SIZE, :, :, batch.slots[0] % PAGE_SIZE].flatten(1, 2)), dim=1
    )
    attention = attention_of(heads, kv_heads, head_dim, window)
    rows = sum(new for _, new in sequences)
    expected = by_definition(queries[:rows], cache, batch, window)

    torch.testing.assert_close(
        REFERENCE.attend(qkv, attention, cache, batch)[:rows], expected, atol=1e-4, rtol=0
    )
    inputs = [moved(value, ops.device, dtype) for value in (qkv, attention, cache, batch)]
    for _ in range(2):  # the second call finds the first one's scratch memory
        assert_rounds_to(ops.attend(*inputs)[:rows], expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(32, 8, 128), (28, 4, 128), (32, 32, 128), (16, 8, 128), (9, 3, 64), (16, 4, 256), (8, 2, 512)]
)
@pytest.mark.parametrize(("dtype", "window"), [(BF16, None), (FP16, None), (BF16, 1200), (FP16, 1200)])
def test_turns_and_prompts_at_the_shapes_of_real_models(fast_ops, dtype, shape, window):
    """Each shape is compiled anew, and the emulator cannot show a fault of the compiler."""
    for run in (1300, 1), (1300, 9), (1150, 70):
        test_attention_over_pages(fast_ops, dtype, *shape, window, [run])


@pytest.mark.parametrize(
    ("head_dim", "window", "run", "pictures"),
    [
        (64, 50, (20, 200), [(0, 9), (30, 170)]),
        (256, None, (0, 40), [(3, 40)]),
        (32, 50, (20, 90), [(30, 88)]),
        pytest.param(256, 1024, (900, 1200), [(7, 1127)], marks=pytest.mark.gpu),
    ],
)
def test_a_pictures_rows_see_one_another(fast_ops, head_dim, window, run, pictures):
    ops, (batch, pages) = fast_ops(BF16), make_batch([run], short_run=0)
    for start, stop in pictures:
        batch.ahead[start:stop] = torch.arange(stop - start).flip(0)
    batch.long_runs = (batch.long_runs[0]._replace(two_way=stop - start),)
    attention = replace(attention_of(2, 1, head_dim, window), two_way="within", layout="q")
    cache = filled_cache(batch, pages, 1, head_dim, BF16, window)
    queries = (2 * torch.randn(run[1], 2, head_dim)).bfloat16().float()
    actual = ops.attend(*(moved(value, ops.device, BF16) for value in (queries, attention, cache, batch)))
    assert_rounds_to(actual, by_definition(queries, cache, batch, window), BF16)


def test_a_t4_gets_a_block_that_fits_its_shared_memory(fast_ops):
    launcher = fast_ops(FP16).launcher
    launcher.card = Card(75, 40, 64 * 1024)
    assert all(kernel.shared_bytes < 63 * 1024 for kernel in attention_kernels(launcher))


def test_windows_of_patches(fast_ops):
    ops, sizes = fast_ops(BF16), [64, 16, 64, 4]
    parts = torch.randn(sum(sizes), 3, 4, 80).bfloat16()
    actual = ops.attend_windows(*parts.to(ops.device).unbind(1), sizes)
    assert_rounds_to(actual, REFERENCE.attend_windows(*parts.float().unbind(1), sizes), BF16)


@pytest.mark.parametrize(
    ("dtype", "tiles", "rows", "head_dim"),
    [(BF16, 2, 145, 64), (FP16, 1, 70, 72), (BF16, 3, 17, 16), (BF16, 1, 660, 80)],
)
def test_attention_within_tiles(fast_ops, dtype, tiles, rows, head_dim):
    ops, parts = fast_ops(dtype), (1.5 * torch.randn(tiles, rows, 3, 2, head_dim)).to(dtype)
    actual = ops.attend_patches(*parts.to(ops.device).unbind(2))
    assert_rounds_to(
        actual.flatten(0, 1), REFERENCE.attend_patches(*parts.float().unbind(2)).flatten(0, 1), dtype
    )


@pytest.mark.parametrize("multiprocessors", [3, 16])
@pytest.mark.parametrize("rows", [1, 5])
def test_blocks_merge_their_parts_and_leave_the_mailboxes_empty(fast_ops, multiprocessors, rows):
    ops, attention = fast_ops(BF16), attention_of(4, 1, 32, None, Format.INT4)
    ops.launcher.card = ops.launcher.card._replace(multiprocessors=multiprocessors)
    batch, pages = make_batch([(3300, rows)])
    cache = filled_cache(batch, pages, 1, 32, BF16)
    queries = (2 * torch.randn(rows, 4, 32)).bfloat16().float()
    actual = ops.attend(*(moved(value, ops.device, BF16) for value in (queries, attention, cache, batch)))
    assert_rounds_to(actual, by_definition(queries, cache, batch, None), BF16)
    assert not any(paged._mailboxes.any() for paged in ops._paged.values())


def test_a_long_sequence_is_split_in_a_batch_that_fills_the_card(fast_ops):
    ops, attention = fast_ops(BF16), attention_of(4, 1, 32, None)
    batch, pages = make_batch(
        [(4200, 1)] + [(20 * n, 1) for n in range(2 * ops.launcher.card.multiprocessors)]
    )
    cache, queries = (
        filled_cache(batch, pages, 1, 32, BF16),
        torch.randn(len(batch.lengths), 4, 32).bfloat16().float(),
    )
    actual = ops.attend(*(moved(value, ops.device, BF16) for value in (queries, attention, cache, batch)))
    assert_rounds_to(actual, by_definition(queries, cache, batch, None), BF16)
    assert not any(paged._mailboxes.any() for paged in ops._paged.values())


def test_no_more_blocks_wait_for_one_another_than_a_small_card_can_hold():
    class Recorder(Launcher):
        def __call__(self, kernel, grid, queries, stride, rows, row_step, splits, *rest):
            self.splits = splits

    launcher = Recorder(Card(86, 10, 100 * 1024), torch.device("cpu"), FP16, pdl=False)
    queries, (batch, _) = torch.empty(2, 12, 128), make_batch([(2000, 1), (2000, 1)])
    PagedAttention(launcher, 12, 2, 128)(
        queries, None, batch.lengths, batch.cached, batch.tables, batch.pages[0], None, 1.0, False, queries
    )
    assert launcher.splits == 10
