"""One engine in a Ray Serve replica, with the same routes as a server of its own."""

import asyncio
import logging
import os
import socket
import warnings
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any
from unittest import mock

from prometheus_client.core import Metric
from starlette.types import Message, Scope

import fastlook
from fastlook._checkpoint.quick_import import import_transformers
from fastlook._errors import FastlookError
from fastlook._server.app import create_app
from fastlook._server.log import Record, logger, record_of
from fastlook._server.settings import Settings

FAILURE_MARK = "fastlook says: "  # finds our own words in the traceback that Ray Serve reports


@dataclass(frozen=True)
class Report:
    model_name: str
    healthy: bool
    logged: list[logging.LogRecord]  # since the report before


class Replica:
    def __init__(self, loading: dict[str, Any], settings: Settings, voices: Mapping[str, Any]) -> None:
        _listen_on_own_address()
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("fastlook").addHandler(QueueHandler(self._logged))
        warnings.showwarning = self._log_warning
        import_transformers()  # an actor has its process to itself
        try:
            self._model = fastlook.load(**loading)
            self._app = create_app(self._model, settings, voices=voices)
        except FastlookError as error:
            raise RuntimeError(FAILURE_MARK + " ".join(str(error).split())) from None
        self._model._ready_to_serve()

    async def exchange(self, scope: Scope, body: bytes) -> AsyncIterator[tuple[list[Message], Record]]:
        """The ASGI messages of the response. Each trip carries all that are ready, since trips are slow."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        record = record_of(scope)
        record.replica = self._name
        answering = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        answering.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while not (answering.done() and outbox.empty()):
                ready = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                if messages := [message for message in ready if message]:
                    yield messages, record
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def report(self) -> Report:
        logged = [self._logged.get() for _ in range(self._logged.qsize())]
        return Report(self._model.name, self._model.stats().healthy, logged)

    async def metrics(self) -> tuple[str, list[Metric]]:
        return self._name, list(self._app.state.metrics.registry.collect())

    async def check_health(self) -> None:
        """Ray Serve replaces a replica that raises here."""
        if not self._model.stats().healthy:
            raise RuntimeError("The engine has stopped.")

    def _log_warning(self, message: Warning | str, *_where: object, **_more: object) -> None:
        if isinstance(message, fastlook.FastlookWarning):
            logger.warning("%s", message)


def _listen_on_own_address() -> None:
    """Ray Serve opens a gRPC port in each replica, on every interface and with no setting to change that.

    It takes pickles from anyone, so it must not reach further than Ray's own ports: on a local Ray, loopback.
    """
    import ray
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    address, add_port = f"[{host}]:0" if ":" in host else f"{host}:0", replica.add_port_to_grpc_server
    mock.patch.object(replica, "add_port_to_grpc_server", lambda server, _: add_port(server, address)).start()
