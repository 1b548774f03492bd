import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from fastlook import InputError
from fastlook._engine import held_pictures, many
from fastlook._models.family import finish
from tests.engine.harness import PATIENCE, load, paused
from tests.support.batches import REFERENCE
from tests.support.oracle import random_image
from tests.support.recipes import VISION_FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore:The model wrote the special token")
SHORT = {"max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def shrinks_all(monkeypatch):
    for name in "_MOST_UNSHRUNK_BYTES", "_SMALL_BYTES", "_PATCH_BYTES":
        monkeypatch.setattr(held_pictures, name, 0)


@pytest.mark.parametrize("family", VISION_FAMILIES)
@torch.inference_mode()
def test_a_shrunk_picture_has_the_same_features(family, shrinks_all):
    with load(family) as model:
        for size, cap in ((901, 640), 12), ((333, 1100), 80):
            prompt = model._prompts.build("What?", [random_image(*size)], max_image_tokens=cap)
            (whole,), (shrunk,) = prompt.media, model._pictures.shrink(prompt).media
            assert shrunk.data.nbytes < whole.data.nbytes / 2 and shrunk.key == whole.key
            encode = model._runner.media.encode
            assert torch.equal(*(finish(encode([(each.data, each.plan)]))[0] for each in (whole, shrunk)))


@pytest.mark.parametrize("size", [(336, 250), (2000, 3000), (9, 40)])
def test_resizing_in_strips_is_pillows(size):
    pixels = np.random.default_rng(0).integers(0, 256, (2100, 2700, 3), np.uint8)
    expected = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
    assert np.array_equal(REFERENCE.resize(torch.from_numpy(pixels), *size, "bicubic"), expected)


def test_only_the_first_large_pictures_stay_whole(monkeypatch):
    monkeypatch.setattr(held_pictures, "_MOST_UNSHRUNK_BYTES", 8_000_000)
    images = [Image.new("RGB", (1200, 1000), (shade, 0, 0)) for shade in range(4)]
    with load() as model:
        for _ in range(2):  # finished requests give their room back
            with paused(model):
                streams = [model.stream("What?", image, **SHORT) for image in images]
                held = sorted(
                    each.media[0].data.nbytes for each in model._pictures._waiting if not each.finished
                )
                pixels = [weakref.ref(each.media[0].data) for each in model._pictures._waiting]
            assert held[2:] == [3_600_000] * 2 and held[1] < 100_000
            model.generate("Hello", max_tokens=8, ignore_eos=True)
            assert not any(each() is not None for each in pixels), "unread answers hold no pictures"
            assert all(not stream._events.empty() for stream in streams)


def test_waiting_work_is_bounded_in_bytes(monkeypatch):
    """The window has room for all 40 by count."""
    monkeypatch.setattr(held_pictures, "_MOST_WAITING_BYTES", 2 * 30_000)
    monkeypatch.setattr(many, "_MOST_UNBEGUN_BYTES", 3 * 40_000)
    taken, answers, refusals, stuck = [], [], [], threading.Event()

    def requests():
        for number in range(40):
            taken.append(number)
            yield {"prompt": "What?", "images": random_image(100, 100, number), **SHORT}

    def is_full():
        refusals.append(full := model._pictures.__class__.is_full(model._pictures))
        if sum(refusals) > 40:
            stuck.set()
        return full

    with load() as model:
        model._pictures.is_full = is_full
        reader = threading.Thread(target=lambda: answers.extend(model.generate_many(requests())))
        with paused(model):
            reader.start()
            assert stuck.wait(PATIENCE) and len(taken) <= 2 + 3 + 3  # and one for each other thread
        reader.join(PATIENCE)
        assert answers[-1].token_ids == model.generate("What?", random_image(100, 100, 39), **SHORT).token_ids
    assert len(answers) == 40


@pytest.mark.parametrize("family", ["llava_next", "qwen3_5", "gemma4"])
def test_n_answers_share_one_decoding_and_one_prefill(family, runs_ahead):
    options, reads = {"temperature": 1, "top_k": 0, "max_tokens": 6, "ignore_eos": True}, []
    question, image = "What is in this picture, and where was it taken? " * 2, random_image(90, 70)
    with load(family, runs_ahead=runs_ahead, plan={"chunk_rows": 48}) as model:
        answers = model.generate_n(4, question, [lambda: reads.append(1) or image], seed=-2, **options)
        shared = (answers[0].prompt_tokens - 1) // 16 * 16
        assert [answer.cached_tokens for answer in answers] == [0, shared, shared, shared]
        assert len(reads) == model.stats().image_cache_misses == 1
        for index, answer in enumerate(answers):
            model.clear_caches()
            assert answer.token_ids == model.generate(question, image, seed=index - 2, **options).token_ids
        assert len({tuple(answer.token_ids) for answer in answers}) == 4
        with pytest.raises(InputError, match="n must"):
            model.generate_n(0, question)
