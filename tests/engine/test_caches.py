"""What the cache keeps, and what it lets go of."""

import pytest
import torch

from fastlook._checkpoint.loader import open_checkpoint
from fastlook._runtime import memory
from tests.engine.harness import load, paused, together
from tests.support.checkpoints import save_checkpoint
from tests.support.oracle import random_image, reference_logits
from tests.support.tracing import trace_logits

CHATS = [
    {"prompt": f"Chat {n}. " + "Tell me more. " * 4, "images": [random_image(30, 30, n)], "max_tokens": 2}
    for n in range(40)
]


def reuse(model):
    """Whether each chat finds its whole prefix, once all have had a turn."""
    for chat in CHATS:
        model.generate(**chat)
    return [
        a.cached_tokens == (a.prompt_tokens - 1) // 16 * 16
        for chat in CHATS
        for a in [model.generate(**chat)]
    ]


def test_forty_chats_that_take_turns_reuse_their_prefixes_until_the_memory_is_given_back(monkeypatch):
    with load(context=256) as model:
        size = model.stats().cache_tokens
        assert all(reuse(model)) and model.stats().cache_tokens > 8 * size
        model.clear_caches()
        assert model.stats().cache_tokens == size
        assert sum(layer.shape[0] for layer in model._runner.cache.layers) == 2 * (size // 16 + 1)
        monkeypatch.setattr(memory, "spare_bytes", lambda device: 0)
        assert not any(reuse(model)) and model.stats().cache_tokens == size


def test_clearing_leaves_running_answers_their_pages(runs_ahead):
    request = {"prompt": "Go on", "max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 0}
    with load(context=256, runs_ahead=runs_ahead) as model:
        expected = model.generate(**request).token_ids
        model.generate_many(CHATS[:8])
        stream = model.stream(**request)
        for _ in range(3):
            next(stream)
            model.clear_caches()
        assert list(stream) and stream.answer.token_ids == expected


@pytest.mark.parametrize("full_layers", [0, 1])
def test_a_sliding_layer_frees_the_pages_behind_its_window(full_layers, runs_ahead, tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": full_layers}
    folder, prompt, forced = (
        save_checkpoint("qwen2", tmp_path, sliding),
        "One by one. " * 60,
        list(range(40, 100)),
    )
    expected = reference_logits(folder, prompt, forced=forced)
    with load(runs_ahead=runs_ahead, checkpoint=vars(open_checkpoint(folder)), chunk_rows=32) as model:
        model._runner.keeps_prefixes = False
        with paused(model), torch.inference_mode():
            for layer in model._runner.cache.layers:
                layer.fill_(torch.nan)
        for _ in ("fresh", "after a prefix hit"):
            assert (trace_logits(model, prompt, forced=forced[:9]) - expected[:9]).abs().max() < 1e-3
        assert model.stats().cached_tokens > 500
        assert (trace_logits(model, prompt, forced=forced) - expected).abs().max() < 1e-3
        assert model._runner.cache.pages[-1] <= 8 and not model.stats().preemptions


@pytest.mark.parametrize("max_memory", [None, "1GiB"])
def test_unpacked_weights_come_with_a_crowd_and_only_from_spare_memory(max_memory, monkeypatch):
    rooms, prompts = [], [{"prompt": f"{n} " * 150, "max_tokens": 2} for n in range(9)]
    with load("llama", max_memory=max_memory, context=1024, chunk_rows=4096) as model:
        monkeypatch.setattr(model._runner.ops, "keep_unpacked", lambda _, room: rooms.append(room) or room)
        monkeypatch.setattr(memory, "spare_bytes", lambda _: 1000)
        together(model, prompts[:2])
        assert not rooms
        for _ in range(2):
            model.clear_caches()
            together(model, prompts)
        assert rooms == ([] if max_memory else [500, 0, 500])
        together(model, [{"prompt": "abc"[n % 3] * n, "max_tokens": 30} for n in range(500, 900, 20)])
        assert rooms[3:] == ([] if max_memory else [0])  # the growing cache has taken their room
