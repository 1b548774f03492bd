"""What only a real device shows: graphs of the reference operations, and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastlook
from fastlook._engine.tracing import trace_logits
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_logits

pytestmark = pytest.mark.gpu


def test_reference_operations_run_inside_graphs():
    folder, images, forced = tiny_checkpoint("llava_next"), [random_image(150, 90)], list(range(40, 60))
    with pytest.warns(fastlook.FastlookWarning, match="slower"):
        model = fastlook.load(folder, device="cuda", dtype="float32")
    with model:
        actual = trace_logits(model, "What?", images, forced=forced)
        assert len(model._runner._graphs) == 1
        torch.testing.assert_close(
            actual, reference_logits(folder, "What?", images, forced=forced), atol=1e-3, rtol=0
        )
        requests = [{"prompt": "a" * n, "max_tokens": 20, "top_k": 9, "seed": n} for n in range(1, 12)]
        alone = [model.generate(**request).token_ids for request in requests]
        assert [answer.token_ids for answer in model.generate_many(requests)] == alone


def test_the_cache_grows_under_running_graphs():
    options = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}
    with fastlook.load(tiny_checkpoint("llama"), device="cuda", dtype="float16", context=256) as model:
        forced = model.generate("Go on", **options).token_ids
        expected, size = trace_logits(model, "Go on", forced=forced), model.stats().cache_tokens
        beside = [model.stream(f"{n} more", **options) for n in range(20)]
        actual = trace_logits(model, "Go on", forced=forced)
        assert all(list(stream) and stream.answer for stream in beside)
        assert model.stats().cache_tokens > size
        assert (actual - expected).norm() / expected.norm() < 0.01


def test_closing_gives_the_memory_back():
    def use():
        with fastlook.load(tiny_checkpoint("llava"), device="cuda", max_memory="3GiB") as model:
            model.generate("What?", [random_image(60, 60)], max_tokens=4)
            return torch.cuda.memory_allocated()

    before = torch.cuda.memory_allocated()
    held = use() - before
    assert held > 2**29
    assert torch.cuda.memory_allocated() - before < 2**27  # cuBLAS keeps its workspaces


def test_a_spoiled_capture_costs_no_request(monkeypatch):
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with fastlook.load(tiny_checkpoint("llama"), device="cuda", dtype="float16") as model:
        expected, ops = model.generate("Go on", **options).token_ids, model._runner.ops
        model._runner._graphs.clear()
        model.clear_caches()
        attend = ops.attend

        def spoiled(*arguments):
            if torch.cuda.is_current_stream_capturing():
                monkeypatch.undo()
                with ThreadPoolExecutor() as other_thread:
                    other_thread.submit(torch.cuda.synchronize).exception()
            return attend(*arguments)

        monkeypatch.setattr(ops, "attend", spoiled)
        with pytest.warns(fastlook.FastlookWarning, match="could not be captured"):
            assert model.generate("Go on", **options).token_ids == expected
        assert len(model._runner._graphs) == 1
