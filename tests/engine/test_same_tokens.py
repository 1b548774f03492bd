"""In float32 a request gives the tokens that it gives alone, whatever else the engine does."""

import functools

import numpy as np
import pytest
from PIL import Image

from fastlook._runtime import sequence
from fastlook._runtime.cache import Cache
from fastlook._runtime.runner import Runner
from tests.engine.harness import (
    alone,
    answer_of,
    assert_holds_nothing,
    load,
    paused,
    together,
    tokens_of,
)
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import random_image, reference_tokens

CAT, DOG = random_image(90, 60, 1), random_image(90, 60, 2)
STORY = "Once there was a lighthouse keeper who counted the ships. " * 2
REQUESTS = [
    {"ignore_eos": True, "max_tokens": 20} | request
    for request in (
        {"prompt": "What is this?", "images": [CAT], "max_tokens": 36},
        {"prompt": "What is this?", "images": [DOG], "temperature": 1.0, "seed": 1, "max_tokens": 36},
        {"prompt": STORY, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 2},
        {"prompt": STORY + "Go on.", "temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 2},
        {"prompt": "Compare.", "images": [CAT, DOG, CAT], "regex": "[a-z ]{30}"},
        {"prompt": "Hi", "max_tokens": 1},
        {"prompt": "Count.", "temperature": 1.5, "min_p": 0.05, "presence_penalty": 2, "seed": 3},
    )
]
FAMILIES = ["llava_next", "qwen3_vl"]  # tiles; and three position axes with features in deep layers
PAGES = {"llava_next": 20, "qwen3_vl": 14}  # little more than the longest request needs


@functools.cache
def expected(family):
    with load(family) as model:
        return tokens_of(alone(model, request) for request in REQUESTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_alone_means_transformers_tokens(family):
    reference = reference_tokens(tiny_checkpoint(family), "What is this?", [CAT], max_tokens=36)
    assert len(reference) > 16 and expected(family)[0][: len(reference)] == reference


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_and_then_cached(family, runs_ahead):
    with load(family, runs_ahead=runs_ahead) as model:
        first, again = together(model, REQUESTS), together(model, REQUESTS[::-1])[::-1]
        assert tokens_of(first) == tokens_of(again) == expected(family)
        assert [a.cached_tokens for a in again] == [(a.prompt_tokens - 1) // 16 * 16 for a in again]
        stats = model.stats()
        assert stats.image_cache_misses == 2
        assert stats.prompt_tokens == sum(answer.prompt_tokens for answer in first + again)
        assert stats.cached_tokens == sum(answer.cached_tokens for answer in first + again)
        assert stats.generated_tokens == 2 * sum(map(len, expected(family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_with_no_room_for_features(family, runs_ahead):
    with load(family, runs_ahead=runs_ahead, chunk_rows=13, plan={"feature_bytes": 0}) as model:
        assert tokens_of(together(model, REQUESTS)) == expected(family)
        assert model.stats().image_cache_misses <= 5  # an image is not encoded again for each chunk


def crowded(family, runs_ahead):
    plan = {"first_pages": 3, "max_pages": PAGES[family]}
    with load(family, runs_ahead=runs_ahead, chunk_rows=50, plan=plan) as model:
        answers = together(model, [*REQUESTS, *CROWD])
        assert_holds_nothing(model)
        assert model.stats().preemptions > 0 and model.stats().cache_tokens == (PAGES[family] - 1) * 16
        return tokens_of(answers)


CROWD = [
    {
        "prompt": str(n),
        "max_tokens": 50,
        "ignore_eos": True,
        "temperature": 1,
        "frequency_penalty": 1,
        "seed": n,
    }
    for n in range(4)
]


@functools.cache
def expected_with_crowd(family):
    with load(family) as model:
        return expected(family) + tokens_of(alone(model, request) for request in CROWD)


@pytest.mark.parametrize("family", FAMILIES)
def test_preempted_in_a_cache_that_grows(family, runs_ahead):
    assert crowded(family, runs_ahead) == expected_with_crowd(family)


def test_joining_and_leaving_at_any_step(runs_ahead):
    with load("llava_next", runs_ahead=runs_ahead, chunk_rows=40) as model:
        streams = []
        for request in REQUESTS:
            with paused(model):
                passer_by = model.stream(request["prompt"], request.get("images"), regex="a+b")
                streams.append(model.stream(**request))
            next(passer_by)
            passer_by.close()
        assert tokens_of(map(answer_of, streams)) == expected("llava_next")


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (sequence, "_cache_identity", lambda real: lambda prompt: list(prompt.token_ids)),
        (Runner, "sample", lambda real: lambda *given: forget_rows(real(*given))),
        (Cache, "resize", lambda real: lambda cache, *size: (real(cache, *size), cache.layers[0].zero_())),
    ],
    ids=["images share a name", "an unseen token comes from another row", "growing loses a layer"],
)
def test_a_planted_fault_changes_the_tokens(owner, name, fault, monkeypatch):
    right = expected_with_crowd("llava_next")
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    assert crowded("llava_next", runs_ahead=True) != right


def forget_rows(output):
    for each in output.sequences:
        each.sampled_row = 0
    return output


BYTES = np.random.default_rng(0).bytes(6 * 4 * 3)
PAIRS = {
    "another image": (CAT, DOG),
    "6x4 and 4x6": (Image.frombytes("RGB", (6, 4), BYTES), Image.frombytes("RGB", (4, 6), BYTES)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_different_pictures_share_no_cache_entry(model, pair):
    first, second = ({"prompt": STORY, "images": [i], "max_tokens": 4, "logprobs": 0} for i in PAIRS[pair])
    wanted, other = alone(model, second), alone(model, first)
    answer = model.generate(**second)
    assert answer.logprobs == wanted.logprobs != other.logprobs
    assert (answer.cached_tokens, model.stats().image_cache_hits) == (0, 0)


def test_one_picture_at_two_levels_of_detail_shares_no_cache_entry():
    with load("smolvlm") as model:
        coarse = {"prompt": "?", "images": [CAT], "max_tokens": 4, "logprobs": 0, "max_image_tokens": 4}
        wanted = alone(model, coarse)
        assert alone(model, coarse | {"max_image_tokens": None}).prompt_tokens > wanted.prompt_tokens
        assert model.generate(**coarse).logprobs == wanted.logprobs


def test_a_follow_up_pays_only_for_its_new_tokens(model):
    question = {"role": "user", "content": [{"type": "image", "image": CAT}, "What is this?"]}
    first = model.generate([question], regex="[0-9]{40}")
    chat = [question, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    answer = model.generate(chat, max_tokens=8)
    assert answer.cached_tokens >= (first.prompt_tokens + 39) // 16 * 16
    assert (model.stats().image_cache_misses, model.stats().image_cache_hits) == (1, 0)
    fresh = alone(model, {"prompt": chat, "max_tokens": 8})
    assert (fresh.token_ids, fresh.cached_tokens) == (answer.token_ids, 0)


def test_the_image_cache_is_bounded_and_drops_the_longest_unused():
    with load(plan={"feature_bytes": 2 * 16 * 128 * 4}) as model:
        misses = []
        for turn, seed in enumerate([0, 1, 0, 2, 0, 1]):
            model.generate(f"{turn}<image>", [random_image(20, 20, seed)], raw=True, max_tokens=1)
            misses.append(model.stats().image_cache_misses)
        assert misses == [1, 2, 2, 3, 3, 4]
