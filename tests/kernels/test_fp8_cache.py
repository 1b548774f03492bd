import pytest
import torch

from fastlook._ops import fp8_cache
from fastlook._ops.types import PAGE_SIZE
from tests.kernels.test_attention import attention_of, by_definition, filled_cache
from tests.support.batches import BF16, FP16, REFERENCE, assert_rounds_to, make_batch, moved


def unwritten(pages, kv_heads, head_dim):
    """Every code and every scale is a NaN."""
    return torch.full((pages, 2, kv_heads, PAGE_SIZE * (head_dim + 4)), 255, dtype=torch.uint8)


@pytest.mark.parametrize(("dtype", "head_dim", "pairs"), [(BF16, 256, 32), (FP16, 80, 40)])
def test_rows_of_any_size_are_written_as_the_reference_writes_them(fast_ops, dtype, head_dim, pairs):
    ops, attention = fast_ops(dtype), attention_of(2, 2, head_dim, None)
    sizes = torch.tensor([1e-3, 1, 0, 5e3, 1, 40])[:, None, None]
    heads = (sizes * torch.randn(6, 6, head_dim) ** 3 / 9).clamp(-2e4, 2e4).to(dtype)
    heads[4, 5, 7] = torch.nan
    angles, slots = torch.rand(6, pairs), torch.tensor([3, 15, 16, 40, 41, 47], dtype=torch.int32)
    inputs = heads, attention, torch.stack((angles.cos(), angles.sin()), -1), unwritten(3, 2, head_dim), slots
    *inputs, cache, on_device = moved(inputs, ops.device)
    rows = ops.rotate_and_cache(*inputs, cache, on_device)[:, 2:].unflatten(1, (2, 2)).cpu()

    fp8_cache.write(expected := unwritten(3, 2, head_dim), slots, rows)
    actual, expected = (fp8_cache.widened(each.cpu(), torch.float32) for each in (cache, expected))
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.isclose(actual, expected, 1e-6, 0, equal_nan=True).float().mean() > 0.999  # but for ties
    held = actual[slots // PAGE_SIZE, :, :, slots % PAGE_SIZE]
    assert held[4, 1, 1].isnan().all()
    bound = rows.float().abs() / 16 + rows.float().abs().amax(-1, keepdim=True) * 3e-6
    assert not ((held - rows).abs() > bound).any()


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "window", "sequences"),
    [
        (BF16, 4, 2, 128, None, [(398, 5), (15, 1), (16, 1), (0, 3), (37, 66)]),
        (FP16, 7, 1, 80, 50, [(140, 9)]),
        (FP16, 7, 1, 80, 50, [(140, 1), (100, 70)]),
        pytest.param(BF16, 16, 8, 128, None, [(2200 + n, 1) for n in range(40)], marks=pytest.mark.gpu),
        pytest.param(BF16, 32, 8, 128, None, [(2500, 1)], marks=pytest.mark.gpu),
        pytest.param(BF16, 32, 8, 128, None, [(2500, 4)], marks=pytest.mark.gpu),
        pytest.param(BF16, 8, 2, 512, None, [(900, 1), (300, 90)], marks=pytest.mark.gpu),
        pytest.param(BF16, 16, 4, 256, None, [(2336, 33)], marks=pytest.mark.gpu),
    ],
)
def test_attention_over_fp8_pages(fast_ops, dtype, heads, kv_heads, head_dim, window, sequences):
    ops, (batch, pages) = fast_ops(dtype), make_batch(sequences)
    plain = filled_cache(batch, pages, kv_heads, head_dim, dtype, window).permute(0, 3, 1, 2, 4).flatten(0, 1)
    plain[:, 1] *= 1000 * torch.rand(len(plain), kv_heads, 1)  # far beyond fp8's own range
    slots, cache = (~plain[:, 0, 0, 0].isnan()).nonzero()[:, 0], unwritten(pages, kv_heads, head_dim)
    fp8_cache.write(cache, slots, plain[slots])
    queries = (2 * torch.randn(len(batch.lengths), heads, head_dim)).to(dtype).float()
    attention = attention_of(heads, kv_heads, head_dim, window)
    expected = by_definition(queries, fp8_cache.widened(cache, torch.float32), batch, window)

    assert_rounds_to(REFERENCE.attend(queries, attention, cache, batch), expected, torch.float32, 100)
    actual = ops.attend(*(moved(value, ops.device, dtype) for value in (queries, attention, cache, batch)))
    assert_rounds_to(actual, expected, dtype, 3 if batch.long_runs else 2)  # whose keys are rounded again


def test_one_model_may_have_caches_of_both_kinds(fast_ops):
    ops, (batch, pages), attention = (
        fast_ops(BF16),
        make_batch([(20, 1), (5, 1)]),
        attention_of(4, 2, 128, None),
    )
    fp8_cache.write(
        cache := unwritten(pages, 2, 128), torch.arange(16 * pages), torch.randn(16 * pages, 2, 2, 128)
    )
    queries = torch.randn(2, 4, 128).bfloat16().float()
    for each in cache, fp8_cache.widened(cache, BF16).float():
        actual = ops.attend(*(moved(value, ops.device, BF16) for value in (queries, attention, each, batch)))
        assert_rounds_to(actual, REFERENCE.attend(queries, attention, each, batch), BF16)
