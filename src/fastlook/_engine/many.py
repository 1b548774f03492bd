"""Feeds any number of requests to the engine, a bounded window at a time."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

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
    try:
        while True:
            begun.extend(pool.submit(begin, request) for request in islice(remaining, window - len(begun)))
            if not begun:
                return
            outcome: Outcome
            try:
                outcome = final_answer(begun[0].result())
            except FastlookError as error:
                outcome = error
            begun.popleft()
            yield outcome
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for future in begun:
            future.add_done_callback(_close)


def _close(future: Future[Stream]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().close()
