"""The listening socket and the uvicorn server."""

import ipaddress
import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from fastlook._errors import InputError


def listen(host: str, port: int) -> socket.socket:
    """Take the port at once, so that a taken one fails before a long load. Early clients wait."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=2048)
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


def make_server(app: ASGIApp) -> uvicorn.Server:
    # Idle connections outlive those in clients' pools, so that a request never meets a closing socket.
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", server_header=False, timeout_keep_alive=75
    )
    return uvicorn.Server(config)


def serve_until_stopped(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once running requests have finished."""
    server = make_server(app)

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again when it is done, which would otherwise skip closing the model.
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        on_ready()
        server.run([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
