import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlook import InputError, LoadError
from fastlook._quant import quantizers
from fastlook._quant.gptq import quantize_gptq
from fastlook._quant.quantizers import make_quantizer
from fastlook._quant.scheme import WHOLE_ROW, Scheme

WAYS = [("int4", "rtn"), ("int4", "hqq"), ("int8", "rtn"), ("fp8", "rtn")]


def heavy_tailed(rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    normal, spread = torch.randn(2, rows, columns, generator=generator)
    return 0.02 * normal * (0.4 * spread).exp()


def error(quantized, matrix):
    return (quantized.dequantize() - matrix).norm() / matrix.norm()


def test_schemes_resolve_their_defaults():
    assert Scheme("int4") == Scheme("int4", 64)
    assert Scheme("int8").group_size == Scheme("fp8").group_size == WHOLE_ROW
    assert [Scheme(kind).choose_method(None) for kind in ("int4", "int8", "fp8")] == ["hqq", "rtn", "rtn"]


@pytest.mark.parametrize(
    ("kind", "group_size", "param"),
    [
        ("int3", None, "quantize"),
        (True, None, "quantize"),
        (["int4"], None, "quantize"),
        *(("int4", size, "group_size") for size in (0, 16, 96, -128, 64.0, "64", True)),
        ("fp8", 128, "group_size"),
    ],
)
def test_bad_schemes_name_the_argument(kind, group_size, param):
    with pytest.raises(InputError) as caught:
        Scheme(kind, group_size)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("kind", "method"), [("fp8", "hqq"), ("int8", "hqq"), ("int4", "awq"), ("int4", "gptq")]
)
def test_methods_that_cannot_run_are_refused(kind, method):
    with pytest.raises(InputError, match=method):
        make_quantizer(Scheme(kind), method)


@settings(max_examples=60)
@given(
    way=st.sampled_from(WAYS[:3]),
    group_size=st.sampled_from([WHOLE_ROW, 32, 64, 128, 256]),
    rows=st.integers(1, 5),
    columns=st.sampled_from([2, 30, 64, 130, 576, 960]),
    size=st.sampled_from([0, 1e-9, 1e-4, 1, 1e5]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_each_code_is_the_nearest_on_the_stored_grid(way, group_size, rows, columns, size, dtype):
    scheme, matrix = Scheme(way[0], group_size), (size * heavy_tailed(rows, columns)).to(dtype)
    before = matrix.clone()
    weight = make_quantizer(scheme, way[1])(matrix)
    assert torch.equal(matrix, before)
    assert weight.shape == (rows, columns)
    assert weight.scales.dtype == weight.zeros.dtype == torch.float16
    assert weight.scales.min() >= torch.finfo(torch.float16).tiny
    assert weight.codes.nbytes + weight.scales.nbytes + weight.zeros.nbytes == scheme.matrix_bytes(
        rows, columns
    )

    group = torch.arange(columns) // weight.group_size
    scales, zeros = weight.scales.double()[:, group], weight.zeros.double()[:, group]
    wanted = matrix.double() / scales + zeros
    assert (weight.unpacked_codes() - wanted.clamp(0, 2**scheme.bits - 1)).abs().max() <= 0.5001
    assert (weight.unpacked_codes() - wanted).abs().max() <= (1.5 if way[1] == "hqq" else 0.51)


@pytest.mark.parametrize(("kind", "method"), WAYS)
@pytest.mark.parametrize("value", [0.0, 0.37, -5.0])
def test_constant_groups_survive(kind, method, value):
    matrix = torch.full((3, 576), value)
    restored = make_quantizer(Scheme(kind), method)(matrix).dequantize()
    torch.testing.assert_close(restored, matrix, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("kind", "method"), WAYS)
def test_blocks_of_rows_change_nothing(kind, method, monkeypatch):
    matrix, quantizer = heavy_tailed(37, 576), make_quantizer(Scheme(kind), method)
    whole = quantizer(matrix).dequantize()
    monkeypatch.setattr(quantizers, "_CPU_BLOCK", 2000)
    assert torch.equal(quantizer(matrix).dequantize(), whole)


def test_eight_bit_schemes_scale_each_row():
    matrix = heavy_tailed(8, 960) * torch.logspace(0, 4, 8)[:, None]
    int8, fp8 = (make_quantizer(Scheme(kind))(matrix) for kind in ("int8", "fp8"))
    assert int8.zeros.tolist() == [[128]] * 8
    assert fp8.codes.float().abs().amax(1).tolist() == [448] * 8
    for weight, bound in ((int8, 0.02), (fp8, 0.03)):
        assert ((weight.dequantize() - matrix).norm(dim=1) / matrix.norm(dim=1)).max() < bound


def test_int4_refuses_an_odd_width():
    with pytest.raises(LoadError, match="33 columns"):
        make_quantizer(Scheme("int4"))(heavy_tailed(2, 33))


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_hqq_beats_rounding_to_nearest(group_size):
    matrix, scheme = heavy_tailed(256, 960), Scheme("int4", group_size)
    assert error(make_quantizer(scheme)(matrix), matrix) < 0.98 * error(
        make_quantizer(scheme, "rtn")(matrix), matrix
    )


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_hqq_is_as_good_as_the_hqq_package(group_size):
    package = pytest.importorskip("hqq.core.quantize").Quantizer
    matrix = heavy_tailed(256, 1024)
    codes, grid = package.quantize(
        matrix, nbits=4, group_size=group_size, axis=1, round_zero=True, device="cpu", bitpack=False
    )
    theirs = (((codes - grid["zero"]) * grid["scale"]).view_as(matrix) - matrix).norm() / matrix.norm()
    # Tighter than rounding to nearest can pass.
    assert error(make_quantizer(Scheme("int4", group_size))(matrix), matrix) < 1.01 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "method"), WAYS)
def test_a_gpu_quantizes_without_waiting_and_in_little_memory(kind, method):
    matrix, quantizer = heavy_tailed(14336, 4096).bfloat16().cuda(), make_quantizer(Scheme(kind), method)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        weight = quantizer(matrix)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 250 * 2**20
    some = matrix[-256:].cpu()
    gap = (weight.dequantize()[-256:].cpu() - some).norm() / some.float().norm()
    assert gap == pytest.approx(error(quantizer(some), some.float()), rel=0.01)


def correlated_inputs(count, columns):
    mixing = heavy_tailed(columns // 4, columns, seed=1) * torch.logspace(-1, 0.5, columns).roll(50)
    return heavy_tailed(count, columns // 4, seed=2) @ mixing + 0.02 * heavy_tailed(count, columns, seed=3)


@pytest.mark.parametrize("scheme", [Scheme("int4"), Scheme("int4", 32), Scheme("int8")], ids=str)
def test_gptq_lowers_the_error_of_outputs_that_it_has_not_seen(scheme):
    matrix = heavy_tailed(24, 320)
    seen, unseen = correlated_inputs(2000, 320).chunk(2)
    calibrated, plain = quantize_gptq(matrix, seen.T @ seen, scheme), make_quantizer(scheme)(matrix)
    gaps = [(unseen @ (weight.dequantize() - matrix).T).norm() for weight in (calibrated, plain)]
    assert gaps[0] < 0.6 * gaps[1]
    assert calibrated.order is None


def test_gptq_matches_the_textbook_recursion():
    """Optimal brain quantization, with a fresh inverse at each column and no blocks."""
    matrix, inputs, scheme = heavy_tailed(6, 160), correlated_inputs(500, 160), Scheme("int4", 64)
    moments = inputs.T @ inputs
    weight = quantize_gptq(matrix, moments, scheme)
    order = moments.diagonal().argsort(descending=True)
    damped = (moments + 0.1 * moments.diagonal().mean() * torch.eye(160)).double()
    left = matrix.double()
    for step, column in enumerate(order.tolist()):
        scale, zero = weight.scales[:, column // 64].double(), weight.zeros[:, column // 64].double()
        codes = (left[:, column] / scale + zero).round().clamp(0, 15)
        assert codes.tolist() == weight.unpacked_codes()[:, column].tolist()
        rest = order[step:]
        inverse = damped[rest][:, rest].inverse()[0]
        left[:, rest] -= torch.outer(left[:, column] - (codes - zero) * scale, inverse / inverse[0])


def test_gptq_with_no_information_rounds_to_nearest():
    matrix, scheme = heavy_tailed(4, 192), Scheme("int4")
    calibrated = quantize_gptq(matrix, torch.zeros(192, 192), scheme)
    assert torch.equal(calibrated.codes, make_quantizer(scheme, "rtn")(matrix).codes)


def test_gptq_explains_activations_that_overflowed():
    with pytest.raises(InputError, match="overflowed"):
        quantize_gptq(heavy_tailed(4, 64), torch.full((64, 64), torch.inf), Scheme("int4"))
