"""The routes."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from fastlook._errors import InputError
from fastlook._server.admission import Admission
from fastlook._server.attachments import AttachmentLoader
from fastlook._server.endpoints import CompletionEndpoint, Endpoint, Served, TokenCountEndpoint
from fastlook._server.engine_facts import can_think
from fastlook._server.errors import ApiError, engine_stopped
from fastlook._server.fetcher import ImageFetcher
from fastlook._server.measures import MeasureEndpoint
from fastlook._server.metrics import Metrics
from fastlook._server.page import assemble_page
from fastlook._server.protocol.anthropic import plan_messages
from fastlook._server.protocol.chat import plan_chat
from fastlook._server.protocol.measures import plan_classify, plan_embeddings, plan_rerank
from fastlook._server.protocol.responses import plan_responses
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
    """The routes of `model`, for a `Front` to guard. The caller still owns the model, and closes it."""
    settings = settings or Settings()
    if settings.defaults:  # a bad one must stop the start, rather than every request
        model.stream("Hello", **settings.defaults).close()
    admission = Admission(settings, lambda: model.stats().running)
    fetcher = (fetcher or ImageFetcher()) if settings.allow_image_urls else None
    attachments = AttachmentLoader(model, admission.pixels, fetcher, settings.max_body_bytes)
    served = Served(model, settings, admission, attachments, Metrics(model, admission))
    if served.names[0] in model.adapters:
        raise InputError(f"An adapter has the model's own name, {served.names[0]!r}. Rename it.", "lora")
    endpoints: dict[str, Endpoint] = {
        "/v1/chat/completions": CompletionEndpoint(served, plan_chat),
        "/v1/completions": CompletionEndpoint(served, plan_text),
        "/v1/responses": CompletionEndpoint(served, plan_responses),
        "/v1/messages": CompletionEndpoint(served, plan_messages),
        "/v1/messages/count_tokens": TokenCountEndpoint(served, plan_messages),
        "/v1/classify": MeasureEndpoint(served, plan_classify),
        "/v1/embeddings": MeasureEndpoint(served, plan_embeddings),
        "/v1/rerank": MeasureEndpoint(served, plan_rerank),
        SPEECH_ROUTE: SpeechEndpoint(served, voices or {}),
    }
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.settings, app.state.metrics = settings, served.metrics
    app.router.routes.extend(Route(path, each, methods=["POST"]) for path, each in endpoints.items())
    _add_information_routes(app, served)
    app.add_exception_handler(ApiError, _show_error)
    app.add_exception_handler(HTTPException, _show_error)
    return app


def _add_information_routes(app: FastAPI, served: Served) -> None:
    model, metrics, served_name = served.model, served.metrics, served.names[0]
    page, page_headers = assemble_page()
    card = {
        "id": served_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fastlook",
        "context": model.context,
        "supports_images": model.supports_images,
        "supports_video": model.supports_video,
        "supports_tools": model.supports_tools,
        "supports_thinking": can_think(model),
    }
    cards = {served_name: card} | {
        name: card | {"id": name, "parent": served_name} for name in model.adapters
    }

    @app.api_route("/", methods=["GET", "HEAD"])
    async def show_page() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

    @app.api_route("/ready", methods=["GET", "HEAD"])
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
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        served.check_name(name)
        return cards[name]


async def _show_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"{request.method} {request.scope['path']}: {error.detail}. Chat is POST /v1/chat/completions."
        )
        error = ApiError(error.status_code, message, headers=error.headers)
    assert isinstance(error, ApiError)
    return error.response(request.scope)
