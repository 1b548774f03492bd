"""The bound on answers in progress."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastlook._errors import InputError
from fastlook._server.errors import ApiError


class Admission:
    """Counts places in the queue. Used only from the event loop, so it needs no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.taken = 0

    def check_fits(self, answers: int) -> None:
        """A request that could never fit must not be told to retry."""
        if answers > self.capacity:
            raise InputError(
                f"The request asks for {answers} answers, and the queue holds {self.capacity}. "
                "Lower n, or raise --max-queue.",
                "n",
            )

    @contextmanager
    def hold(self, places: int) -> Iterator[None]:
        if self.taken + places > self.capacity:
            raise ApiError(
                429,
                f"The queue of {self.capacity} answers is full. Try again shortly.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self.taken += places
        try:
            yield
        finally:
            self.taken -= places
