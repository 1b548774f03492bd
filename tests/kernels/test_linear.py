import pytest
import torch

from fastlook._kernels.launcher import Card
from fastlook._kernels.linear import unpack
from fastlook._ops import cuda_matmul
from fastlook._ops.cuda import CudaOps
from fastlook._ops.types import PAGE_SIZE, Attention, Linear, LinearSpec, Norm
from fastlook._quant.weight import Fp8Weight, IntWeight, TableWeight
from tests.kernels.emulator import EmulatedLauncher
from tests.support.batches import BF16, FP16, REFERENCE, assert_rounds_to, make_batch, moved, project_qkv

gpu = pytest.mark.gpu


def random_weight(kind, rows, columns, dtype):
    """`kind` is dense, fp8[/<group>], nf4/<group>, nvfp4, or int<bits>/<group>[/shuffled]."""
    if kind == "dense":
        return (torch.randn(rows, columns) / columns**0.5).to(dtype)
    row_scales = (0.5 + torch.rand(rows)) / columns**0.5
    if kind.startswith(("nf4", "nvfp4")):
        codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
        if kind == "nvfp4":
            scales = (448 * torch.rand(rows, columns // 16) ** 6).to(torch.float8_e4m3fn)
            return TableWeight(codes, scales, 16, row_scales / 400)
        group = int(kind.removeprefix("nf4/"))
        return TableWeight(codes, row_scales[:, None] * (1 + torch.rand(rows, -(-columns // group))), group)
    if kind.startswith("fp8"):
        codes = (torch.randn(rows, columns) ** 3 * 4).clamp(-448, 448).to(torch.float8_e4m3fn)
        if kind == "fp8":
            return Fp8Weight(codes, row_scales / 16)
        group = int(kind.removeprefix("fp8/"))
        scales = row_scales[:, None] / 16 * (0.5 + torch.rand(rows, -(-columns // group)))
        return Fp8Weight(codes, scales, group)
    bits, group, *shuffled = kind.removeprefix("int").split("/")
    bits, group = int(bits), int(group) or columns
    shape = (rows, -(-columns // group))
    return IntWeight(
        codes=torch.randint(0, 256, (rows, columns * bits // 8), dtype=torch.uint8),
        scales=(row_scales[:, None] * (0.5 + torch.rand(shape)) * 4 / 2**bits).half(),
        zeros=((0.3 + 0.4 * torch.rand(shape)) * 2**bits).half(),
        bits=bits,
        group_size=group,
        order=torch.randperm(columns).int() if shuffled else None,
    )


def both_linears(ops, kind, rows, columns, biased):
    weight = random_weight(kind, rows, columns, ops.dtype)
    bias = torch.randn(rows).to(ops.dtype) if biased else None
    dense = weight.float() if kind == "dense" else weight.dequantize()
    fast = ops.prepare(moved(weight, ops.device), moved(bias, ops.device))
    return fast, Linear(dense, moved(bias, "cpu", torch.float32))


def random_norm(width, dtype):
    return Norm((1 + 0.3 * torch.randn(width)).to(dtype).float(), 1e-2)


def activations(rows, width, dtype):
    """Off-centre and of unequal sizes, so that zero points and each row's norm matter."""
    return ((0.3 + torch.randn(rows, width)) * (0.1 + torch.rand(rows, 1))).to(dtype).float()


def roundings(kind, rows):
    # Past 32 rows fp8 rounds the activations to three bits as well, as fp8 tensor cores need.
    return 12 if kind == "fp8" and rows > 32 else 2


CASES = [
    ("dense", BF16, 1, 160, 576),
    ("dense", FP16, 7, 48, 1040),
    ("dense", BF16, 4, 144, 1040),
    ("int4/128", BF16, 1, 272, 2496),
    ("int4/64", BF16, 1, 176, 1120),
    ("int4/64", FP16, 3, 96, 576),
    ("int4/64", BF16, 5, 176, 4096),
    ("int4/128", FP16, 5, 208, 8400),
    ("int8/64", BF16, 9, 48, 8208),
    ("int4/32", BF16, 20, 48, 960),
    ("int4/256/shuffled", BF16, 2, 48, 640),
    ("int8/0", BF16, 5, 160, 576),
    ("int8/32", FP16, 12, 48, 208),
    ("fp8", BF16, 1, 48, 1040),
    ("fp8", FP16, 4, 48, 576),
    ("fp8/128", BF16, 1, 176, 1168),
    ("fp8/64", FP16, 12, 48, 208),
    ("fp8/256", BF16, 70, 48, 576),
    ("dense", BF16, 40, 48, 64),
    ("int4/128/shuffled", FP16, 40, 48, 576),
    ("int4/128/shuffled", FP16, 260, 48, 576),
    ("nf4/64", BF16, 1, 176, 1120),
    ("nf4/128", FP16, 7, 48, 576),
    ("nvfp4", FP16, 3, 48, 592),
    ("int4/64", BF16, 130, 80, 64),
    ("dense", BF16, 19, 176, 1360),
    ("dense", FP16, 63, 336, 208),
    ("dense", BF16, 100, 656, 208),
    ("dense", BF16, 503, 512, 208),
]
CASES += [
    pytest.param(kind, dtype, rows, features, columns, marks=gpu)
    for kind, dtype in (
        ("dense", BF16),
        ("int4/128", BF16),
        ("int4/64", FP16),
        ("int8/0", BF16),
        ("fp8", BF16),
        ("nf4/64", BF16),
        ("nvfp4", BF16),
    )
    for rows, features, columns in (
        (1, 4640, 4096),
        (1, 3104, 14336),
        (5, 1056, 14336),
        (5, 6144, 4096),
        (20, 3584, 18944),
        (30, 2976, 960),
        (77, 576, 1536),
        (61, 4096, 4096),
        (125, 12288, 2048),
        (1011, 7168, 1536),
    )
]
CASES += [  # Qwen3-VL-32B's matrices
    pytest.param("fp8/128", dtype, rows, features, columns, marks=gpu)
    for dtype, rows, features, columns in (
        (BF16, 1, 10240, 5120),
        (BF16, 1, 51200, 5120),
        (BF16, 1, 5120, 25600),
        (FP16, 5, 5120, 8192),
        (BF16, 20, 5120, 25600),
        (BF16, 40, 10240, 5120),
        (BF16, 300, 5120, 8192),
    )
]


@pytest.mark.parametrize(("kind", "dtype", "rows", "features", "columns"), CASES)
def test_residual_and_gated_products(fast_ops, kind, dtype, rows, features, columns, gate="silu"):
    ops = fast_ops(dtype)
    fast, plain = both_linears(ops, kind, features, columns, biased=rows % 2 == 0)
    x, residual, norm = (
        activations(rows, columns, dtype),
        activations(rows, features, dtype),
        random_norm(columns, dtype),
    )
    on_device = [moved(value, ops.device, dtype) for value in (x, residual, norm)]

    added = ops.linear(on_device[0], fast, LinearSpec(residual=on_device[1]))
    assert_rounds_to(
        added, REFERENCE.linear(x, plain, LinearSpec(residual=residual)), dtype, roundings(kind, rows)
    )
    gated = ops.linear(on_device[0], fast, LinearSpec(on_device[2], gate))
    assert_rounds_to(
        gated, REFERENCE.linear(x, plain, LinearSpec(norm, gate)), dtype, 2 * roundings(kind, rows)
    )


@pytest.mark.parametrize(
    ("card", "features"),
    [(Card(89, 4, 100 * 1024), 48), (Card(90, 1, 228 * 1024), 528)],
    ids=["passes", "rounds"],
)
def test_many_rows_on_other_cards(fast_ops, card, features):
    ops = CudaOps(torch.device("cpu"), BF16, EmulatedLauncher(BF16, card))
    (fast, plain), x = both_linears(ops, "int4/64", features, 320, True), activations(37, 320, BF16)
    assert_rounds_to(
        ops.linear(x.to(BF16), fast, LinearSpec()), REFERENCE.linear(x, plain, LinearSpec()), BF16
    )


@pytest.mark.parametrize(("kind", "rows"), [("dense", 1), ("int4/64", 3), ("dense", 20)])
def test_a_gate_on_given_values(fast_ops, kind, rows):
    ops, x, factor = fast_ops(BF16), activations(rows, 128, BF16), activations(rows, 48, BF16)
    (fast, plain), spec = both_linears(ops, kind, 48, 128, False), LinearSpec(gate="gelu_tanh", factor=factor)
    actual = ops.linear(moved(x, ops.device, BF16), fast, moved(spec, ops.device, BF16))
    assert_rounds_to(actual, REFERENCE.linear(x, plain, spec), BF16, 2 * roundings(kind, rows))


@pytest.mark.parametrize(("gate", "rows"), [("gelu_tanh", 1), ("gelu_tanh", 40), ("gelu", 7)])
def test_gates_of_other_activations(fast_ops, gate, rows):
    test_residual_and_gated_products(fast_ops, "dense", FP16, rows, 48, 64, gate)


@pytest.mark.parametrize(("kind", "rows"), [("int4/64", 5), pytest.param("fp8", 70, marks=gpu)])
def test_the_whole_mlp(fast_ops, kind, rows):
    ops, x, norm = fast_ops(BF16), activations(rows, 192, BF16), random_norm(192, BF16)
    fast, plain = zip(
        both_linears(ops, kind, 640, 192, False), both_linears(ops, kind, 192, 320, False), strict=True
    )
    on_device, spec = moved(x, ops.device, BF16), LinearSpec(moved(norm, ops.device, BF16), "silu")
    actual = ops.mlp(on_device, *fast, spec, on_device)
    assert_rounds_to(
        actual, REFERENCE.mlp(x, *plain, LinearSpec(norm, "silu"), x), BF16, 2 * roundings(kind, rows)
    )


@pytest.mark.parametrize(
    ("kind", "vocab_size"),
    [("dense", 201), ("int4/128", 203), ("int8/0", 301), ("fp8", 210), ("fp8/128", 203)],
)
@pytest.mark.parametrize("rows", [2, 257])
def test_logits_of_an_odd_vocabulary(fast_ops, kind, vocab_size, rows):

    ops = fast_ops(BF16)
    fast, plain = both_linears(ops, kind, vocab_size, 256, biased=False)
    x, norm = activations(rows, 256, BF16), random_norm(256, BF16)
    logits = ops.linear(
        moved(x, ops.device, BF16), fast, LinearSpec(moved(norm, ops.device, BF16), logits=True)
    )
    assert logits.dtype == torch.float32
    assert_rounds_to(logits, REFERENCE.linear(x, plain, LinearSpec(norm, logits=True)), BF16)


@pytest.mark.parametrize(
    ("kind", "dtype", "head_dim", "pairs", "qk_norm", "sequences"),
    [
        ("dense", BF16, 64, 32, False, [(37, 1)]),
        ("int4/128", FP16, 32, 16, False, [(15, 3), (4, 1)]),
        ("fp8/128", BF16, 32, 16, False, [(15, 3)]),
        ("dense", BF16, 128, 64, True, [(15, 2)]),
        ("dense", FP16, 80, 40, False, [(3, 40)]),
        ("int8/0", BF16, 256, 128, True, [(0, 66)]),
        ("int4/64", BF16, 32, 16, False, [(3, 37)]),
        ("dense", BF16, 256, 32, True, [(15, 2)]),
        ("dense", FP16, 64, 8, False, [(37, 1)]),
        ("dense", BF16, 512, 64, True, [(3, 40)]),
    ],
)
def test_qkv_is_rotated_and_cached(fast_ops, kind, dtype, head_dim, pairs, qk_norm, sequences):
    ops, heads, kv_heads, width = fast_ops(dtype), 6, 2, 192
    fast, plain = both_linears(ops, kind, (heads + 2 * kv_heads) * head_dim, width, biased=True)
    head_norms = [random_norm(head_dim, dtype) if qk_norm else None for _ in range(2)]
    norms = [random_norm(width, dtype), *head_norms]
    batch, pages = make_batch(sequences)
    x = activations(batch.fields.shape[1], width, dtype)
    rotary = (
        batch.positions,
        torch.rand(pairs),
        torch.randint(0, 3, (pairs,), dtype=torch.int32),
    )

    def run(ops, linear):
        norm, q_norm, k_norm = (moved(norm, ops.device, ops.dtype) for norm in norms)
        attention = Attention(linear, heads, kv_heads, head_dim, 1.0, None, q_norm, k_norm)
        cache = torch.zeros(pages, 2, kv_heads, PAGE_SIZE, head_dim, device=ops.device, dtype=ops.dtype)
        table = ops.rotary_table(*(part.to(ops.device) for part in rotary), 1.1)
        qkv = project_qkv(
            ops, moved(x, ops.device, ops.dtype), norm, attention, table, cache, moved(batch, ops.device)
        )
        return qkv, cache[None]

    for actual, expected in zip(run(ops, fast), run(REFERENCE, plain), strict=True):
        assert_rounds_to(actual, expected, dtype)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("int4/64", BF16),
        ("int8/128", BF16),
        ("fp8", FP16),
        ("fp8/32", BF16),
        ("nf4/64", BF16),
        ("nvfp4", BF16),
    ],
)
def test_unpacking_rounds_each_weight_once(fast_ops, kind, dtype):
    ops = fast_ops(dtype)
    fast, plain = both_linears(ops, kind, 27, 592, biased=False)
    space = torch.empty(27 * 592, dtype=dtype, device=ops.device)
    assert_rounds_to(unpack(ops.launcher, fast.weight, space), plain.weight, dtype, roundings=1)


def test_kept_matrices_give_the_same_products_without_being_unpacked(fast_ops, monkeypatch):
    ops = fast_ops(BF16)
    linears = [both_linears(ops, kind, 48, 64, False)[0] for kind in ("dense", "int4/64/shuffled", "int8/0")]
    x, unpacked = moved(activations(300, 64, BF16), ops.device, BF16), []
    expected = [ops.matmul(x, each) for each in linears]
    assert ops.keep_unpacked(linears, 3 * 48 * 64) == 2 * 48 * 64
    monkeypatch.setattr(cuda_matmul, "unpack", lambda *given: unpacked.append(given[1]) or unpack(*given))
    assert all(map(torch.equal, (ops.matmul(x, each) for each in linears), expected))
    assert unpacked == [linears[2].weight]
    ops.matmul(x[:256], linears[1])  # as in a graph, which would outlive the copy
    assert unpacked[-1] is linears[1].weight
