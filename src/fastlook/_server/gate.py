"""Who may talk to the server: the Host, Origin and API key checks."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fastlook._server.errors import ApiError
from fastlook._server.settings import Settings

# Everything else needs the key, so that a new route starts out guarded.
_OPEN_PATHS = frozenset({"/", "/health", "/ready", "/version", "/metrics"})


class Gate:
    """ASGI middleware that looks at a request's headers and never touches its response."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.api_key.encode() if settings.api_key else None
        self._origins = frozenset(settings.allow_origins)
        self._hosts = frozenset(host.lower() for host in settings.allow_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._key is None and not self._is_known_host(host):
            remedy = "Start it with --allow-host NAME, or with --api-key."
            return ApiError(403, f"This server does not answer to {host!r}. {remedy}", code="unknown_host")
        if origin is not None and not self._is_allowed_origin(origin, host):
            remedy = "Start the server with --allow-origin ORIGIN."
            return ApiError(403, f"Pages from {origin!r} are refused. {remedy}", code="foreign_origin")
        if scope["path"] not in _OPEN_PATHS and not self._has_key(headers):
            return ApiError(
                401,
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return None

    def _is_known_host(self, host: str) -> bool:
        """A web page can point its own name at this machine (DNS rebinding), but cannot fake an address."""
        if "*" in self._hosts:
            return True
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name != "localhost" and not name.endswith(".localhost") and name not in self._hosts:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        own = (f"http://{host.lower()}", f"https://{host.lower()}")  # https: behind a proxy
        return origin in own or origin in self._origins or "*" in self._origins

    def _has_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))  # Anthropic's
        return any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in offered)
