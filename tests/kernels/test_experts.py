"""The experts' kernels against the reference operations in float32."""

from dataclasses import replace

import pytest
import torch

from fastlook._engine.model import load_checkpoint
from fastlook._kernels import experts
from fastlook._ops.cuda import CudaOps
from fastlook._ops.experts import Mixture, normalized
from fastlook._ops.reference import Ops
from fastlook._ops.types import LinearSpec, Norm
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import Scheme
from fastlook._quant.weight import Fp8Weight
from tests.kernels.emulator import Listing
from tests.kernels.test_linear import random_weight
from tests.support.batches import moved
from tests.support.checkpoints import opened

BF16, FP16 = torch.bfloat16, torch.float16


def stored(matrix, kind):
    if kind in ("nf4/64", "nvfp4"):
        return moved(random_weight(kind, *matrix.shape, matrix.dtype), matrix.device)
    if kind == "fp8 blocks":
        whole = make_quantizer(Scheme("fp8"))(matrix)
        factors = 0.5 + torch.rand(len(matrix), -(-matrix.shape[1] // 128), device=matrix.device)
        return Fp8Weight(whole.codes, whole.scales[:, None] * factors, 128)
    return matrix if kind is None else make_quantizer(Scheme(*kind))(matrix)


def mixtures(ops, count, top, hidden, width, kind, shared, style="qwen"):
    """The same layer for `ops` and for the reference. `shared` is a width and a kind."""

    def draw(rows, columns, kind=None):
        return stored((torch.randn(rows, columns, device=ops.device) / columns**0.5).to(ops.dtype), kind)

    weights = [2 * draw(count // 8 * 8 + 8, hidden), draw(count * 2 * width, hidden, kind)]
    weights += [draw(count * hidden, width, kind)]
    if shared:
        weights += [draw(2 * shared[0], hidden, shared[1]), draw(hidden, shared[0], shared[1])]
    exact = Ops(ops.device, torch.float32)
    widened = [exact.prepare(each.float() if torch.is_tensor(each) else each) for each in weights]
    routing = count, top, style != "unnormalized", "gelu_tanh" if style == "gemma" else "silu"
    fast, plain = (
        Mixture(*routing, *linears[:3], tuple(linears[3:]))
        for linears in ([ops.prepare(each) for each in weights], widened)
    )
    if style != "gemma":
        return fast, plain
    gains, scales = draw(1, hidden)[0] * hidden**0.5, 0.5 + torch.rand(count, device=ops.device)
    return (
        replace(fast, router_gains=gains, scales=scales),
        replace(plain, router_gains=gains.float(), scales=scales),
    )


def check(ops, fast, plain, rows):
    exact, hidden = Ops(ops.device, torch.float32), plain.router.weight.shape[1]
    gains = (1 + 0.2 * torch.randn(hidden, device=ops.device)).to(ops.dtype)
    norm, x = (
        Norm(gains.float(), 1e-6),
        (0.3 * torch.randn(8 * rows + 8, hidden, device=ops.device)).to(ops.dtype),
    )
    # Rounding may rightly swap two experts that all but tie.
    routed = normalized(exact, x.float(), plain, norm)[1]
    logits = exact.linear(routed, plain.router, LinearSpec())[:, : plain.count]
    last, runner_up = logits.topk(plain.top + 1).values[:, -2:].T
    x = x[last - runner_up > 0.04][:rows]
    assert len(x) == rows
    expected = exact.experts(x.float(), plain, norm, x.float())
    got, again = (ops.experts(each, fast, Norm(gains, 1e-6), each) for each in (x.clone(), x.clone()))
    assert torch.equal(got, again)
    errors = (got.float() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (0.01 if ops.dtype == BF16 else 0.0015)


INT4, INT8, FP8 = ("int4",), ("int8",), ("fp8",)
GPU, ROWS = pytest.mark.gpu, (1, 4, 8, 32, 800)


@pytest.mark.parametrize(
    ("dtype", "sizes", "kind", "shared", "style", "row_counts"),
    [
        (BF16, (3, 2, 784, 528), None, (528, None), "qwen", (1, 5)),  # rings wrap, and rows end inside a step
        (BF16, (3, 2, 272, 48), INT4, (48, INT4), "qwen", (2, 40)),  # an expert has several jobs
        (FP16, (2, 1, 80, 48), None, (48, None), "gemma", (140,)),  # also in 16 bits, where jobs are longer
        (FP16, (40, 3, 144, 32), FP8, None, "gemma", (1, 7, 17)),
        (FP16, (4, 2, 144, 32), INT8, (16, None), "unnormalized", (1, 7)),
        (BF16, (4, 2, 256, 32), "fp8 blocks", (32, "fp8 blocks"), "qwen", (1, 7)),
        (BF16, (4, 2, 272, 32), "nvfp4", (32, "nvfp4"), "qwen", (1, 7)),
        *(
            pytest.param(dtype, sizes, kind, shared and (sizes[3], kind), style, ROWS, marks=GPU)
            for dtype, sizes, shared, style in (
                (BF16, (256, 8, 2048, 512), True, "qwen"),
                (FP16, (128, 8, 2048, 768), None, "unnormalized"),
                (BF16, (128, 8, 2816, 704), None, "gemma"),
            )
            for kind in (None, INT4, ("int4", 32), ("int4", 128), INT8, FP8, "fp8 blocks", "nf4/64", "nvfp4")
        ),
        pytest.param(BF16, (256, 8, 2048, 512), INT4, (512, None), "qwen", ROWS, marks=GPU),
    ],
)
def test_experts_match_the_reference(fast_ops, dtype, sizes, kind, shared, style, row_counts):
    ops = fast_ops(dtype)
    fast, plain = mixtures(ops, *sizes, kind, shared, style)
    for rows in row_counts:
        check(ops, fast, plain, rows)


def test_16_bit_experts_as_other_cards_than_hopper_run_them(fast_ops, monkeypatch):
    plan = experts.plan_experts
    monkeypatch.setattr(
        experts, "plan_experts", lambda card, layer: plan(card._replace(architecture=80), layer)
    )
    ops = fast_ops(BF16)
    check(ops, *mixtures(ops, 3, 2, 784, 528, None, (528, None)), 5)


@pytest.mark.parametrize(("rows", "kind"), [(2, INT4), (9, INT4), (9, None)])
def test_a_row_that_is_not_finite_spoils_no_other(fast_ops, rows, kind):
    """Padding rows may hold anything."""
    ops = fast_ops(BF16)
    fast, _ = mixtures(ops, 3, 2, 272, 48, kind, (48, kind))
    x = torch.randn(rows, 272, device=ops.device).to(BF16)
    norm, spoilt = Norm(torch.ones_like(x[0]), 1e-6), x.clone()
    spoilt[0] = -torch.nan
    assert torch.equal(ops.experts(spoilt, fast, norm, spoilt)[1:], ops.experts(x, fast, norm, x)[1:])


@pytest.mark.parametrize(("quantize", "programs"), [(None, 5), ("int4", 6)])
def test_the_warm_up_compiles_every_program(quantize, programs):
    ops = CudaOps(torch.device("cpu"), BF16, launcher := Listing())
    options = {"device": "cpu", "dtype": BF16, "ops": lambda *_: ops, "quantize": quantize}
    with load_checkpoint(opened("qwen3_moe"), **options) as model:
        block = model._runner.decoder.blocks[1]
        launcher.launched.clear()
        for rows in (1, 3, 5, 8, 24, 300):
            x = torch.zeros(rows, 128, dtype=BF16)
            block.ffn(ops, x, block.norms[1], x)
    assert len(launcher.launched) == programs
    assert launcher.launched <= launcher.modules.keys()
