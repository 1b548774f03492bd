"""Tiny float32 models, and ways to put their engine in a chosen state."""

import functools
import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from fastlook._engine.model import load_checkpoint
from fastlook._runtime import memory
from tests.support.checkpoints import opened
from tests.support.tokens import tiny_tokenizer

PATIENCE = 60  # seconds after which a wait counts as a hang
ENDLESS = {"ignore_eos": True, "logit_bias": {40: 100}}
tokenizer = functools.cache(tiny_tokenizer)


def load(family="llava", *, runs_ahead=False, checkpoint=None, plan=None, **options):
    """`checkpoint` and `plan` change fields of the Checkpoint and the MemoryPlan."""
    planner = memory.plan_memory
    plan = {
        name: (value,) if name.endswith("_pages") and isinstance(value, int) else value
        for name, value in (plan or {}).items()
    }
    with mock.patch.object(memory, "plan_memory", lambda *a, **k: replace(planner(*a, **k), **plan)):
        changed = replace(opened(family), **checkpoint or {})
        model = load_checkpoint(changed, device="cpu", **{"dtype": "float32", **options})
    model._runner.runs_ahead = runs_ahead
    return model


@contextmanager
def paused(model):
    """Holds the engine between two turns, once it has read all that was sent before."""
    arrived, released = threading.Event(), threading.Event()
    model._worker.call(lambda engine: (arrived.set(), released.wait(PATIENCE)))
    try:
        assert arrived.wait(PATIENCE)
        yield
    finally:
        released.set()


def settled_stats(model):
    with paused(model):
        return model.stats()


def assert_holds_nothing(model):
    stats = settled_stats(model)
    assert (stats.healthy, stats.running, stats.waiting, stats.cache_tokens_in_use) == (True, 0, 0, 0)


def begin_together(model, requests):
    with paused(model):
        return [model.stream(**request) for request in requests]


def answer_of(stream):
    assert "".join(stream) == stream.answer.text
    return stream.answer


def together(model, requests):
    return [answer_of(stream) for stream in begin_together(model, requests)]


def alone(model, request):
    model.clear_caches()
    return model.generate(**request)


def tokens_of(answers):
    return [answer.token_ids for answer in answers]
