"""Ctrl-C at every moment of a request's start."""

import _thread
import itertools
import sys
import threading

import pytest

from tests.engine.harness import ENDLESS, PATIENCE, assert_holds_nothing, load, paused

CALLS = {
    "generate": lambda model: model.generate("Hi", **ENDLESS),
    "generate_many": lambda model: model.generate_many([{"prompt": "Hi", **ENDLESS}]),
}


def interrupting(call, count):
    """Runs `call`, with Ctrl-C at the count'th entry or return in the code that starts a request.

    Returns the error, whose frames an interactive prompt would keep, and whether it came to waiting.
    """
    seen, waited = itertools.count(), []

    def profile(frame, event, argument):
        code = frame.f_code
        waits = code.co_name in ("__next__", "_outcome")
        is_ours = (
            code.co_filename.endswith(("streams.py", "many.py", "worker.py")) or code.co_name == "submit"
        )
        if waits or (is_ours and event in ("call", "return") and next(seen) == count):
            waited.append(waits)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interrupt:
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return interrupt, waited[0]


@pytest.mark.parametrize("name", CALLS)
def test_no_moment_leaves_the_request_running(name):
    with load("llama") as model:
        for count in itertools.count():
            with paused(model):
                _kept, waited = interrupting(lambda: CALLS[name](model), count)
                for thread in threading.enumerate():
                    if thread.name.startswith("fastlook-images"):
                        thread.join(PATIENCE)
            assert_holds_nothing(model)
            if waited:
                break
    assert count > 2


@pytest.mark.parametrize("name", CALLS)
def test_a_signal_that_wakes_no_thread_is_still_noticed(name, interruptible):
    with load("llama") as model:
        with paused(model):
            threading.Timer(0.3, _thread.interrupt_main).start()
            with pytest.raises(KeyboardInterrupt):
                CALLS[name](model)
        assert_holds_nothing(model)
        assert model.stats().generated_tokens == 0
