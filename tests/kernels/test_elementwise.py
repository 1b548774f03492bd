import numpy as np
import pytest
import torch
from PIL import Image

from fastlook._kernels.rowwise import Source, transform_rows
from fastlook._ops.types import LENGTHS, NO_DRAFT, TOKENS, Attention, Batch, Norm, PostNorm
from tests.support.batches import BF16, FP16, REFERENCE, assert_rounds_to, make_batch, moved


@pytest.mark.parametrize("kind", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("size", "new_size"),
    [
        ((97, 61), (24, 24)),
        ((13, 9), (40, 31)),
        ((1, 1), (8, 8)),
        ((313, 1), (20, 3)),
        ((20, 30), (20, 11)),
        ((2, 639), (8, 8)),
        pytest.param((1024, 768), (2048, 1536), marks=pytest.mark.gpu),
        pytest.param((4000, 3000), (336, 336), marks=pytest.mark.gpu),
    ],
)
def test_resizing_equals_pillow_bit_for_bit(fast_ops, kind, size, new_size):
    ops = fast_ops(BF16)
    pixels = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    expected = Image.fromarray(pixels).resize(new_size, Image.Resampling[kind.upper()])
    assert np.array_equal(ops.resize(ops.place_pixels(pixels), *new_size, kind).cpu(), expected)


def test_embedding_resolves_tokens_that_are_still_on_the_device(fast_ops):
    ops, table = fast_ops(BF16), torch.randn(50, 48).bfloat16()
    tokens, sampled = torch.tensor([7, -2, 0, -1, -3]).int(), torch.tensor([30, 49, -1]).int()
    for each in (ops, REFERENCE):
        given = [moved(tensor, each.device) for tensor in (tokens, sampled, table)]
        assert torch.equal(each.embed(*given).cpu(), table[[7, 49, 0, 30, 0]])
        assert given[0].tolist() == [7, 49, 0, 30, 0]
        assert torch.equal(each.embed(*given, scale=1.5).cpu(), 1.5 * table[[7, 49, 0, 30, 0]])


@pytest.mark.parametrize("shape", [(1,), (8, 5), (10, 64), (10, 65)])
def test_words_reach_the_device_and_come_back(fast_ops, shape):
    ops, words = fast_ops(BF16), np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    held = torch.zeros(shape, dtype=torch.int32, device=ops.device)
    assert ops.write(words, held) is held
    back = ops.download(ops.write(words))
    assert held.tolist() == words.tolist()  # which also waits for the download
    assert back.tolist() == words.tolist()


def test_drafts_are_accepted_and_the_next_rows_move_back_by_those_that_were_not(fast_ops):
    torch.manual_seed(1)
    assumed, _ = make_batch([(33, 2), (7, 1), (18, 1), (20, 1)])
    torch.manual_seed(1)
    expected, _ = make_batch([(31, 2), (7, 1), (18, 1), (17, 1)])
    assumed.fields[TOKENS] = torch.tensor([-1, 40, -5, -6, -8])
    sampled = torch.tensor([5, 9, 7, 8, 3, 1, 2, 6, 5, 6, 4]).int()
    drafts = torch.tensor([5, 6, 7, NO_DRAFT, NO_DRAFT, 1, NO_DRAFT, 4, 5, 6, NO_DRAFT]).int()
    moves = torch.tensor([[0, 0, 3], [1, 0, 3], [3, 5, 1], [4, 7, 3]]).int()
    for ops in (fast_ops(BF16), REFERENCE):
        accepted, batch = (
            ops.accept(sampled.to(ops.device), drafts.to(ops.device)),
            moved(assumed, ops.device),
        )
        assert accepted[[0, 4, 5, 7]].tolist() == [1, 0, 1, 0]
        # A second cache group, on other pages.
        batch = Batch(
            torch.cat((batch.fields, batch.fields[-1:] + 1600)),
            torch.cat((batch.page_tables, batch.page_tables + 100)),
        )
        ops.rebase(batch, moves.to(ops.device), accepted)
        assert batch.fields[TOKENS].tolist() == [-2, 40, -5, -7, -8]
        assert (assumed.positions - batch.positions.cpu()).tolist() == [[2, 2, 0, 0, 3]] * 3
        assert batch.fields[LENGTHS:-1].tolist() == expected.fields[LENGTHS:].tolist()
        assert (batch.slots[1] - batch.slots[0]).tolist() == [1600] * 5


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 1152), (FP16, 40)])
def test_layer_norm_of_rows_far_from_zero(fast_ops, dtype, width):
    ops, (weight, bias) = fast_ops(dtype), torch.randn(2, width).to(dtype).float()
    given = (30 + torch.randn(3, width)).to(dtype).float(), Norm(weight, 1e-2), bias
    actual = ops.layer_norm(*(moved(value, ops.device, dtype) for value in given))
    assert_rounds_to(actual, REFERENCE.layer_norm(*given), dtype, roundings=1)


def test_quick_gelu(fast_ops):
    ops, x = fast_ops(BF16), (30 * torch.randn(5, 72)).bfloat16()
    expected = REFERENCE.activate(x.float(), "quick_gelu")
    assert_rounds_to(ops.activate(x.to(ops.device), "quick_gelu"), expected, BF16, roundings=1)


def test_rotating_part_of_a_row_leaves_the_rest(fast_ops):
    ops, x, table = fast_ops(FP16), torch.randn(5, 9, 72).half(), torch.randn(5, 36, 2)
    expected, actual = x.float(), x.to(ops.device)
    REFERENCE.rotate(expected[:, :6], table)
    ops.rotate(actual[:, :6], table.to(ops.device))
    assert_rounds_to(actual, expected, FP16, roundings=1)


def test_a_towers_heads_are_normed_and_rotated(fast_ops):
    ops, x, table = fast_ops(FP16), torch.randn(5, 48, 64).half(), torch.randn(5, 32, 2)
    expected, actual, norm = x.float(), x.to(ops.device), Norm(torch.randn(64).half().float(), 0.1)
    REFERENCE.norm_and_rotate(expected[:, 16:32], norm, table)
    ops.norm_and_rotate(actual[:, 16:32], moved(norm, ops.device, FP16), table.to(ops.device))
    assert_rounds_to(actual, expected, FP16)


def test_rows_become_fp8_at_full_range(fast_ops):
    ops, x = fast_ops(BF16), (torch.randn(3, 1200) * torch.tensor([[1e-3], [1], [300]])).bfloat16()
    codes, scales = transform_rows(ops.launcher, x.to(ops.device), Source.AS_IS, to_fp8=True)
    assert codes.float().abs().amax(1).tolist() == [448] * 3
    assert_rounds_to(codes.float() * scales, x, torch.float8_e4m3fn, roundings=0.5)


@pytest.mark.parametrize(("dtype", "width", "count"), [(BF16, 2816, 2), (FP16, 40, 1), (BF16, 256, 1)])
def test_results_join_the_residual_after_their_norms(fast_ops, dtype, width, count):
    ops, (residual, *results) = fast_ops(dtype), (3 * torch.randn(1 + count, 3, width)).to(dtype).float()
    last, *own = (Norm(weight, 0.1) for weight in torch.randn(3, width).to(dtype).float())
    post = PostNorm(last, torch.tensor([0.75]), tuple(own)) if count == 2 else PostNorm(last)
    actual = ops.add_normed(*(moved(value, ops.device, dtype) for value in (residual, post, *results)))
    assert_rounds_to(actual, REFERENCE.add_normed(residual, post, *results), dtype)


def test_capped_logits(fast_ops):
    ops, logits = fast_ops(BF16), 40 * torch.randn(2, 300)
    actual = ops.cap_logits(moved(logits, ops.device), 30)
    torch.testing.assert_close(actual.cpu(), 30 * (logits / 30).tanh(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layout", "head_dim", "pairs", "caches"),
    [("qgkv", 256, 32, True), ("qk", 512, 256, True), ("q", 256, 128, True), ("qkv", 72, 36, False)],
)
def test_heads_of_every_layout_are_normed_turned_and_cached(fast_ops, layout, head_dim, pairs, caches):
    ops, norms = fast_ops(BF16), [Norm(weight, 0.1) for weight in torch.randn(3, head_dim).bfloat16().float()]
    k_norm, v_norm = norms[1] if "k" in layout else None, norms[2] if layout in ("qk", "qkv") else None
    attention = Attention(None, 4, 2, head_dim, 1, None, norms[0], k_norm, 0, v_norm, layout)
    y = (
        torch.randn(3, sum({"q": 4, "g": 4, "k": 2, "v": 2}[name] for name in layout), head_dim)
        .bfloat16()
        .float()
    )
    places = (torch.ones(3, 2, 2, 16, head_dim), torch.tensor([17, 40, 18]).int()) if caches else (None, None)
    given = y, attention, torch.randn(3, pairs, 2), *places
    fast = [moved(value, ops.device, None if at == 2 else BF16) for at, value in enumerate(given)]
    gates, actual = y[:, 1:8:2].clone(), ops.rotate_and_cache(*fast)
    assert_rounds_to(actual, REFERENCE.rotate_and_cache(*given), BF16)
    if caches:
        assert_rounds_to(fast[3], given[3], BF16)
    if layout == "qgkv":
        attended = torch.randn(3, 4 * head_dim).bfloat16()
        gated = ops.gate_heads(moved(attended, ops.device), fast[0][:, 1:8:2])
        assert_rounds_to(gated, attended * gates.sigmoid().flatten(1), BF16)
