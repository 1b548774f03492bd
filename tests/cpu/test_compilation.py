import pytest
import torch

from fastlook._errors import FastlookWarning
from fastlook._kernels.cpu import compiler
from fastlook._kernels.cpu.block_attention import BlockAttention
from fastlook._kernels.cpu.call_list import CallList
from fastlook._kernels.cpu.delta import DeltaRun
from fastlook._kernels.cpu.matmul import Matmul
from fastlook._kernels.cpu.matrix import Layout, Unpack
from fastlook._kernels.cpu.paged_attention import PagedAttention
from fastlook._kernels.cpu.processor import Processor
from fastlook._kernels.cpu.rowwise import Activate, RmsNorm, RotateAndCache
from tests.cpu.checks import assert_matches
from tests.cpu.processors import FP32, cpu_ops
from tests.support.batches import REFERENCE

KERNELS = [
    Matmul(Layout("int4", 30, 200, 64), "i16", "silu", 1e-5, True, True),
    Matmul(Layout("fp8", 30, 70, 70), "half", "add", None, False, False),
    Unpack(Layout("int8", 30, 70, 32), "i16"),
    PagedAttention("half", 4, 2, 24, 16, 100, 0.2),
    BlockAttention("i16", 4, 2, 24, 0.2, True, False),
    RotateAndCache("half", 4, 2, 24, 16, 12, 1e-6),
    DeltaRun("half", 2, 2, 32, 1e-6, 16, (192, 64, 64, 2, 2)),
    RmsNorm("half", 70, 1e-5),
    Activate("half", 70, "gelu_tanh"),
]


@pytest.mark.parametrize(
    "processor",
    [
        Processor("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon", "fp-armv8"})),
        Processor("arm64-apple-darwin", "apple-m1", frozenset(), "__kmpc_fork_call"),
        Processor("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx2", "fma", "f16c"})),
    ],
    ids=lambda processor: processor.name,
)
def test_kernels_compile_for_other_processors_and_call_no_runtime_library(processor):
    for kernel in KERNELS:
        binary = compiler.compile_kernel(kernel, processor)
        assert processor.fork.encode() in binary
        assert not any(helper in binary for helper in (b"__extend", b"__trunc", b"__aarch64_", b"fmaf"))
    assert b"kernel" in compiler.compile_kernel(CallList(5, 11), processor)


def check_a_kernel():
    x = torch.randn(3, 20)
    assert_matches(cpu_ops(FP32).gate(x, "silu"), REFERENCE.gate(x, "silu"))


def test_kernels_are_kept_and_damaged_ones_are_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOOK_CACHE", str(tmp_path))
    compiled, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda *args: compiled.append(args) or compile_kernel(*args)
    )
    check_a_kernel()
    check_a_kernel()
    assert len(compiled) == 1
    (stored,) = tmp_path.glob("kernels/*")
    stored.write_bytes(stored.read_bytes()[:-100])
    check_a_kernel()
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTLOOK_CACHE", str(tmp_path / "file"))
    ops = cpu_ops(FP32)
    with pytest.warns(FastlookWarning, match="FASTLOOK_CACHE") as caught:
        for x in (torch.randn(3, 20), torch.randn(3, 22)):
            assert_matches(ops.gate(x, "silu"), REFERENCE.gate(x, "silu"))
    assert len(caught) == 1
