"""`fastlook serve`: the OpenAI protocol, and a page to try the model in."""

import gc
import os
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import fastlook
from fastlook._cli.flags import with_default_flags, with_serving_flags
from fastlook._cli.speak import read_voice
from fastlook._engine.options import Options
from fastlook._errors import FastlookWarning, InputError
from fastlook._server.settings import Settings


@with_serving_flags
@with_default_flags
def serve(
    *,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="FASTLOOK_API_KEY", help="The key that clients must send."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN", help="Let web pages from here call the server, or '*'. May be repeated."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With no key, also answer to this name, or '*'. May be repeated."),
    ] = None,
    allow_image_urls: Annotated[
        bool, typer.Option("--allow-image-urls", help="Fetch images from public http and https URLs.")
    ] = False,
    served_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name in responses. Default: its own.")
    ] = None,
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="How each request's line on stderr is written.")
    ] = "text",
    max_queue: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Most answers waiting or running. More get status 429."),
    ] = None,
    max_queue_bytes: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Memory for bodies and decoded pictures. More requests wait."),
    ] = Settings.max_queue_bytes,
    max_body_bytes: Annotated[
        int, typer.Option(metavar="N", min=1, help="Largest request. Larger ones get status 413.")
    ] = Settings.max_body_bytes,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run N engines on Ray Serve, each on its own GPU.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="The replicas' cluster: local (the default), auto or HOST:PORT."
        ),
    ] = None,
    voice: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A recording to speak like, beside its .txt. May be repeated."),
    ] = None,
    defaults: Options,
    loading: dict[str, Any],
) -> None:
    """Serve the OpenAI protocol, and a page to try the model in."""
    from fastlook._server.app import create_app
    from fastlook._server.listener import answering, exposure_warning, listen, raise_file_limit, url_of
    from fastlook._server.log import logger, logging_to_stderr

    settings = Settings(
        api_key=_checked_key(api_key),
        allow_origins=tuple(map(_checked_origin, allow_origin or ())),
        allow_hosts=(host, *map(_checked_host, allow_host or ())),
        allow_image_urls=allow_image_urls,
        served_name=served_name,
        defaults=defaults,
        max_queue=max_queue,
        max_queue_bytes=max_queue_bytes,
        max_body_bytes=max_body_bytes,
    )
    voices = {file.stem: read_voice(file) for file in voice or ()}
    if len(voices) < len(voice or ()):
        raise InputError("A voice is named after its file, and two of --voice have the same name.", "voice")
    raise_file_limit()
    with logging_to_stderr(log_format), listen(host, port) as listener:
        if warning := exposure_warning(listener.getsockname()[0], settings.api_key):
            warnings.warn(warning, FastlookWarning, stacklevel=1)
        with answering(listener, settings) as serve_app, ExitStack() as loaded:
            app: Any
            if replicas or ray:
                from fastlook._server.replicas import deployed

                app = loaded.enter_context(deployed(ray or "local", replicas, loading, settings, voices))
                name = app.model_name
                gc.freeze()
            else:
                model = loaded.enter_context(fastlook.load(**loading))
                app, name = create_app(model, settings, voices=voices), model.name
                model._ready_to_serve()
            url = url_of(listener)
            ready = f"Serving {served_name or name} at {url} (OpenAI base URL: {url}/v1)"
            serve_app(app, lambda: logger.info(ready))


def _checked_key(key: str | None) -> str | None:
    """An empty key is usually an unset shell variable, and must not leave the server open."""
    if key is None:
        key = os.environ.get("FASTLOOK_API_KEY")  # Typer takes an empty variable for an absent one
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InputError("--api-key or FASTLOOK_API_KEY must be ASCII, not empty, with no spaces.", "api_key")
    return key


def _checked_origin(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise InputError(f"--allow-origin {origin!r} is not like https://app.example:3000.", "allow_origin")
    return origin


def _checked_host(name: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", name):
        raise InputError(f"--allow-host {name!r} must be a host name, with no scheme or port.", "allow_host")
    return name
