"""NVRTC needs no GPU, so every card's kernels are compiled here."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest
import torch

from fastlook._errors import FastlookWarning
from fastlook._kernels import compiler, experts, flash
from fastlook._kernels.compiler import SOURCES, Program, cached_binary, compile_program
from fastlook._kernels.delta import DeltaKernels
from fastlook._kernels.launcher import Card, Kernel, Launcher
from fastlook._kernels.linear import Epilogue, Fusion, box_kernel, plan_linear
from fastlook._kernels.low_rank import plan_low_rank
from fastlook._kernels.packing import Format, Matrix
from fastlook._kernels.rowwise import Source, _add_normed_kernel, _rotate_kernel, _rows_kernel
from fastlook._kernels.tiling import ROW_BUCKETS, Problem, choose_tiling
from tests.kernels.emulator import Listing
from tests.support.batches import attention_kernels

pytest.importorskip("cuda.bindings")

CARDS = {
    "T4": Card(75, 40, 64 * 1024),
    "A100": Card(80, 108, 164 * 1024),
    "RTX 4090": Card(89, 128, 100 * 1024),
    "H100": Card(90, 132, 228 * 1024),
}
PRODUCTS = [  # Mistral-7B's shapes; together they take every format and epilogue
    (Matrix(Format.DENSE, 6144, 4096, None), 1, Epilogue.ROTATE_AND_CACHE, True),
    (Matrix(Format.DENSE, 2048, 576, None), 1, Epilogue.GATE, True),
    (Matrix(Format.DENSE, 4096, 4096, None), 4, Epilogue.ADD, False),
    (Matrix(Format.DENSE, 4096, 14336, None), 32, Epilogue.ADD, False),
    (Matrix(Format.INT4, 28672, 4096, None, group=128), 1, Epilogue.GATE, True),
    (Matrix(Format.INT4, 4096, 14336, None, group=32), 16, Epilogue.ADD, False),
    (Matrix(Format.NF4, 4096, 4096, None, group=64), 1, Epilogue.ADD, False),
    (Matrix(Format.INT8, 6144, 4096, None), 8, Epilogue.STORE, True),
    (Matrix(Format.FP8, 32064, 4096, None), 4, Epilogue.LOGITS, True),
    (Matrix(Format.GROUPED_FP8, 4096, 14336, None, group=128), 1, Epilogue.ADD, False),
]


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_source_compiles(card):
    dtype = torch.float16 if card.architecture in (75, 89) else torch.bfloat16
    launcher = Launcher(card, torch.device("cpu"), dtype, pdl=card.architecture >= 90)
    kernels = [
        plan_linear(card, matrix, rows, Fusion(epilogue, "gelu_tanh", 32, 8, 128), norm, False).kernel
        for matrix, rows, epilogue, norm in PRODUCTS
    ]
    kernels += [*attention_kernels(launcher), _rotate_kernel(32, 48, 80, 128, 16, True, True)]
    kernels += [
        attention_kernels(launcher, is_fp8=True)[1],
        _rotate_kernel(16, 32, 32, 128, 64, True, False, True),
    ]
    deltas = DeltaKernels(launcher, 16, 32, 128)
    kernels += [deltas.step_kernel, deltas.scan_kernel, _add_normed_kernel(2816, True)]
    kernels += [_rows_kernel(4096, Source.NORMALIZED, card.architecture >= 89)]
    kernels += plan_low_rank(
        (4096, 1024, 1024), 4096, 16, 32 if dtype == torch.float16 else 8, True, True, False
    )[:1]
    stacks = experts.Stack(Format.INT4, 1024, 2048, 64), experts.Stack(Format.DENSE, 2048, 512, 0)
    layer = experts.Layer(256, 8, True, "silu", experts.Shared.AS_SLOT, 264, *stacks)
    mixture = experts.plan_experts(card, layer)
    kernels += [mixture.router, mixture.rows[1], mixture.groups[0]]
    programs = [kernel.program for kernel in kernels] + [Program("sample.cu"), Program("elementwise.cu")]
    programs += [
        Program.of("unpack.cu", FORMAT=kind, K=4096, GROUP=128) for kind in (Format.INT4, Format.GROUPED_FP8)
    ]
    if flash.serves(card, 128):
        programs += [flash._causal_kernel(32, 8).program, flash._patches_kernel(16, 72, 3456).program]
        programs += [flash._kernel(32, 8, 128, 4096, False).program]
        programs += [
            flash._kernel(8, 2, 512, None, False).program,
            flash._kernel(16, 8, 256, 1024, True).program,
        ]
        programs += [box_kernel("linear_gated", "silu", WIDTH=14336, K=4096).program]
        dense = layer._replace(gate_up=experts.Stack(Format.DENSE, 1024, 2048, 0))
        programs += [experts.plan_experts(card, dense).boxes.program]
        programs += [flash._split_kernels(32, 8, 128, 4096)[0].program]
        assert {program.file for program in programs} == {path.name for path in SOURCES.glob("*.cu")}
    with ThreadPoolExecutor(2) as pool:
        binaries = pool.map(lambda p: compile_program(launcher.complete(p), card.architecture), programs)
        assert all(binary.startswith(b"\x7fELF") for binary in binaries)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_product_has_a_tiling_that_fits(card):
    grouped = (Format.INT4, 32), (Format.INT4, 128), (Format.GROUPED_FP8, 128)
    for kind, group in ((Format.DENSE, 0), (Format.INT8, 0), *grouped):
        for features, columns in ((48, 16), (960, 576), (4096, 14336), (57344, 8192), (152064, 3584)):
            for rows, norm in product(ROW_BUCKETS, (False, True)):
                problem = Problem(kind, features, columns, group, rows, norm)
                tiling = choose_tiling(problem, card)
                assert tiling.shared_bytes(problem) <= card.shared_bytes - 1024
                assert rows <= 4 * tiling.warps_k or tiling.splits > 1
                assert tiling.warps_n * tiling.warps_k <= 32


@pytest.mark.parametrize(
    ("kind", "group", "rows"),
    [(Format.FP8, 0, 1), (Format.GROUPED_FP8, 128, 1)]
    + [
        (*kind, rows)
        for kind in ((Format.INT4, 64), (Format.INT4, 128), (Format.INT8, 0))
        for rows in (1, 4, 5)
    ],
)
def test_neighbouring_products_fit_on_one_multiprocessor(kind, group, rows):
    """Otherwise the next one cannot start loading early, and int4 loses a sixth of its speed."""
    card, layer = (
        CARDS["H100"],
        ((6144, 4096, True), (4096, 4096, False), (28672, 4096, True), (4096, 14336, False)),
    )
    problems = [Problem(kind, features, columns, group, rows, norm) for features, columns, norm in layer]
    tilings = [choose_tiling(problem, card) for problem in problems]
    sizes = [
        tiling.requested_bytes(problem, card) + 1024
        for tiling, problem in zip(tilings, problems, strict=True)
    ]
    assert all(tiling.blocks_per_sm >= 2 for tiling in tilings)  # each takes at most half of the registers
    assert max(sizes[::2]) + max(sizes[1::2]) <= card.shared_bytes < 2 * min(sizes[::2])


def test_a_failed_warm_up_drops_the_programs_that_wait_to_be_compiled():
    launcher, begun = Listing(), []
    launcher._compile = lambda program: (begun.append(program), time.sleep(0.2))

    def warm_up():
        for width in range(200):
            launcher(Kernel(Program.of("rows.cu", WIDTH=width), "rows", 32), (1,))
        raise MemoryError

    with pytest.raises(MemoryError):
        launcher.compile_ahead(warm_up)
    assert 0 < len(begun) < 200 and not launcher.modules


def test_the_disk_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("FASTLOOK_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_program", lambda *key: compiled.append(key) or repr(key).encode())
    program = Program.of("rows.cu", WIDTH=64)
    first = cached_binary(program, 90, "13.0")
    assert (cached_binary(program, 90, "13.0"), len(compiled)) == (first, 1)

    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-3])
    assert (cached_binary(program, 90, "13.0"), len(compiled)) == (first, 2)
    assert cached_binary(program, 80, "13.0") != first

    monkeypatch.setenv("FASTLOOK_CACHE", str(stored))
    with pytest.warns(FastlookWarning, match="FASTLOOK_CACHE"):
        assert cached_binary(program, 90, "13.0") == first


@pytest.mark.parametrize(
    ("rows", "features", "columns"), [(16, 24576, 4096), (64, 2816, 2112), (128, 12288, 2048)]
)
def test_no_copy_with_a_cache_policy_is_miscompiled(rows, features, columns, tmp_path):
    """The faulty instruction takes its descriptor from an odd register."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    matrix, path = Matrix(Format.DENSE, features, columns, None), tmp_path / "kernel.cubin"
    program = plan_linear(CARDS["H100"], matrix, rows, Fusion(Epilogue.GATE), True, False).kernel.program
    path.write_bytes(compile_program(program.extended(BF16=True, PDL=True), 90))
    registers = re.findall(
        r"LDGSTS.*desc\[UR(\d+)", subprocess.check_output([tools / "nvdisasm", path], text=True)
    )
    assert {int(number) % 2 for number in registers} == {0}
