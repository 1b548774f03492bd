"""Failures, in the shape that each route's clients know."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from fastlook._errors import ContextLengthError, FastlookError, InputError, LimitError
from fastlook._server.log import logger, record_of

DONE = b"data: [DONE]\n\n"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


def event(payload: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %s\n%s" % (payload["type"].encode(), event(payload))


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

    def response(self, scope: Scope) -> Response:
        record_of(scope).error = self.code
        return Response(json.dumps(self._body(scope["path"])), self.status, self.headers, "application/json")

    def events(self, path: str) -> bytes:
        """The end of a stream whose status has already said 200."""
        body = self._body(path)
        if path == "/v1/responses":  # its reference has the details at the top, and its clients look inside
            body = {**body["error"], **body, "type": "error"}
        return named_event(body) if "type" in body else event(body) + DONE

    def _body(self, path: str) -> dict[str, Any]:
        is_anthropic = path.startswith("/v1/messages")
        kind = (_ANTHROPIC_TYPES if is_anthropic else _TYPES).get(self.status, "invalid_request_error")
        if self.status >= 500:
            kind = "api_error" if is_anthropic else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"type": "error", "error": error} if is_anthropic else {"error": error}


def server_stopped() -> ApiError:
    return ApiError(503, "The server was stopped before the answer ended.", code="server_stopped")


def engine_stopped() -> ApiError:
    return ApiError(503, "The engine has stopped. Restart the server.", code="engine_stopped")


def as_api_error(error: BaseException, *, healthy: bool) -> ApiError:
    """Bad input is never a 5xx, which clients would retry."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(
            413 if isinstance(error, LimitError) else 400, str(error), param=error.param, code=code
        )
    if isinstance(error, asyncio.CancelledError):  # a second Ctrl-C
        return server_stopped()
    logger.error("A request failed.", exc_info=error)
    if not healthy:
        return engine_stopped()
    if isinstance(error, FastlookError):
        return ApiError(500, str(error))
    return ApiError(500, "The server failed on this request. Its log has the cause.")
