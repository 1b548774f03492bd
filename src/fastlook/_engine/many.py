"""Feeds any number of requests to the engine, a bounded window at a time."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from fastlook._engine.failures import explain
from fastlook._engine.request import Outcome
from fastlook._engine.streams import Stream, final_answer
from fastlook._errors import FastlookError

T = TypeVar("T")


def outcomes_in_order(
    requests: Iterable[T], begin: Callable[[T], Stream], window: int
) -> Generator[Outcome, None, None]:
    remaining = iter(requests)
    begun: deque[Future[Stream]] = deque()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1), thread_name_prefix="fastlook-images")
    unreadable: Exception | None = None  # the iterable's own error waits for the answers before it
    try:
        while True:
            try:
                for request in islice(remaining, 0 if unreadable else window - len(begun)):
                    begun.append(pool.submit(begin, request))
            except Exception as error:
                unreadable = error
            if not begun:
                break
            outcome = _outcome(begun[0])
            begun.popleft()
            yield outcome
        if unreadable:
            raise unreadable
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for future in begun:
            future.add_done_callback(_close)


def _outcome(future: Future[Stream]) -> Outcome:
    if isinstance(refusal := future.exception(), Exception):
        return explain(refusal, "cpu")
    try:
        return final_answer(future.result())
    except FastlookError as error:
        return error.with_traceback(None)


def _close(future: Future[Stream]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().close()
