"""The bounds on requests in progress. Used only from the event loop, so nothing here needs a lock.

A request waits three times, each time holding as little as it can: unread, for room for its body; then for
room for its decoded pictures; then for a place in the engine.
"""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import count

from fastlook._errors import InputError
from fastlook._server.connection import Connection
from fastlook._server.errors import ApiError
from fastlook._server.settings import Settings

_MOST_WAITING = 8192  # without --max-queue; each is a socket and its buffer
_MOST_IN_ENGINE = 1024
_SMALL_BODY = 2**16  # uvicorn has read this much already, so waiting would save nothing
_MOST_AHEAD, _PACE_S = 6, 0.015  # once so many wait for the engine, later ones are opened so far apart
_CROWD, _REST_PER_STREAM_S, _LONGEST_REST_S = 40, 0.0003, 0.04


class Budget:
    """An amount that requests share, oldest first.

    The oldest never waits. So requests that each hold a part cannot deadlock, and the total stays
    within the capacity plus one request.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._held: dict[int, int] = {}  # by ticket, in order of arrival
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._numbers = count()

    @contextmanager
    def ticket(self) -> Iterator[int]:
        """What is taken with it comes back at the end."""
        ticket = next(self._numbers)
        self._held[ticket] = 0
        try:
            yield ticket
        finally:
            self.used -= self._held.pop(ticket)
            self._grant()

    async def take(self, ticket: int, amount: int) -> None:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (ticket, next(self._numbers), amount, granted))
        self._grant()
        await granted

    def correct(self, ticket: int, change: int) -> None:
        """Takes more without waiting, or gives some back."""
        self._held[ticket] += change
        self.used += change
        self._grant()

    def set(self, ticket: int, amount: int) -> None:
        self.correct(ticket, amount - self._held[ticket])

    def _grant(self) -> None:
        while self._waiting:
            ticket, _, amount, granted = self._waiting[0]
            if not granted.cancelled():
                if self.used + amount > self.capacity and ticket != next(iter(self._held)):
                    return
                self._held[ticket] += amount
                self.used += amount
                granted.set_result(None)
            heapq.heappop(self._waiting)


class Admission:
    def __init__(self, settings: Settings, running: Callable[[], int] | None = None) -> None:
        """`running` counts the answers that an engine in this process is writing."""
        self.places = 0
        self._running, self._pace = running, asyncio.Lock()
        self._started = self._large = 0  # requests past `_keep_pace`, and those of them that hold a file
        self.bodies = Budget(settings.max_queue_bytes // 2)
        self.pixels = Budget(settings.max_queue_bytes // 2)
        self._engine = Budget(settings.max_queue or _MOST_IN_ENGINE)
        self._most_places = settings.max_queue or _MOST_WAITING
        self._settings = settings

    @asynccontextmanager
    async def request(self, connection: Connection) -> AsyncIterator[None]:
        """Holds one place, and reads the body once there is room for it."""
        most = self._settings.max_body_bytes
        expected = connection.expected_size(most)
        with self._hold(1), self.bodies.ticket() as ticket:
            reserved = expected if expected > _SMALL_BODY else 0
            if reserved:
                await self.bodies.take(ticket, reserved)
            size = await connection.read_body(most, self._settings.body_timeout_s)
            self.bodies.correct(ticket, size - reserved)
            if is_large := size > _SMALL_BODY:
                await self._keep_pace()
            self._started, self._large = self._started + 1, self._large + is_large
            try:
                yield
            finally:
                self._started, self._large = self._started - 1, self._large - is_large

    async def _keep_pace(self) -> None:
        """Opening a burst of pictures at once would keep the GIL from the engine, and leave the GPU idle."""
        async with self._pace:
            if self._running and self._large - self._running() >= _MOST_AHEAD:
                await asyncio.sleep(_PACE_S)

    @property
    def rest_s(self) -> float:
        """Between a stream's writes. Each holds the GIL, so in a crowd several tokens share one."""
        return min(self._started * _REST_PER_STREAM_S, _LONGEST_REST_S) if self._started > _CROWD else 0

    @contextmanager
    def answers(self, number: int) -> Iterator[None]:
        """Holds a place for each answer after the first."""
        if number > self._engine.capacity:  # it could never fit, so it must not be told to retry
            raise InputError(
                f"The request asks for {number} answers, and the queue holds {self._engine.capacity}. "
                "Lower n, or raise --max-queue.",
                "n",
            )
        with self._hold(number - 1):
            yield

    @asynccontextmanager
    async def engine(self, answers: int) -> AsyncIterator[None]:
        with self._engine.ticket() as ticket:
            await self._engine.take(ticket, answers)
            yield

    @contextmanager
    def _hold(self, places: int) -> Iterator[None]:
        if self.places + places > self._most_places:
            raise ApiError(
                429,
                f"The queue of {self._most_places} answers is full. Try again shortly.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self.places += places
        try:
            yield
        finally:
            self.places -= places
