"""An answer that arrives in pieces, for threads and for asyncio."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self, cast

from fastlook._engine.answer import Answer, Piece
from fastlook._engine.request import Event
from fastlook._errors import FastlookError

Send = Callable[[Event], None]
Action = Callable[[], None]
# Prepares a request whose events go to the given function. Returns what submits it and what cancels it.
Start = Callable[[Send], tuple[Action, Action]]


class _Receiver:
    """The engine holds a stream's queue but never the stream, so dropping one cancels its request."""

    answer: Answer | None = None  # set once the last piece has been read
    _closed = False
    _cancel: Action | None = None

    def close(self) -> None:
        """Stops the request and frees its memory."""
        self._closed = True
        if self._cancel:
            self._cancel()

    def _begin(self, start: Start, send: Send) -> None:
        """Owns the request before it runs, so that Ctrl-C at no moment can orphan it."""
        submit, cancel = start(send)
        self._cancel = weakref.finalize(self, cancel)
        if not self._closed:
            submit()
        if self._closed:  # by another thread, perhaps before there was anything to cancel
            cancel()

    def _unwrap(self, event: Event) -> Piece | None:
        if self._closed:
            return None
        if isinstance(event, Piece):
            return event
        self.close()
        if isinstance(event, FastlookError):
            raise event
        self.answer = event
        return None


class Stream(_Receiver):
    """An iterator of pieces of text, which join to `answer.reasoning` and then to `answer.text`."""

    def __init__(self, start: Start, *, waits: bool = False) -> None:
        """With `waits` it is read to its end here, where Ctrl-C is sure to stop it."""
        self._events: SimpleQueue[Event] = SimpleQueue()
        try:
            self._begin(start, self._events.put)
            if waits:
                final_answer(self)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            piece = None if self._closed else self._unwrap(self._next_event())
        except BaseException:  # Ctrl-C too
            self.close()
            raise
        if piece is None:
            raise StopIteration
        return piece

    def _next_event(self) -> Event:
        """Ctrl-C does not end a wait that it came just before, nor any on Windows, so each is short."""
        while True:
            with suppress(Empty):
                return self._events.get(timeout=0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Receiver):
    """`Stream` for asyncio. Images are read on a worker thread."""

    def __init__(self, start: Start) -> None:
        self._start: Start | None = start
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def start(self) -> None:
        """Checks and submits the request now, rather than when the first piece is awaited."""
        start, self._start = self._start, None
        if start is None or self._closed:
            return
        loop, put = asyncio.get_running_loop(), self._events.put_nowait

        def send(event: Event) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(put, event)

        try:
            await asyncio.to_thread(self._begin, start, send)
        except BaseException:
            self.close()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        await self.start()
        try:
            piece = None if self._closed else self._unwrap(await self._events.get())
        except BaseException:  # a cancelled task too
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    def _take_arrived(self) -> list[Piece]:
        """The pieces that need no wait."""
        events = [self._events.get_nowait() for _ in range(self._events.qsize())]
        if events and not isinstance(events[-1], Piece):
            self._events.put_nowait(events.pop())  # nothing follows an outcome
        return cast(list[Piece], events)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def final_answer(stream: Stream) -> Answer:
    for _ in stream:
        pass
    assert stream.answer
    return stream.answer
