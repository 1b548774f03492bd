"""Failures in OpenAI's shape."""

import asyncio
import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from fastlook._errors import FastlookError, InputError, LimitError

logger = logging.getLogger("fastlook.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


def engine_stopped() -> ApiError:
    return ApiError(503, "The engine has stopped. Restart the server.", code="engine_stopped")


def as_api_error(error: BaseException, *, healthy: bool) -> ApiError:
    """Bad input is never a 5xx, which clients would retry."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(413 if isinstance(error, LimitError) else 400, str(error), param=error.param)
    if isinstance(error, asyncio.CancelledError):  # a second Ctrl-C
        return ApiError(503, "The server was stopped before the answer ended.", code="server_stopped")
    logger.error("A request failed.", exc_info=error)
    if not healthy:
        return engine_stopped()
    if isinstance(error, FastlookError):
        return ApiError(500, str(error))
    return ApiError(500, "The server failed on this request. Its log has the cause.")
