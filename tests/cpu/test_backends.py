"""Which operations and dtype a CPU gets."""

import sys

import pytest
import torch

import fastlook
from fastlook._engine.devices import choose_dtype
from fastlook._errors import FastlookWarning
from fastlook._kernels.cpu.processor import this_processor
from fastlook._ops.backends import choose_ops
from fastlook._ops.cpu import CpuOps
from fastlook._ops.reference import Ops
from tests.cpu.processors import BF16, CPU, FP16, FP32
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import python


@pytest.fixture
def without_llvmlite(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    this_processor.cache_clear()
    yield
    this_processor.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "width", "quantized", "expected"),
    [
        (BF16, 64, False, CpuOps),
        (FP16, 64, False, CpuOps),
        (FP32, 576, False, CpuOps),
        (FP32, 64, True, CpuOps),
        (FP32, 64, False, Ops),
    ],
)
def test_only_a_toy_float32_model_skips_the_kernels(dtype, width, quantized, expected):
    assert type(choose_ops(CPU, dtype, (width, 100, 10), quantized)) is expected


def test_without_the_jit_a_model_runs_with_one_warning(without_llvmlite):
    with pytest.warns(FastlookWarning, match="pip install llvmlite") as caught:
        model = fastlook.load(tiny_checkpoint("llama"), device="cpu", quantize="int4")
        answer = model.generate("Hello", max_tokens=3, ignore_eos=True)
    with model:
        assert type(model._runner.ops) is Ops and len(answer.token_ids) == 3
    assert [warning.category for warning in caught].count(FastlookWarning) == 1


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_the_default_dtype_is_bfloat16_wherever_that_is_fast(has_bfloat16, monkeypatch, request):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    on_pytorch = BF16 if has_bfloat16 else FP32
    assert choose_dtype(None, CPU, for_kernels=True) == BF16
    assert choose_dtype(None, CPU) == on_pytorch
    request.getfixturevalue("without_llvmlite")
    assert choose_dtype(None, CPU, for_kernels=True) == on_pytorch


def test_a_toy_model_loads_no_jit_and_the_kernels_need_no_compiler(tmp_path):
    script = """
import sys, fastlook
for dtype in ("float32", "bfloat16"):
    with fastlook.load(sys.argv[1], device="cpu", dtype=dtype) as model:
        answer = model.generate("Hello", max_tokens=3, ignore_eos=True)
    print(len(answer.token_ids), "llvmlite" in sys.modules)
"""
    result = python("-c", script, tiny_checkpoint("llama"), env={"PATH": "", "FASTLOOK_CACHE": str(tmp_path)})
    assert result.stdout.splitlines() == ["3 False", "3 True"], result.stderr
    assert any(tmp_path.glob("kernels/cpu-*"))
