"""Threads, asyncio, streams that are left early, and many requests in one call."""

import asyncio
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageSequence

from fastlook import Answer, GenerationError, InputError
from tests.engine.harness import (
    ENDLESS,
    PATIENCE,
    alone,
    answer_of,
    assert_holds_nothing,
    load,
    paused,
    settled_stats,
    tokens_of,
)
from tests.support.oracle import random_image

REQUESTS = [
    {"prompt": f"Number {n}?", "images": [random_image(30, 20, n % 3)], "max_tokens": 3 + n}
    | {"temperature": n % 2, "seed": n}
    for n in range(8)
]
QUICK = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def expected():
    with load() as model:
        return tokens_of(alone(model, request) for request in REQUESTS)


def test_many_threads(model, expected):
    def ask(n):
        if n % 5 == 0:
            model.clear_caches()
            model.stream("Never read.", **ENDLESS)
        request = REQUESTS[n % 8]
        return model.generate(**request) if n % 3 else answer_of(model.stream(**request))

    with ThreadPoolExecutor(16) as pool:
        assert tokens_of(pool.map(ask, range(48), timeout=PATIENCE)) == expected * 6


def test_asyncio_forms(model, expected):
    async def streamed(request):
        async with model.astream(**request) as stream:
            assert "".join([piece async for piece in stream]) == stream.answer.text
        return stream.answer

    async def main():
        return await asyncio.gather(*(model.agenerate(**r) for r in REQUESTS), *map(streamed, REQUESTS))

    assert tokens_of(asyncio.run(main())) == expected * 2


def test_bad_input_raises_at_the_call_or_at_the_first_await(model):
    with pytest.raises(InputError, match="top_p"):
        model.stream("Hi", top_p=2)

    async def main():
        for step in (lambda stream: stream.start(), anext):
            stream = model.astream("Hi", top_p=2)
            with pytest.raises(InputError, match="top_p"):
                await step(stream)

    asyncio.run(main())


def test_a_cancelled_task_stops_its_request(model):
    async def main():
        task = asyncio.create_task(model.agenerate("Hi", **ENDLESS))
        while not model.stats().generated_tokens:
            await asyncio.sleep(0.002)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert_holds_nothing(model)

    asyncio.run(main())


def test_a_task_cancelled_while_its_image_is_read_leaves_nothing_running(model):
    reading, cancelled = threading.Event(), threading.Event()

    def slow_image():
        reading.set()
        cancelled.wait(PATIENCE)
        return random_image(20, 20)

    async def main():
        task = asyncio.create_task(model.agenerate("Hi", [slow_image], **ENDLESS))
        await asyncio.to_thread(reading.wait, PATIENCE)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return task

    assert asyncio.run(main()).cancelled()  # which waits for the thread
    assert_holds_nothing(model)


def test_a_stream_that_outlives_its_event_loop_harms_nothing(model):
    stream = model.astream("Hi", max_tokens=20, **ENDLESS)
    with paused(model):
        asyncio.run(stream.start())
    assert len(model.generate("Hi", max_tokens=25, **ENDLESS).token_ids) == 25


def test_a_dropped_stream_frees_its_pages(model):
    stream = model.stream("Hi", **ENDLESS)
    next(stream)
    assert settled_stats(model).cache_tokens_in_use > 0
    del stream
    assert_holds_nothing(model)


def test_a_closed_stream_frees_its_pages_and_has_no_answer(model):
    with model.stream("Hi", **ENDLESS) as stream:
        next(stream)
    assert_holds_nothing(model)
    assert (list(stream), stream.answer) == ([], None)


def test_a_dropped_async_stream_frees_its_pages(model):
    async def main():
        async for _ in model.astream("Hi", **ENDLESS):
            break
        assert_holds_nothing(model)

    asyncio.run(main())


def test_closing_a_waiting_stream_wakes_its_reader(model):
    with ThreadPoolExecutor(1) as pool:
        with paused(model):
            stream = model.stream("Hi", **ENDLESS)
            reader = pool.submit(list, stream)
            stream.close()
        assert reader.result(PATIENCE) == []
    assert model.stats().generated_tokens == 0


def test_generate_many_answers_in_order(model, expected):
    assert tokens_of(model.generate_many(REQUESTS[::-1])) == expected[::-1]
    assert model.generate_many([]) == []


def test_generate_many_raises_the_first_error_and_stops_the_rest(model):
    with pytest.raises(InputError, match=r"(?s)max_tokens.*request 1"):
        model.generate_many([QUICK, QUICK | {"max_tokens": 0}, {"prompt": "Hi", **ENDLESS}])
    join_readers()
    assert_holds_nothing(model)


def join_readers():
    for thread in threading.enumerate():
        if thread.name.startswith("fastlook-images"):
            thread.join(PATIENCE)


def test_generate_each_goes_on_past_every_kind_of_error(model, expected):
    def broken():
        raise OSError("the camera is unplugged")

    bad = [
        {"prompt": "?", "images": [b"not a picture"]},
        "?",
        {"images": []},
        {"prompt": "?", "images": broken},
    ]
    first, *errors, last = model.generate_each([REQUESTS[0], *bad, REQUESTS[1]])
    assert tokens_of([first, last]) == expected[:2]
    assert [type(error) for error in errors] == [InputError] * 3 + [GenerationError]
    assert "OSError: the camera is unplugged" in str(errors[-1])


def test_generate_each_is_lazy_and_stops_when_it_is_left(model):
    read = itertools.count()
    answers = model.generate_each(QUICK if n == 0 else {"prompt": "Hi", **ENDLESS} for n in read)
    assert isinstance(next(answers), Answer)
    assert next(read) == model._window
    del answers
    join_readers()
    assert_holds_nothing(model)


def test_answers_already_asked_for_come_before_the_iterables_own_error(model, expected):
    def requests():
        yield from REQUESTS[:2]
        raise OSError("the list ends badly")

    answers = model.generate_each(requests())
    assert tokens_of(itertools.islice(answers, 2)) == expected[:2]
    with pytest.raises(OSError, match="ends badly"):
        next(answers)


def test_one_dict_may_be_refilled_for_each_request(model, expected):
    def requests():
        reused = {}
        for request in REQUESTS:
            reused.update(request)
            yield reused

    assert tokens_of(model.generate_many(requests())) == expected


@pytest.mark.parametrize("requests", [None, "Hi", QUICK])
def test_requests_must_be_an_iterable_of_dicts(model, requests):
    for run in (model.generate_many, model.generate_each):
        with pytest.raises(InputError, match="list of dicts"):
            run(requests)


def test_requests_may_share_one_lazy_image_or_open_file(model, tmp_path):
    random_image(300, 200).save(path := tmp_path / "photo.png")
    request = {"prompt": "?", "max_tokens": 3}
    wanted = model.generate(**request, images=path).token_ids
    with Image.open(path) as lazy, path.open("rb") as file:
        for source in (lazy, file):
            assert tokens_of(model.generate_many([request | {"images": source}] * 6)) == [wanted] * 6


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_rather_than_left_waiting(model):
    if not (child := os.fork()):
        refused = False
        try:
            model.stream("Hi")
        except GenerationError as error:
            refused = "fork" in str(error) and not model.stats().healthy
        finally:
            os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0


def refilled(kind, pictures, folder):
    """Yields each picture through one object, or through one that is closed straight after."""
    pictures[0].save(folder / "pages.tif", save_all=True, append_images=pictures[1:])
    buffer = np.zeros((20, 30, 3), np.uint8)
    for picture, frame in zip(
        pictures, ImageSequence.Iterator(Image.open(folder / "pages.tif")), strict=False
    ):
        buffer[:] = picture
        picture.copy().save(path := folder / "one.png")
        with Image.open(path) as opened, path.open("rb") as file:
            yield {"frame": frame, "array": buffer, "opened": opened, "file": file}[kind]


@pytest.mark.filterwarnings("ignore:.*has 6 pages")
@pytest.mark.parametrize("kind", ["frame", "array", "opened", "file"])
def test_an_iterator_may_reuse_or_close_an_image_that_it_has_yielded(model, kind, tmp_path, monkeypatch):
    pictures = [random_image(30, 20, seed) for seed in range(6)]
    asked = {"max_tokens": 1, "logprobs": 0}

    def scores(answers):
        return [answer.logprobs[0].logprob for answer in answers]

    wanted = scores(model.generate("Hi", picture, **asked) for picture in pictures)
    together = scores([model.generate("Hi", pictures[:2], **asked)])
    assert len({round(score, 3) for score in wanted}) == 6
    two = itertools.islice(refilled(kind, pictures, tmp_path), 2)
    assert scores([model.generate("Hi", two, **asked)]) == pytest.approx(together, abs=1e-4)

    exhausted, begin = threading.Event(), model._begin
    monkeypatch.setattr(model, "_begin", lambda request: exhausted.wait(PATIENCE) and begin(request))

    def requests():
        for image in refilled(kind, pictures, tmp_path):
            yield {"prompt": [{"role": "user", "content": [{"image": image}, "Hi"]}], **asked}
        exhausted.set()

    assert scores(model.generate_many(requests())) == pytest.approx(wanted, abs=1e-4)


def test_an_iterators_bad_image_fails_only_its_own_request(model):
    images = (np.zeros((9, 9, 9)), np.zeros((9, 9, 3)))
    bad, good = model.generate_each(QUICK | {"images": image} for image in images)
    assert isinstance(bad, InputError) and "shape" in str(bad) and isinstance(good, Answer)
