"""Products with an adapter for each row, against each row's own merged matrix."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fastlook._ops.types import LinearSpec, LowRank, Norm
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from tests.support.batches import BF16, FP16, REFERENCE, assert_rounds_to, moved

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("rows", "parts", "columns", "rank", "step", "kind", "dtype"),
    [
        (1, (272, 272), 80, 16, "gate", None, BF16),
        (5, (48,), 2320, 32, "residual", None, FP16),
        (40, (528, 36, 3, 3), 64, 16, "store", None, FP16),
        (70, (64,), 128, 16, "residual", "int8", BF16),
        *(
            pytest.param(rows, parts, columns, rank, step, kind, BF16, marks=gpu)
            for rows, rank, kind in (
                (1, 16, None),
                (32, 16, None),
                (300, 48, None),
                (1, 16, "int4"),
                (70, 16, "fp8"),
            )
            for parts, columns, step in (((1024, 256, 256), 4096, "store"), ((1024,), 12288, "residual"))
        ),
    ],
)
def test_each_row_gets_its_own_adapter(fast_ops, rows, parts, columns, rank, step, kind, dtype):
    def random(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)

    ops, features = fast_ops(dtype), sum(parts)
    weight, low_rank = (
        random(features, columns),
        LowRank(random(3, len(parts) * rank, columns), random(3, features, rank), parts),
    )
    x, adapters = random(rows, columns) * columns**0.5, (torch.arange(rows) * 7 // 3 + 2).int() % 4
    bias = None if step == "residual" else random(features)
    spec = {
        "gate": LinearSpec(Norm(torch.randn(columns).to(dtype), 1e-5), "silu"),
        "store": LinearSpec(Norm(torch.randn(columns).to(dtype), 1e-5)),
        "residual": LinearSpec(residual=random(rows, features)),
    }[step]
    stored = make_quantizer(Scheme(kind))(weight) if kind else weight

    exact = moved(spec, "cpu", torch.float32)
    normed = REFERENCE.rms_norm(x.float(), exact.norm) if spec.norm else x.float()
    y = F.linear(normed, (stored.dequantize() if kind else weight).float(), moved(bias, "cpu", torch.float32))
    for number, (down, up) in enumerate(zip(low_rank.downs.float(), low_rank.ups.float(), strict=True), 1):
        update = torch.block_diag(*up.split(parts)) @ down
        y[adapters == number] += normed[adapters == number] @ update.T

    stored, bias, low_rank, x, spec, adapters = moved((stored, bias, low_rank, x, spec, adapters), ops.device)
    linear = replace(ops.prepare(stored, bias), low_rank=low_rank)
    actual = ops.adapting(adapters).linear(x, linear, spec)
    assert_rounds_to(actual, REFERENCE.epilogue(y, exact), dtype, roundings=16 if kind == "fp8" else 3)
