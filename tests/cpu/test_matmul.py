from dataclasses import replace

import pytest
import torch

from fastlook._ops import cpu_matmul
from fastlook._ops.types import Linear, LinearSpec, Norm
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import Fp8Weight
from tests.cpu.checks import assert_matches
from tests.cpu.processors import BF16, FP16, FP32, VARIANTS, cpu_ops
from tests.kernels.test_linear import random_weight
from tests.support.batches import REFERENCE, assert_rounds_to, moved

ROWS = (1, 2, 7, 70)  # one, the tiles' remainders, and enough to leave the fused kernel


def make_weight(kind, group, rows, columns, dtype, ordered=False):
    # Columns of unequal size and a mean far from zero make each group's scale and zero matter.
    dense = (torch.randn(rows, columns) + 0.5) * torch.linspace(0.5, 2, columns) / columns**0.5
    if kind == "dense":
        return dense.to(dtype)
    if kind in ("nf4", "nvfp4"):
        return random_weight(f"nf4/{group}" if group else kind, rows, columns, dtype)
    if kind == "fp8" and group:
        codes, scales = (
            make_weight(kind, None, rows, columns, dtype).codes,
            torch.rand(rows, -(-columns // group)),
        )
        return Fp8Weight(codes, (0.5 + scales) / 100 / columns**0.5, group)
    weight = make_quantizer(Scheme(kind, group))(dense)
    if kind == "fp8":
        return weight
    zeros = weight.zeros + torch.rand(weight.zeros.shape).half()
    return replace(weight, zeros=zeros, order=torch.randperm(columns).int() if ordered else None)


def both(ops, weight, biased=True):
    bias = torch.randn(weight.shape[0]).to(ops.dtype) if biased else None
    dense = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()
    return ops.prepare(weight, bias), Linear(dense, moved(bias, "cpu", FP32))


@pytest.mark.parametrize(
    ("kind", "group", "shape", "ordered", "dtype", "level"),
    [
        ("dense", None, (37, 576), False, BF16, "native"),
        ("dense", None, (6, 45), False, BF16, "plain"),
        ("dense", None, (1, 1), False, FP16, "native"),
        ("dense", None, (35, 83), False, FP16, "plain"),
        ("dense", None, (35, 83), False, FP32, "native"),
        ("int8", -1, (50, 576), False, BF16, "native"),
        ("int8", -1, (9, 77), True, FP32, "plain"),
        ("int8", 128, (21, 960), True, FP16, "native"),
        ("int8", 32, (21, 72), False, FP32, "native"),
        ("int4", 128, (50, 576), False, BF16, "native"),
        ("int4", 128, (50, 960), True, BF16, "plain"),
        ("int4", 256, (19, 960), True, FP32, "native"),
        ("int4", 64, (19, 130), False, FP32, "plain"),
        ("int4", 32, (19, 576), False, FP16, "native"),
        ("int4", -1, (19, 50), False, FP32, "native"),
        ("int4", 128, (19, 48), False, FP32, "native"),
        ("fp8", None, (19, 576), False, BF16, "native"),
        ("fp8", None, (19, 41), False, FP32, "plain"),
        ("fp8", 128, (19, 576), False, BF16, "native"),
        ("fp8", 32, (19, 73), False, FP32, "plain"),
        ("nf4", 64, (19, 200), False, BF16, "native"),
        ("nf4", 32, (19, 96), False, FP32, "plain"),
        ("nvfp4", None, (19, 208), False, FP32, "native"),
        ("nvfp4", None, (19, 48), False, BF16, "plain"),
    ],
)
def test_a_product_matches_the_dequantized_one(kind, group, shape, ordered, dtype, level):
    ops = cpu_ops(dtype, level)
    linear, dense = both(ops, make_weight(kind, group, *shape, dtype, ordered), biased=shape[0] > 1)
    for rows in ROWS:
        x = torch.randn(rows, shape[1]).to(dtype)
        assert_matches(ops.matmul(x, linear), REFERENCE.matmul(x.float(), dense))


@pytest.mark.parametrize(("dtype", "level"), VARIANTS)
def test_fused_norms_and_epilogues(dtype, level):
    ops = cpu_ops(dtype, level)
    linear, dense = both(ops, make_weight("int4", 64, 86, 200, dtype, ordered=True))
    norm = Norm((torch.rand(200) + 0.5).to(dtype), 0.3)
    wide = moved(norm, "cpu", FP32)
    for rows, gate in zip(ROWS, ("silu", "gelu_tanh", "gelu", "gelu_tanh"), strict=True):
        x, residual = torch.randn(rows, 200).to(dtype), torch.randn(rows, 86).to(dtype)
        added = REFERENCE.linear(x.float(), dense, LinearSpec(residual=moved(residual, "cpu", FP32)))
        assert_matches(ops.linear(x, linear, LinearSpec(residual=residual)), added)
        assert_matches(
            ops.linear(x, linear, LinearSpec(norm, gate)),
            REFERENCE.linear(x.float(), dense, LinearSpec(wide, gate)),
            4,
        )
        logits, expected = (
            ops.linear(x, linear, LinearSpec(norm, logits=True)),
            REFERENCE.linear(x.float(), dense, LinearSpec(wide, logits=True)),
        )
        assert_matches(logits if rows < 70 else logits.to(dtype), expected)


def test_a_wrong_zero_point_fails_the_comparison():
    ops, weight = cpu_ops(BF16), make_weight("int4", 128, 50, 576, BF16)
    _, dense = both(ops, weight, biased=False)
    weight.zeros[:, -1] += 1
    x = torch.randn(2, 576).to(BF16)
    with pytest.raises(AssertionError):
        assert_matches(ops.matmul(x, ops.prepare(weight)), REFERENCE.matmul(x.float(), dense))


def test_every_finite_fp8_code_is_read_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = Fp8Weight(codes[codes.float().isfinite()][:, None], torch.ones(254))
    ops = cpu_ops(FP32)
    assert torch.equal(ops.matmul(torch.ones(1, 1), ops.prepare(weight)), weight.dequantize().T)


def test_a_large_matrix_is_unpacked_in_blocks(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_UNPACKED_WEIGHTS", 1)
    ops = cpu_ops(BF16, "vectors")
    linear, dense = both(ops, make_weight("int8", 32, 1100, 64, BF16))
    x = torch.randn(70, 64).to(BF16)
    assert_rounds_to(ops.matmul(x, linear), REFERENCE.matmul(x.float(), dense), BF16)


@pytest.mark.parametrize(("kind", "shape"), [("dense", (301, 4090)), ("fp8", (33, 41)), ("nvfp4", (64, 48))])
def test_long_prompts_are_split_among_threads_and_added_once(set_threads, kind, shape):
    set_threads(3)
    ops = cpu_ops(BF16)
    linear, dense = both(ops, make_weight(kind, None, *shape, BF16))
    for rows in (31, 32, 1039):
        x, residual = torch.randn(rows, shape[1]).to(BF16), torch.randn(rows, shape[0]).to(BF16)
        expected = REFERENCE.matmul(x.float(), dense) + residual
        assert_matches(ops.linear(x, linear, LinearSpec(residual=residual)), expected)


def test_a_row_is_the_same_in_any_batch_and_on_any_threads(set_threads):
    ops = cpu_ops(FP32)
    linear, _ = both(ops, make_weight("int4", 256, 19, 960, FP32, ordered=True))
    x = torch.randn(63, 960)
    set_threads(1)
    alone = torch.cat([ops.matmul(row[None], linear) for row in x])
    set_threads(3)
    assert torch.equal(ops.matmul(x, linear), alone)


def test_weights_are_read_where_they_lie():
    weight = make_weight("int4", 128, 50, 576, BF16)
    linear = cpu_ops(BF16).prepare(weight)
    assert linear.addresses[:3] == tuple(x.data_ptr() for x in (weight.codes, weight.scales, weight.zeros))
    assert linear.nbytes == Scheme("int4", 128).matrix_bytes(50, 576)
