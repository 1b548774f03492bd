"""The server's log: one line for each request, with its id and never its content."""

import json
import logging
import re
import secrets
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("fastlook.server")

CLIENT_CLOSED = 499  # nginx's status for it; no client ever sees it
PROBES = frozenset({"/health", "/ready", "/metrics"})
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_PLAIN_WORD = re.compile(r"[!#-~]+")
_RECORD = "fastlook.record"


@dataclass
class Record:
    """What an endpoint adds to a request's line."""

    status: int | None = None  # a stream that fails has already said 200
    error: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    queue_ms: float | None = None
    ttft_ms: float | None = None
    replica: str | None = None
    arrived: float = field(default_factory=time.perf_counter)

    def elapsed_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self.arrived)


def record_of(scope: Scope) -> Record:
    return scope.setdefault(_RECORD, Record())


class RequestLog:
    """ASGI middleware that gives each request an id, and logs it when it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        name = offered if _SANE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"
        # The second is where Anthropic's clients look.
        added = [(b"x-request-id", name.encode()), (b"request-id", name.encode())]
        record = record_of(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
                message = {**message, "headers": [*message["headers"], *added]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in PROBES and logger.isEnabledFor(logging.INFO):
                line = {"id": name, "method": scope["method"], "path": scope["path"][:200], **asdict(record)}
                line |= {"status": record.status or 500, "arrived": None, "total_ms": record.elapsed_ms()}
                logger.info("request", extra={"fields": _tidied(line)})


def _tidied(line: dict[str, Any]) -> dict[str, Any]:
    return {k: round(v, 1) if isinstance(v, float) else v for k, v in line.items() if v is not None}


def _time_of(entry: logging.LogRecord) -> str:
    return datetime.fromtimestamp(entry.created, UTC).isoformat(timespec="milliseconds")


class _TextFormatter(logging.Formatter):
    def format(self, entry: logging.LogRecord) -> str:
        if fields := getattr(entry, "fields", None):
            words = (
                f"{k}={v if _PLAIN_WORD.fullmatch(str(v)) else json.dumps(v)}" for k, v in fields.items()
            )
            return " ".join([_time_of(entry), *words])
        return ("" if entry.levelno <= logging.INFO else f"{entry.levelname.lower()}: ") + super().format(
            entry
        )


class _JsonFormatter(logging.Formatter):
    def format(self, entry: logging.LogRecord) -> str:
        head = {"time": _time_of(entry), "level": entry.levelname.lower(), "message": super().format(entry)}
        return json.dumps(head | getattr(entry, "fields", {}))


@contextmanager
def logging_to_stderr(style: str) -> Iterator[None]:
    """For the command, which owns its process. In JSON, warnings are lines of the log too."""
    root, handler = logging.getLogger("fastlook"), logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    root.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            if style == "json":
                warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        root.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
