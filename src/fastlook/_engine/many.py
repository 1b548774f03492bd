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
_MOST_UNBEGUN_BYTES = 256 * 2**20


def outcomes_in_order(
    requests: Iterable[T],
    begin: Callable[[T], Stream],
    window: int,
    weigh: Callable[[T], int] = lambda _: 1,
    backlog: int = 0,
    is_full: Callable[[], bool] = lambda: False,
    size_of: Callable[[T], int] = lambda _: 0,
) -> Generator[Outcome, None, None]:
    """A request takes as many of the window's places as it weighs.

    Up to `backlog` outcomes wait outside the window for an earlier one, so that it does not idle the engine.
    None is begun while `is_full`, and none is taken while too many bytes wait to be begun.
    """
    remaining, weights, taken = iter(requests), dict[Future[Stream], int](), 0
    early: dict[Future[Stream], Outcome] = {}
    unbegun: dict[Future[Stream], int] = {}  # their bytes
    begun: deque[Future[Stream]] = deque()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1), thread_name_prefix="fastlook-images")
    unreadable: Exception | None = None  # the iterable's own error waits for the answers before it
    streams: set[Stream] = set()  # not found through `begun`, which Ctrl-C can keep a future out of
    stopped = False

    def tracked(request: T) -> Stream:
        while is_full() and not stopped:
            time.sleep(_POLL_SECONDS)
        streams.add(stream := begin(request))
        if stopped:
            stream.close()
        return stream

    try:
        while True:
            unbegun = {future: size for future, size in unbegun.items() if not future.done()}
            room = _MOST_UNBEGUN_BYTES - sum(unbegun.values())
            try:
                for request in remaining if not unreadable and taken < window and room > 0 else ():
                    weight = weigh(request)
                    begun.append(pool.submit(tracked, request))
                    weights[begun[-1]] = weight
                    unbegun[begun[-1]] = size = size_of(request)
                    taken, room = taken + weight, room - size
                    if taken >= window or room <= 0:
                        break
            except Exception as error:
                unreadable = error
            if not begun:
                break
            if begun[0] in early:
                yield early.pop(begun.popleft())
            elif (len(early) >= backlog and room > 0) or _is_over(begun[0]):
                taken -= weights.pop(begun[0])
                yield _outcome(begun.popleft(), streams)
            else:
                time.sleep(_POLL_SECONDS)
                for future in list(filter(_is_over, weights))[: max(backlog - len(early), 0)]:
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
