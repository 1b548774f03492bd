"""What stands before the routes, from the moment that the port opens until the last answer is sent."""

import asyncio

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fastlook import __version__
from fastlook._server.errors import ApiError, server_stopped
from fastlook._server.gate import Gate
from fastlook._server.log import PROBES, RequestLog
from fastlook._server.settings import Settings

_RETRY = {"Retry-After": "1"}


class Front:
    """An ASGI app that needs no model. Early clients wait for `app`, and late ones are turned away."""

    def __init__(self, settings: Settings) -> None:
        self.app: ASGIApp | None = None
        self.opened = asyncio.Event()  # follows `app`, which another thread may set
        self.draining = False
        self.in_progress = 0
        self._settings = settings
        self._version = {"version": __version__}

    def guarded(self) -> ASGIApp:
        app: ASGIApp = Gate(self, self._settings)
        if self._settings.allow_origins:
            # Outside the gate: a preflight carries no key, and an allowed page may read why it was refused.
            app = CORSMiddleware(
                app,
                allow_origins=self._settings.allow_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )
        return RequestLog(app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_work = path not in PROBES
        app: ASGIApp | None = self.app
        if path == "/version":
            app = JSONResponse(self._version)
        elif self.draining and (is_work or path == "/ready"):
            headers = _RETRY | {"Connection": "close"}
            refusal = ApiError(503, "The server is stopping.", code="server_stopping", headers=headers)
            app = refusal.response(scope)
        elif app is None and path == "/ready":
            app = ApiError(503, "The model is loading.", code="model_loading", headers=_RETRY).response(scope)
        self.in_progress += is_work
        try:
            await (app or await self._loaded(scope))(scope, receive, send)
        finally:
            self.in_progress -= is_work

    async def _loaded(self, scope: Scope) -> ASGIApp:
        try:
            await self.opened.wait()
        except asyncio.CancelledError:  # the model failed to load
            return server_stopped().response(scope)
        assert self.app
        return self.app
