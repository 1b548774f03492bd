"""Locks for callers' own objects. One open file or unread PIL image may be given to many requests."""

import threading
from contextlib import AbstractContextManager
from typing import Any

_LOCKS = tuple(threading.Lock() for _ in range(61))


def lock_for(shared: object) -> AbstractContextManager[Any]:
    return _LOCKS[id(shared) % len(_LOCKS)]
