import pytest
import torch

from fastlook._ops.types import PAGE_SIZE, Attention, Linear, Norm
from tests.cpu.checks import assert_matches
from tests.cpu.processors import BF16, FP16, FP32, VARIANTS, cpu_ops
from tests.support.batches import REFERENCE, make_batch, moved, project_qkv

HIDDEN = 40


def make_attention(ops, heads, kv_heads, head_dim, window, normed):
    """The same layer for `ops` and for the reference."""
    weight = (torch.randn((heads + 2 * kv_heads) * head_dim, HIDDEN) / HIDDEN**0.5).to(ops.dtype)
    norm, q_norm, k_norm = (
        Norm((torch.rand(n) + 0.5).to(ops.dtype), 0.1) for n in (HIDDEN, head_dim, head_dim)
    )
    rest = (heads, kv_heads, head_dim, 0.7 * head_dim**-0.5, window, *((q_norm, k_norm) if normed else ()))
    return norm, Attention(ops.prepare(weight), *rest), moved(Attention(Linear(weight), *rest), "cpu", FP32)


def make_cache(batch, pages, sequences, kv_heads, head_dim, dtype):
    """Every slot that no sequence has written holds a NaN."""
    cache = torch.full((pages, 2, kv_heads, PAGE_SIZE, head_dim), torch.nan, dtype=dtype)
    for table, (cached, _) in enumerate(sequences):
        places = torch.arange(cached)
        held = torch.randn(cached, 2, kv_heads, head_dim).to(dtype)
        cache[batch.pages[0][table, places // PAGE_SIZE], :, :, places % PAGE_SIZE] = held
    return cache


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "normed", "dtype", "level"),
    [
        (9, 3, 64, None, False, BF16, "native"),
        (4, 2, 24, 70, True, BF16, "native"),
        (4, 2, 24, 70, True, BF16, "vectors"),
        (4, 1, 10, 300, True, BF16, "plain"),
        (2, 2, 128, None, True, FP16, "native"),
        (7, 1, 18, 5, False, FP32, "native"),
        (2, 1, 256, None, True, BF16, "native"),
    ],
)
@pytest.mark.parametrize(
    "sequences",
    [[(0, 1), (15, 1), (16, 1), (255, 1), (256, 1), (600, 1)], [(40, 1), (0, 131), (333, 70), (9, 2)]],
)
def test_a_step_matches_the_reference(sequences, heads, kv_heads, head_dim, window, normed, dtype, level):
    ops = cpu_ops(dtype, level)
    norm, attention, wide = make_attention(ops, heads, kv_heads, head_dim, window, normed)
    batch, pages = make_batch(sequences, short_run=ops.short_run)
    cache = make_cache(batch, pages, sequences, kv_heads, head_dim, dtype)
    expected_cache, hidden = moved(cache, "cpu", FP32), torch.randn(len(batch.slots[0]), HIDDEN).to(dtype)
    pairs = head_dim // 2 if head_dim < 256 else 32
    table = ops.rotary_table(batch.positions, torch.rand(pairs), torch.arange(pairs) % 3, 1.1)

    qkv = project_qkv(ops, hidden, norm, attention, table, cache, batch)
    assert_matches(
        qkv,
        project_qkv(REFERENCE, hidden.float(), moved(norm, "cpu", FP32), wide, table, expected_cache, batch),
        3,
    )
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    written = cache[batch.slots[0] // PAGE_SIZE, :, :, batch.slots[0] % PAGE_SIZE]
    assert torch.equal(written.flatten(1, 2), qkv[:, heads:])
    expected = REFERENCE.attend(qkv.float(), wide, cache.float(), batch)
    assert_matches(ops.attend(qkv, attention, cache, batch), expected)


def test_padding_rows_attend_to_nothing():
    ops = cpu_ops(BF16)
    _, attention, _ = make_attention(ops, 9, 3, 64, None, False)
    batch, pages = make_batch([(20, 1)], padding=2)
    cache = make_cache(batch, pages, [(21, 0)], 3, 64, BF16)
    out = ops.attend(torch.randn(3, 15, 64).to(BF16), attention, cache, batch)
    assert out[0].any() and not out[1:].any()


@pytest.mark.parametrize(("dtype", "level"), VARIANTS)
@pytest.mark.parametrize("head_dim", [72, 7])
def test_patches_attend_within_their_tile(dtype, level, head_dim):
    ops = cpu_ops(dtype, level)
    for tiles, patches in ((1, 1), (3, 1), (2, 64), (3, 145)):
        qkv = (torch.randn(tiles, patches, 9, head_dim) * 1.5).to(dtype)
        expected = REFERENCE.attend_patches(*qkv.float().chunk(3, dim=2))
        assert_matches(ops.attend_patches(*qkv.chunk(3, dim=2)).flatten(0, 1), expected.flatten(0, 1))
    expected = REFERENCE.attend_windows(*qkv[0].float().chunk(3, dim=1), [100, 1, 44])
    assert_matches(ops.attend_windows(*qkv[0].chunk(3, dim=1), [100, 1, 44]), expected)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_huge_scores_stay_finite_and_a_nan_shows(dtype):
    ops = cpu_ops(dtype)
    queries, keys, values = (torch.randn(1, 100, 3, 72).to(dtype) for _ in range(3))
    assert torch.allclose(ops.attend_patches(keys * 1e4, keys, values), values)
    keys[0, 70, 1, 5] = torch.nan
    spoiled = ops.attend_patches(queries, keys, values).isnan()
    assert spoiled[0, :, 1].all() and not spoiled[0, :, ::2].any()
