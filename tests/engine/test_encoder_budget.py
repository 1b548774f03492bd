"""New pictures never stall running answers."""

from unittest.mock import Mock

import pytest
import torch

from fastlook import GenerationError
from fastlook._ops.reference import Ops
from fastlook._runtime.media_encoder import MediaEncoder
from tests.engine.harness import ENDLESS, alone, answer_of, begin_together, load, paused, together, tokens_of
from tests.support.oracle import random_image

PICTURED = [{"prompt": "What?", "images": [random_image(40, 30, n)], "max_tokens": 2} for n in range(16)]


def watch(model, monkeypatch):
    """The cost of each slice of encoding, with None for each step between them; and each batch's size."""
    runner, events, batches = model._runner, [], []
    encode, sample = runner.media.encode, runner.sample

    def watched(pictures):
        batches.append(len(pictures))
        work = encode(pictures)
        try:
            while True:
                events.append(next(work))
                yield events[-1]
        except StopIteration as end:
            return end.value

    monkeypatch.setattr(runner.media, "encode", watched)
    monkeypatch.setattr(runner, "sample", lambda *given: events.append(None) or sample(*given))
    return events, batches


def longest_wait(events):
    waits = [0]
    for cost in events:
        waits += [0] if cost is None else [waits[-1] + cost]
    return max(waits)


@pytest.mark.parametrize(("budget", "batch"), [(4, 1), (32, 2)])
def test_a_stream_beside_sixteen_pictures_waits_for_one_budget_at_most(
    budget, batch, runs_ahead, monkeypatch
):
    with load(runs_ahead=runs_ahead, plan={"encoder_budget": budget}) as model:
        expected = tokens_of(alone(model, request) for request in PICTURED)
        model.clear_caches()
        with model.stream("Go", **ENDLESS) as stream:
            next(stream)
            with paused(model):
                events, batches = watch(model, monkeypatch)
            assert tokens_of(together(model, PICTURED)) == expected
    picture = sum(filter(None, events)) / 16
    assert batches == [batch] * (16 // batch)
    assert longest_wait(events) <= batch * picture * (1 if budget > picture else 0.5)


def test_a_cancelled_picture_is_not_finished(monkeypatch):
    with load("smolvlm", plan={"encoder_budget": 0}) as model:
        events, _ = watch(model, monkeypatch)
        model.generate(**PICTURED[0])
        whole, advance, streams = len(list(filter(None, events))), model._runner.media.advance, []
        events.clear()
        monkeypatch.setattr(
            model._runner.media, "advance", lambda *given: (advance(*given), streams[0].close())
        )
        with paused(model):
            streams.append(model.stream(**PICTURED[1]))
        model.generate("Hi", max_tokens=1)
        assert len(list(filter(None, events))) <= 1 < whole


def test_a_picture_that_fails_takes_no_other_with_it(monkeypatch):
    with load(plan={"encoder_budget": 1000}) as model:
        expected, encode = tokens_of(alone(model, each) for each in PICTURED[:3]), model._runner.media.encode
        model.clear_caches()
        monkeypatch.setattr(
            model._runner.media,
            "encode",
            lambda batch: 1 / 0 if any(len(pixels) == 7 for pixels, _ in batch) else encode(batch),
        )
        bad, *good = begin_together(model, [PICTURED[0] | {"images": [random_image(7, 7)]}, *PICTURED[:3]])
        with pytest.raises(GenerationError, match="ZeroDivisionError"):
            answer_of(bad)
        assert tokens_of(map(answer_of, good)) == expected


def test_work_that_adds_up_to_the_budget_ends_in_that_step():
    def encode(images):
        yield from [0.1] * 3  # a little over 0.3
        return [torch.zeros(1, 1, 8)]

    encoder = MediaEncoder(encode, Ops(torch.device("cpu"), torch.float32), 1, 8, Mock(feature_bytes=0))
    sequence = Mock(features={})
    encoder.advance([(sequence, Mock(key=b"a", plan=Mock(tokens=1)))], 0.3)
    assert list(sequence.features) == [b"a"]
