"""The listening socket and the uvicorn server."""

import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette

from fastlook._errors import InputError
from fastlook._server.front import Front
from fastlook._server.settings import Settings

_BACKLOG = 4096
_DRAINING_SEND_TIMEOUT_S = 10


def listen(host: str, port: int) -> socket.socket:
    """Take the port at once, so that a taken one fails before a long load."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.", "port"
        ) from None
    # Connections inherit this. Without it, Nagle's algorithm can hold a token back for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    if ipaddress.ip_address(address).is_unspecified:
        address = "localhost"
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def exposure_warning(address: str, api_key: str | None) -> str | None:
    if api_key or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"The server listens on {address} with no API key, so anyone who can reach it can use the model. "
        "Set --api-key or FASTLOOK_API_KEY."
    )


def raise_file_limit() -> None:
    """Each waiting request is an open socket, and many shells allow only 1,024 until a program asks."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS a hidden one
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    """Keeps its port open while it drains, and drops clients that have stopped reading."""

    def __init__(self, settings: Settings) -> None:
        self.front = Front(settings)
        self._send_timeout_s = settings.send_timeout_s
        self._unsent: dict[Any, tuple[int, float]] = {}  # by transport: bytes, and since when
        config = uvicorn.Config(
            self.front.guarded(),
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            backlog=_BACKLOG,
            # Idle connections outlive those in clients' pools, so that no request meets a closing socket.
            timeout_keep_alive=75,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        front = self.front
        if front.app is not None:
            front.opened.set()
        if front.draining or counter % 10 == 0:
            self._drop_stalled_readers()
        is_drained = front.draining and not front.in_progress and not self._unsent
        return is_drained or await super().on_tick(counter)

    def _drop_stalled_readers(self) -> None:
        """To its request, such a client has then disconnected."""
        now, before = time.monotonic(), self._unsent
        patience = self._send_timeout_s
        if self.front.draining:
            patience = min(patience, _DRAINING_SEND_TIMEOUT_S)
        self._unsent = {}
        for transport in [each.transport for each in self.server_state.connections]:
            if size := transport.get_write_buffer_size():
                last_size, since = before.get(transport, (0, now))
                self._unsent[transport] = size, since if size == last_size else now
                if size == last_size and now - since > patience:
                    transport.abort()


def make_server(app: Starlette) -> Server:
    """For an app from `create_app`, which has no guards of its own."""
    server = Server(app.state.settings)
    server.front.app = app
    return server


@contextmanager
def answering(
    listener: socket.socket, settings: Settings
) -> Iterator[Callable[[Any, Callable[[], None]], None]]:
    """Answers probes from now on, on a thread, while the caller loads a model.

    Yields a function that serves an app. It returns after SIGTERM or Ctrl-C, once requests have finished.
    """
    server = Server(settings)
    server.config.load()  # its imports must not race with the caller's
    thread = threading.Thread(target=server.run, args=([listener],), name="fastlook-server", daemon=True)

    def stop(number: int, _: object) -> None:
        if server.front.draining and number == signal.SIGINT:
            server.should_exit = server.force_exit = True
        server.front.draining = True

    def serve(app: Any, on_ready: Callable[[], None]) -> None:
        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            server.front.app = app
            on_ready()
            while thread.is_alive():
                thread.join(0.2)  # handlers run only here, and another thread may have caught the signal
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    thread.start()
    try:
        yield serve
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
