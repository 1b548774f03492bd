"""One bad request harms no other, and the memory comes back."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastlook import GenerationError, InputError
from fastlook._prompt.grammar import FormatGrammar
from fastlook._runtime import memory
from fastlook._runtime.sampler import StepOutput
from tests.engine.harness import (
    ENDLESS,
    PATIENCE,
    alone,
    answer_of,
    assert_holds_nothing,
    begin_together,
    load,
    paused,
    settled_stats,
    together,
    tokenizer,
    tokens_of,
)
from tests.support.oracle import random_image

GOOD = [
    {"prompt": f"Number {n}?", "max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": n}
    | {"frequency_penalty": 1}
    for n in range(5)
]
PICTURED = {"prompt": "What is this?", "images": [random_image(40, 30)], "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected():
    with load() as model:
        return tokens_of(alone(model, request) for request in GOOD)


def exhaust_the_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def exhaust_the_cpu(*_):
    torch.empty(2**60, dtype=torch.uint8)


def exhaust_python(*_):
    raise MemoryError


def encoding_to(value):
    def encode(pictures):
        yield 0
        return [torch.tensor(value)] * len(pictures)

    return encode


def assert_fails_alone(model, bad, expected, message):
    streams = begin_together(model, [*GOOD[:3], bad, *GOOD[3:]])
    with pytest.raises(GenerationError, match=message):
        answer_of(streams.pop(3))
    assert tokens_of(map(answer_of, streams)) == expected


@pytest.mark.parametrize("exhaust", [exhaust_the_gpu, exhaust_the_cpu, exhaust_python])
def test_running_out_of_memory_fails_one_request_and_the_next_works(model, expected, exhaust, monkeypatch):
    wanted = alone(model, PICTURED).token_ids
    model.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr(model._runner.media, "encode", exhaust)
        assert_fails_alone(model, PICTURED, expected, "ran out of memory on cpu.*max_image_tokens")
    assert model.generate(**PICTURED).token_ids == wanted


def test_running_out_of_memory_before_the_engine_is_a_fastlook_error(model, monkeypatch):
    monkeypatch.setattr(model._prompts.pictures, "read", exhaust_python)
    with pytest.raises(GenerationError, match="ran out of memory"):
        model.generate(**PICTURED)


@pytest.mark.parametrize("step", [1, 2, 7])
@pytest.mark.parametrize("operation", ["attend", "sample"])
def test_a_step_that_fails_once_loses_nothing(model, expected, operation, step, monkeypatch):
    ops, calls = model._runner.ops, iter(range(1, 10**6))
    real = getattr(ops, operation)
    monkeypatch.setattr(ops, operation, lambda *a: exhaust_the_gpu() if next(calls) == step else real(*a))
    assert tokens_of(together(model, GOOD)) == expected
    assert model.stats().preemptions == 5


def test_tokens_that_never_reach_the_host_are_computed_again(expected, monkeypatch):
    real, calls = StepOutput.results, iter(range(10**6))
    monkeypatch.setattr(
        StepOutput,
        "results",
        lambda samples: exhaust_python() if next(calls) == 3 else real(samples),
    )
    with load(runs_ahead=True) as model, ThreadPoolExecutor(1) as pool:
        try:
            assert tokens_of(pool.submit(together, model, GOOD).result(PATIENCE)) == expected
        finally:
            model.close()


@pytest.mark.parametrize("exhaust", [exhaust_the_gpu, exhaust_the_cpu])
def test_a_cache_that_cannot_grow_fails_only_what_cannot_fit(runs_ahead, expected, exhaust, monkeypatch):
    with load(runs_ahead=runs_ahead, plan={"first_pages": 8}) as model:
        monkeypatch.setattr(model._runner.cache, "_allocate", exhaust)
        for too_long in ({"prompt": "x" * 200}, {"prompt": "x" * 80, **ENDLESS}):
            assert_fails_alone(model, too_long, expected, "ran out of memory")
        assert_holds_nothing(model)


def test_the_engine_outlives_a_failure_to_set_working_memory_aside(runs_ahead, expected, monkeypatch):
    with load(runs_ahead=runs_ahead, plan={"first_pages": 2}) as model:
        monkeypatch.setattr(memory, "reserve_working_memory", exhaust_the_gpu)
        assert tokens_of(together(model, GOOD)) == expected


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_one_request_and_poison_no_cache(
    model, expected, poison, monkeypatch
):
    wanted = alone(model, PICTURED).token_ids
    model.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr(model._runner.media, "encode", encoding_to(poison))
        assert_fails_alone(model, PICTURED, expected, "not finite")
    assert model.generate(**PICTURED).token_ids == wanted
    assert tokens_of(together(model, GOOD)) == expected  # on pages that held NaNs


def test_an_overflow_in_float16_names_the_remedy(monkeypatch):
    with load(dtype="float16") as model:
        monkeypatch.setattr(model._runner.media, "encode", encoding_to(1e6))
        with pytest.raises(GenerationError, match='dtype="bfloat16"'):
            model.generate(**PICTURED, temperature=1, top_p=0.5, logprobs=2)


@pytest.mark.parametrize("method", ["fill_mask", "accept"])
def test_a_grammar_that_gives_up_costs_the_others_nothing(model, expected, method, monkeypatch):
    def give_up(*_):
        raise GenerationError("The answer could not be held to its format.")

    monkeypatch.setattr(FormatGrammar, method, give_up)
    assert_fails_alone(model, {"prompt": "?", "regex": "a+"}, expected, "^The answer could not be held")
    assert model.stats().preemptions == 0


def test_a_token_that_the_model_has_no_row_for_is_refused():
    larger = tokenizer.__wrapped__()
    larger.add_tokens([f"word{n}!" for n in range(40)])
    with load("llama", checkpoint={"tokenizer": larger}) as model:
        with pytest.raises(InputError, match="word39!"):
            model.generate("Say word39!", raw=True)
        assert model.generate("Say word0!", raw=True, max_tokens=1).token_ids


@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_stops_the_request_and_the_next_works(model, expected, many, monkeypatch, interruptible):
    real, calls, main = model._runner.sample, iter(range(10**6)), threading.main_thread().ident

    def sample(*arguments):
        if next(calls) == 20:
            signal.pthread_kill(main, signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(model._runner, "sample", sample)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        model.generate_many([{"prompt": "Hi", **ENDLESS}]) if many else model.generate("Hi", **ENDLESS)
    assert_holds_nothing(model)
    del interrupt  # kept until now, as an interactive prompt keeps it and with it the call's frames
    assert tokens_of(together(model, GOOD)) == expected


def watch_memory(model):
    held = model._runner
    tensors = (held.decoder.embedding, held.decoder.blocks[0].ffn.down.weight, held.cache.layers[0])
    pictures = (entry.picture.pixels for entry in model._prompts.pictures._recent.values())
    return [weakref.ref(each) for each in (*tensors, *held.media._kept.values(), *pictures)]


def test_a_dead_engine_fails_every_request_and_says_why(runs_ahead, monkeypatch, caplog):
    with load(runs_ahead=runs_ahead) as model:
        monkeypatch.setattr(model._worker.engine.scheduler, "schedule", lambda _: 1 / 0)
        for stream in begin_together(model, GOOD):
            with pytest.raises(GenerationError, match="engine stopped: ZeroDivisionError"):
                next(stream)
        with pytest.raises(GenerationError, match="Load the model again"):
            model.generate("Hi")
        assert not model.stats().healthy and "ZeroDivisionError" in caplog.text


def test_closing_fails_what_runs_and_gives_the_memory_back(runs_ahead, tmp_path, monkeypatch):
    random_image(40, 30).save(photo := tmp_path / "photo.png")
    with load(runs_ahead=runs_ahead) as model:
        with monkeypatch.context() as patch, pytest.raises(GenerationError) as kept_error:
            patch.setattr(model._runner.ops, "attend", lambda *_: chained_failure())
            model.generate("Hi")
        read, unread = (model.stream("Hi", [photo], **ENDLESS) for _ in range(2))
        next(read)
        with paused(model):
            watched = watch_memory(model)
    assert isinstance(kept_error.value.__cause__, ValueError)
    with pytest.raises(GenerationError, match="closed"):
        list(read)
    unread.close()
    assert [ref() is None for ref in watched] == [True] * 5
    with pytest.raises(GenerationError, match="closed"):
        model.generate("Hi")
    model.close()
    model.clear_caches()
    assert not model.stats().healthy and model.stats().generated_tokens > 0


def chained_failure():
    try:
        return {}["key"]
    except KeyError as error:
        raise ValueError("no key") from error


def test_a_dropped_model_lasts_as_long_as_its_streams(runs_ahead):
    model = load(runs_ahead=runs_ahead)
    watched, thread, stream = watch_memory(model), model._worker._thread, model.stream(**GOOD[0])
    del model
    assert len(answer_of(stream).token_ids) == 12
    thread.join(PATIENCE)
    gc.collect()
    assert [ref() is None for ref in watched] == [True] * 3


def test_an_idle_model_keeps_nothing_of_its_requests(model, monkeypatch):
    real, seen = model._worker.submit, []
    monkeypatch.setattr(model._worker, "submit", lambda r: (seen.append(weakref.ref(r.sequence)), real(r)))
    gc.disable()  # a cycle would keep images for as long as the collector pleases
    try:
        model.generate(**PICTURED, regex="a{3}", logprobs=1, repetition_penalty=2)
        model.stream(**PICTURED).close()
        settled_stats(model)
        while not model._worker.engine.idle:  # a step may still be in flight
            time.sleep(0.01)
        settled_stats(model)
        assert [ref() for ref in seen] == [None, None]
    finally:
        gc.enable()
