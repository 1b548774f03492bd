"""Dynamo traces for real, with fullgraph. The graphs run uncompiled, since Inductor would take minutes."""

import pytest
import torch

import fastlook
from fastlook._ops import compiled
from tests.support.checkpoints import save_checkpoint, tiny_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.tracing import trace_logits

EXACT = {"device": "cpu", "dtype": "float32", "context": 2048}
FORCED = [5, 17, 101, 42]


@pytest.fixture
def graphs(monkeypatch):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(compiled, "BACKEND", backend)
    return traced


def requests():
    """Twenty sizes and lengths. The longest takes two steps, and the last has no image."""
    sizes = [(16 + 23 * index, 16 + 131 * index % 300) for index in range(18)] + [(900, 20), (700, 700)]
    greedy = {"max_tokens": 4, "ignore_eos": True}
    return [
        {"prompt": "the cat" + "s" * (3 * index**2), "images": random_image(*size), **greedy}
        for index, size in enumerate(sizes)
    ] + [{"prompt": "a", "raw": True, **greedy}]


def results(model):
    alone = [model.generate(**request).token_ids for request in requests()]
    model.clear_caches()
    together = [answer.token_ids for answer in model.generate_many(requests())]
    return alone, together, trace_logits(model, "Why?", random_image(150, 90), forced=FORCED)


def assert_compiles_once(folder, graphs, **options):
    with fastlook.load(folder, **EXACT, **options) as plain:
        *expected, expected_logits = results(plain)
    with fastlook.load(folder, compile=True, **EXACT, **options) as model:
        warmed_up, size = len(graphs), model.stats().cache_tokens
        *tokens, logits = results(model)
        assert model.stats().cache_tokens > size
        regions = {getattr(code, "co_name", None) or code.__name__ for code, _ in model._runner.ops._regions}
    assert len(graphs) == warmed_up > 0
    assert tokens == expected
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
    return regions


def test_llava_next_never_recompiles(graphs):
    regions = assert_compiles_once(tiny_checkpoint("llava_next"), graphs)
    assert regions == {
        "_embed",
        "_run_block",
        "project",
        "_unpad",
        "_merge",
        "_prefill",
        "_decode",
        "_logits",
    }


def test_windows_of_patches_and_of_tokens_never_recompile(graphs, tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    folder = save_checkpoint("qwen2_5_vl", tmp_path, {"text_config": sliding})
    assert "_run_block" in assert_compiles_once(folder, graphs)


def test_deep_features_and_quantized_weights_never_recompile(graphs):
    assert "Merger" in assert_compiles_once(tiny_checkpoint("qwen3_vl"), graphs, quantize="int8")


@pytest.mark.parametrize("draft", ["ngram", "int4"])
def test_drafts_change_no_answer_and_compile_nothing(graphs, draft):
    folder, request = tiny_checkpoint("llama"), {"prompt": "ababab", "max_tokens": 24}
    request |= {"regex": "(ab[cd]){8}"} if draft == "ngram" else {}
    with fastlook.load(folder, **EXACT) as plain:
        expected = plain.generate(**request)
    with fastlook.load(folder, compile=True, draft=draft, **EXACT) as model:
        warmed_up, answer = len(graphs), model.generate(**request)
    assert (answer.token_ids, len(graphs)) == (expected.token_ids, warmed_up)
    assert answer.acceptance_rate > 0


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    with pytest.raises(fastlook.LoadError, match=r"needs a C\+\+ compiler"):
        fastlook.load(tiny_checkpoint("llava_next"), compile=True, **EXACT)


@pytest.mark.parametrize("options", [{"compile": "full"}, {"compile": True, "tensor_parallel": 2}])
def test_bad_options_are_refused(options):
    with pytest.raises(fastlook.InputError, match="compile"):
        fastlook.load(tiny_checkpoint("llava_next"), **options)


@pytest.mark.gpu
def test_inductor_on_a_gpu():
    folder, options = tiny_checkpoint("llava_next"), EXACT | {"device": "cuda"}
    with fastlook.load(folder, **EXACT) as plain:
        expected = results(plain)[-1]
    with fastlook.load(folder, compile=True, **options) as model:
        logits = results(model)[-1]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
def test_shared_keys_and_two_way_pictures(graphs, family):
    folder, image = tiny_checkpoint(family), random_image(150, 90)
    with fastlook.load(folder, compile=True, **EXACT) as model:
        logits = trace_logits(model, "Why?", image, forced=FORCED)
    torch.testing.assert_close(
        logits, reference_logits(folder, "Why?", [image], forced=FORCED), atol=1e-3, rtol=0
    )
