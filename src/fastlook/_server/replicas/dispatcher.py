"""Passes each request to a replica, and a conversation's next turn to the one that has its prefix."""

import asyncio
import hashlib
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from fastlook._server.admission import Admission
from fastlook._server.connection import Connection
from fastlook._server.errors import ApiError
from fastlook._server.log import PROBES, Record, logger
from fastlook._server.protocol.body import Body
from fastlook._server.replicas.replica import Report
from fastlook._server.settings import Settings

_MOST_CONVERSATIONS = 2**16
_ATTEMPTS = 3
_REPORT_TIMEOUT_S = 5
_FORWARDED = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")
_NOT_COMPARED = ("type", "role", "cache_control")  # clients spell these differently from turn to turn


class Conversations:
    """Gives a request the key of the longest earlier one that it continues, and otherwise a new key.

    Hashing the first message would be simpler, but would send a whole batch with one example to one replica.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, str] = OrderedDict()

    def key(self, prefixes: list[bytes]) -> str:
        known = next((self._keys[each] for each in reversed(prefixes) if each in self._keys), None)
        key = known or secrets.token_hex(8)
        if prefixes:
            self._keys[prefixes[-1]] = key
            self._keys.move_to_end(prefixes[-1])
            if len(self._keys) > _MOST_CONVERSATIONS:
                self._keys.popitem(last=False)
        return key


def prefixes_of(raw: bytes) -> list[bytes]:
    """A digest of the conversation up to each of its messages, in any of the protocols."""
    body = Body(raw)
    turns = body.fields.get("messages") or body.fields.get("input") or body.fields.get("prompt")
    digest, prefixes = hashlib.sha256(), []
    for turn in turns if isinstance(turns, list) else [turns]:
        for text in _texts(turn):
            digest.update(body.spelled(text))
        prefixes.append(digest.digest())
    return prefixes


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in _NOT_COMPARED])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


class Dispatcher:
    """An ASGI app. As a context manager, it follows the replicas' health and passes on what they log."""

    def __init__(self, handle: Any, settings: Settings) -> None:
        self._handle = handle
        self._admission = Admission(settings)
        self._conversations = Conversations()
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="fastlook-replicas", daemon=True)
        self._ready = 0
        self.model_name = ""

    def __enter__(self) -> Self:
        self._take_reports()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._watcher.join(_REPORT_TIMEOUT_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send)
        request: Scope = {key: scope[key] for key in _FORWARDED} | {"headers": []}
        async with connection.reporting_failure(healthy=lambda: True):
            if connection.path in PROBES:
                await connection.respond(await self._probe(connection.path))
            elif scope["method"] != "POST":
                await self._forward(request, b"", self._conversations.key([]), connection)
            else:
                async with self._admission.request(connection):
                    body = connection.take_body()
                    request["headers"] = [(b"content-length", b"%d" % len(body))]
                    key = self._conversations.key(await asyncio.to_thread(prefixes_of, body))
                    await connection.while_connected(self._forward(request, body, key, connection))

    async def _forward(self, scope: Scope, body: bytes, key: str, connection: Connection) -> None:
        """Tries another replica for as long as the client has seen nothing of the answer."""
        from ray.exceptions import RayError

        began = False
        for _ in range(_ATTEMPTS):
            waited_ms = connection.record.elapsed_ms()
            replies = self._handle.options(stream=True, session_id=key).exchange.remote(scope, body)
            try:
                async for messages, record in replies:
                    began = True
                    _adopt(connection.record, record, waited_ms)
                    if await connection.relay(messages):
                        return
            except RayError as error:
                logger.warning("A replica failed with %s.", type(error).__name__)
            except asyncio.CancelledError:
                replies.cancel()
                raise
            if began:
                break
        raise ApiError(503, "The replica stopped before the answer ended. Ask again.", code="replica_stopped")

    async def _probe(self, path: str) -> Response:
        if path == "/metrics":
            return Response(await asyncio.to_thread(self._metrics), media_type=CONTENT_TYPE_LATEST)
        if path == "/ready" and not self._ready:
            raise ApiError(503, "No replica is running. Ray Serve is starting others.", code="model_loading")
        return JSONResponse({"status": "ok", "replicas": self._ready})

    def _metrics(self) -> bytes:
        merged: dict[str, Metric] = {}
        for replica, families in self._ask_all("metrics"):
            for family in families:
                samples = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                samples.samples += [
                    s._replace(labels={**s.labels, "replica": replica}) for s in family.samples
                ]
        return generate_latest(SimpleNamespace(collect=merged.values))

    def _watch(self) -> None:
        while not self._stopped.wait(1):
            self._take_reports()

    def _take_reports(self) -> None:
        reports: list[Report] = self._ask_all("report")
        self._ready = sum(report.healthy for report in reports)
        for report in reports:
            self.model_name = report.model_name
            for entry in report.logged:
                logger.handle(entry)

    def _ask_all(self, method: str) -> list[Any]:
        """The answers of the replicas that are alive."""
        try:
            answers = self._handle.broadcast(method).results(
                timeout_s=_REPORT_TIMEOUT_S, return_exceptions=True
            )
        except Exception:  # Ray Serve has many ways to say that none is
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]


def _adopt(record: Record, replicas: Record, waited_ms: float) -> None:
    """A replica counts its times from when the request reached it."""
    for name, value in vars(replicas).items():
        if value is not None and name != "arrived":
            setattr(record, name, value + waited_ms if name.endswith("_ms") else value)
