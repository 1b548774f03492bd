"""Small models on the CPU kernels."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import fastlook
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.model import load_checkpoint
from fastlook._ops.cpu import CpuOps
from fastlook._ops.reference import Ops
from tests.cpu.processors import BF16, FP32, cpu_ops
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.recipes import FAMILIES, VISION_FAMILIES
from tests.support.tracing import trace_logits

PROMPT = "What is there to say of the things that are in here, and of those that are not, if anything?"
FORCED = [40, 50, 60, 70, 80, 90]


def load(family, **options):
    return load_checkpoint(open_checkpoint(tiny_checkpoint(family)), device="cpu", **options)


def logits_of(family, images=None, **options):
    with load(family, **options) as model:
        return trace_logits(model, PROMPT, images, forced=FORCED)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_are_transformers(family):
    images = [random_image(150, 90)] if family in VISION_FAMILIES else None
    expected = reference_logits(tiny_checkpoint(family), PROMPT, images, forced=FORCED)
    with load(family, dtype=FP32, ops=CpuOps) as model:
        for _ in ("fresh", "from the prefix cache"):
            assert (trace_logits(model, PROMPT, images, forced=FORCED) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("level", ["native", "plain"])
def test_bfloat16_is_as_close_to_float32_as_pytorch_s(level):
    images = [random_image(150, 90)]
    exact = logits_of("smolvlm", images, dtype=FP32, ops=Ops)
    ours = logits_of("smolvlm", images, dtype=BF16, ops=lambda *_: cpu_ops(BF16, level))
    assert (ours - exact).norm() < 1.5 * (logits_of("smolvlm", images, dtype=BF16, ops=Ops) - exact).norm()


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_a_quantized_model_matches_its_dequantized_weights(quantize):
    expected = logits_of("qwen2", dtype=FP32, quantize=quantize, ops=Ops)
    with fastlook.load(tiny_checkpoint("qwen2"), device="cpu", dtype=FP32, quantize=quantize) as model:
        assert isinstance(model._runner.ops, CpuOps)
        assert (trace_logits(model, PROMPT, forced=FORCED) - expected).abs().max() < 1e-3


def test_tokens_do_not_depend_on_the_batch_or_on_another_model(set_threads):
    set_threads(2)
    requests = [
        {"prompt": PROMPT[: 3 + 11 * i], "max_tokens": 4 + i, "temperature": i % 2, "seed": i}
        for i in range(9)
    ]
    with load("mistral", dtype=FP32, ops=CpuOps) as first, load("mistral", dtype=FP32, ops=CpuOps) as second:
        alone = [first.generate(**request).token_ids for request in requests]
        first.clear_caches()
        with ThreadPoolExecutor() as pool:
            for answers in pool.map(lambda model: model.generate_many(requests), (first, second)):
                assert [answer.token_ids for answer in answers] == alone


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP is slowed by idle teams")
def test_loading_starts_no_team_on_the_caller_s_thread_and_a_request_ends_none(set_threads):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    set_threads(3)
    tiny_checkpoint("llama")

    def call():
        with load("llama", dtype=FP32) as model:
            before = threads()
            torch.ones(1 << 20).sum()
            team = threads() - before
            model.generate("Hello", max_tokens=2)
            assert len(team) == 2 and team <= threads()

    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(call).result()
