"""What only a real device shows: graphs of the reference operations, and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastlook
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.tracing import trace_logits

pytestmark = pytest.mark.gpu


def test_reference_operations_run_inside_graphs(replayed):
    folder, images, forced = tiny_checkpoint("llava_next"), [random_image(150, 90)], list(range(40, 60))
    with pytest.warns(fastlook.FastlookWarning, match="slower"):
        model = fastlook.load(folder, device="cuda", dtype="float32")
    with model:
        replayed.clear()
        actual = trace_logits(model, "What?", images, forced=forced)
        assert len(replayed) == len(forced) - 1
        torch.testing.assert_close(
            actual, reference_logits(folder, "What?", images, forced=forced), atol=1e-3, rtol=0
        )
        requests = [{"prompt": "a" * n, "max_tokens": 20, "top_k": 9, "seed": n} for n in range(1, 12)]
        alone = [model.generate(**request).token_ids for request in requests]
        assert [answer.token_ids for answer in model.generate_many(requests)] == alone


def test_the_cache_grows_under_running_graphs():
    options = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}
    with fastlook.load(tiny_checkpoint("llama"), device="cuda", dtype="float16", context=256) as model:
        first_size, forced = model.stats().cache_tokens, model.generate("Go on", **options).token_ids
        expected, size = trace_logits(model, "Go on", forced=forced), model.stats().cache_tokens
        beside = [model.stream(f"{n} more", **options) for n in range(20)]
        actual = trace_logits(model, "Go on", forced=forced)
        assert all(list(stream) and stream.answer for stream in beside)
        assert model.stats().cache_tokens > size
        assert (actual - expected).norm() / expected.norm() < 0.01
        model.clear_caches()
        assert model.stats().cache_tokens == first_size
        assert (trace_logits(model, "Go on", forced=forced) - expected).norm() / expected.norm() < 0.01


def test_no_capture_can_fail_the_callers_cuda_calls():
    """Any capture would: of a new batch size, of a number of tiles, or after the cache has grown."""
    requests = [
        {
            "prompt": "a" * n,
            "images": [random_image(30 + 20 * n, 90)],
            "max_tokens": 2 + n,
            "ignore_eos": True,
        }
        for n in range(40)
    ]
    with (
        fastlook.load(tiny_checkpoint("llava_next"), dtype="float16", context=512) as model,
        ThreadPoolExecutor() as pool,
    ):
        size, answers = model.stats().cache_tokens, pool.submit(model.generate_many, requests)
        while not answers.done():
            torch.rand(4, device="cuda")
            torch.cuda.synchronize()
        assert len(answers.result()) == 40 and model.stats().cache_tokens > size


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
