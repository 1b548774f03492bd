"""The routes."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from fastlook._server.admission import Admission
from fastlook._server.completions import CompletionEndpoint
from fastlook._server.errors import ApiError, engine_stopped
from fastlook._server.fetcher import ImageFetcher
from fastlook._server.gate import Gate
from fastlook._server.images import ImageLoader
from fastlook._server.metrics import Metrics
from fastlook._server.page import assemble_page
from fastlook._server.protocol.chat import plan_chat
from fastlook._server.protocol.text import plan_text
from fastlook._server.settings import Settings
from fastlook._server.speech import ROUTE as SPEECH_ROUTE
from fastlook._server.speech import SpeechEndpoint

if TYPE_CHECKING:
    from fastlook import Model
    from fastlook._speech.model import Voice


def create_app(
    model: "Model",
    settings: Settings | None = None,
    *,
    fetcher: ImageFetcher | None = None,
    voices: Mapping[str, "Voice"] | None = None,
) -> FastAPI:
    """An ASGI app that serves `model`. The caller still owns the model, and closes it."""
    settings = settings or Settings()
    admission = Admission(settings.max_queue)
    metrics = Metrics(model, lambda: admission.taken)
    fetcher = (fetcher or ImageFetcher()) if settings.allow_image_urls else None
    images = ImageLoader(model.limits, fetcher, settings.max_body_bytes)

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, plan in (("/v1/chat/completions", plan_chat), ("/v1/completions", plan_text)):
        endpoint = CompletionEndpoint(path, plan, model, settings, admission, images, metrics)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    speech = SpeechEndpoint(model, voices or {}, settings, admission, metrics)
    app.router.routes.append(Route(SPEECH_ROUTE, speech, methods=["POST"]))
    _add_information_routes(app, model, metrics)
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)
    app.add_middleware(Gate, settings=settings)
    if settings.allow_origins:
        # Outside the gate: a preflight carries no key, and an allowed page may read why it was refused.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _add_information_routes(app: FastAPI, model: "Model", metrics: Metrics) -> None:
    page, page_headers = assemble_page()
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fastlook",
        "context": model.context,
        "supports_images": model.supports_images,
        "supports_tools": model.supports_tools,
    }

    @app.api_route("/", methods=["GET", "HEAD"])
    async def show_page() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def check_health() -> dict[str, str]:
        if not model.stats().healthy:
            raise engine_stopped()
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        if name != model.name:
            raise ApiError(
                404, f"This server has only {model.name!r}.", param="model", code="model_not_found"
            )
        return card


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"{request.method} {request.scope['path']}: {error.detail}. Chat is POST /v1/chat/completions."
        )
        error = ApiError(error.status_code, message, headers=error.headers)
    assert isinstance(error, ApiError)
    return error.response()
