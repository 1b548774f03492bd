"""Feeds any number of requests to the engine, a bounded window at a time."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastlook._engine.failures import explain
from fastlook._engine.request import Outcome
from fastlook._engine.streams import Stream, final_answer
from fastlook._errors import FastlookError

T = TypeVar("T")
_POLL_SECONDS = 0.01


def outcomes_in_order(
    requests: Iterable[T],
    begin: Callable[[T], Stream],
    window: int,
    weigh: Callable[[T], int] = lambda _: 1,
    backlog: int = 0,
) -> Generator[Outcome, None, None]:
    """A request takes as many of the window's places as it weighs.

    Up to `backlog` outcomes wait outside the window for an earlier one, so that it does not idle the engine.
    """
    remaining, weights, taken = iter(requests), dict[Future[Stream], int](), 0
    early: dict[Future[Stream], Outcome] = {}
    begun: deque[Future[Stream]] = deque()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1), thread_name_prefix="fastlook-images")
    unreadable: Exception | None = None  # the iterable's own error waits for the answers before it
    streams: set[Stream] = set()  # not found through `begun`, which Ctrl-C can keep a future out of
    stopped = False

    def tracked(request: T) -> Stream:
        streams.add(stream := begin(request))
        if stopped:
            stream.close()
        return stream

    try:
        while True:
            try:
                for request in remaining if not unreadable and taken < window else ():
                    weight = weigh(request)
                    begun.append(pool.submit(tracked, request))
                    weights[begun[-1]] = weight
                    if (taken := taken + weight) >= window:
                        break
            except Exception as error:
                unreadable = error
            if not begun:
                break
            if begun[0] in early:
                yield early.pop(begun.popleft())
            elif len(early) >= backlog or _is_over(begun[0]):
                taken -= weights.pop(begun[0])
                yield _outcome(begun.popleft(), streams)
            else:
                time.sleep(_POLL_SECONDS)
                for future in list(filter(_is_over, weights)):
                    taken -= weights.pop(future)
                    early[future] = _outcome(future, streams)
        if unreadable:
            raise unreadable
    finally:
        stopped = True
        pool.shutdown(wait=False, cancel_futures=True)
        for stream in list(streams):
            stream.close()


def _is_over(future: Future[Stream]) -> bool:
    return future.done() and (future.exception() is not None or not future.result()._events.empty())


def _outcome(future: Future[Stream], streams: set[Stream]) -> Outcome:
    if isinstance(refusal := future.exception(), Exception):
        return explain(refusal, "cpu")
    stream = future.result()
    try:
        outcome: Outcome = final_answer(stream)
    except FastlookError as error:
        outcome = error.with_traceback(None)
    streams.remove(stream)
    return outcome
