"""Failures, in the shape that each route's clients know."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from fastlook._errors import FastlookError, InputError, LimitError
from fastlook._server.log import logger

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    """A failure with its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = (
            "api_error" if self.status >= 500 else _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        )
        return {"type": "error", "error": self.body()["error"] | {"type": kind}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return Response(json.dumps(body), self.status, self.headers, "application/json")


def server_stopped() -> ApiError:
    return ApiError(503, "The server was stopped before the answer ended.", code="server_stopped")


def engine_stopped() -> ApiError:
    return ApiError(503, "The engine has stopped. Restart the server.", code="engine_stopped")


def as_api_error(error: BaseException, *, healthy: bool) -> ApiError:
    """Bad input is never a 5xx, which clients would retry."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(413 if isinstance(error, LimitError) else 400, str(error), param=error.param)
    if isinstance(error, asyncio.CancelledError):  # a second Ctrl-C
        return server_stopped()
    logger.error("A request failed.", exc_info=error)
    if not healthy:
        return engine_stopped()
    if isinstance(error, FastlookError):
        return ApiError(500, str(error))
    return ApiError(500, "The server failed on this request. Its log has the cause.")
