"""One HTTP exchange, straight on ASGI, so that nothing stands between a token and the socket."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from fastlook._server.errors import ApiError, as_api_error
from fastlook._server.log import CLIENT_CLOSED, record_of

T = TypeVar("T")

_LONG_COPY = 4 * 2**20
_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # asks nginx not to hold tokens back
)


class DisconnectedError(Exception):
    """The client has gone."""


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body = b""
        self.path: str = scope["path"]
        self.record = record_of(scope)
        self._streaming = False

    def expected_size(self, max_bytes: int) -> int:
        declared = Headers(scope=self._scope).get("content-length", "")
        if declared.isdecimal() and int(declared) > max_bytes:
            raise _too_large(max_bytes)
        return int(declared) if declared.isdecimal() else max_bytes

    async def read_body(self, max_bytes: int, timeout_s: float) -> int:
        """Returns the size of what `take_body` will give."""
        chunks, size, more = [], 0, True
        while more:
            try:
                async with asyncio.timeout(timeout_s):
                    message = await self._receive()
            except TimeoutError:
                raise ApiError(408, f"No part of the body arrived for {timeout_s:g} s.") from None
            if message["type"] == "http.disconnect":
                raise DisconnectedError
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if size > max_bytes:
                raise _too_large(max_bytes)
            more = message.get("more_body", False)
        is_slow = size > _LONG_COPY
        self._body = await asyncio.to_thread(b"".join, chunks) if is_slow else b"".join(chunks)
        return size

    def take_body(self) -> bytes:
        body, self._body = self._body, b""
        return body

    async def while_connected(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`, and cancel it if the client leaves. Call this after `read_body`."""
        working, watching = asyncio.create_task(work), asyncio.create_task(self._wait_for_disconnect())
        try:
            await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _cancel((working, watching))
        if working.cancelled():
            raise DisconnectedError
        return working.result()

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    @asynccontextmanager
    async def reporting_failure(self, healthy: Callable[[], bool]) -> AsyncIterator[None]:
        """Whatever goes wrong in the block, the client and the log are told."""
        try:
            yield
        except DisconnectedError:
            self.record.status = CLIENT_CLOSED
        except (Exception, asyncio.CancelledError) as error:
            failure = as_api_error(error, healthy=healthy())
            _drop_tracebacks(error)
            self.record.status, self.record.error = failure.status, failure.code
            if self._streaming:
                await self.send_events(failure.events(self.path), last=True)
            else:
                await self.respond(failure.response(self._scope))

    async def relay(self, messages: Sequence[Message]) -> bool:
        """Sends part of a response that was made elsewhere. Returns whether that was its end."""
        self._streaming = True
        for message in messages:
            await self._send(message)
        return message["type"] == "http.response.body" and not message.get("more_body")

    async def start_events(self) -> None:
        self._streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})

    async def send_events(self, data: bytes, *, last: bool = False) -> None:
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


async def run_together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure also stops the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames and failed tasks form cycles, which would keep a request's images until a collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


def _too_large(max_bytes: int) -> ApiError:
    return ApiError(
        413,
        f"The request is larger than {max_bytes:,} bytes. Send smaller images, or raise --max-body-bytes.",
        code="request_too_large",
    )
