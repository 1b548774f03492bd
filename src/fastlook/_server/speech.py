"""POST /v1/audio/speech."""

import asyncio
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import BeforeValidator, ValidationError
from starlette.responses import Response

from fastlook._errors import InputError
from fastlook._server.connection import Connection
from fastlook._server.endpoints import Endpoint, Served
from fastlook._server.log import logger
from fastlook._server.protocol.requests import Fields

if TYPE_CHECKING:
    from fastlook._speech.model import SpeechModel, Voice

ROUTE = "/v1/audio/speech"
_MOST_BODY_BYTES = 2**20  # a request holds only text
# Clients must name a voice, and these are the ones that they know. With them the model picks its own.
_STOCK_VOICES = frozenset(
    "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_FIELD_OF = {"text": "input", "scene": "instructions"}


def _voice_name(voice: Any) -> Any:
    return voice.get("id") if isinstance(voice, dict) else voice


class SpeechRequest(Fields):
    input: str
    voice: Annotated[str, BeforeValidator(_voice_name)] = "default"
    instructions: str = ""
    response_format: Literal["mp3", "wav", "flac", "opus", "pcm"] = "mp3"
    stream_format: Literal["audio"] = "audio"
    speed: float = 1
    # The library's options that OpenAI lacks.
    max_seconds: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    redraw_repeats: bool | None = None

    @property
    def options(self) -> dict[str, Any]:
        names = {"max_seconds", "temperature", "top_k", "top_p", "seed", "redraw_repeats"}
        return self.model_dump(include=names) | {"scene": self.instructions.strip() or None}


def _read_request(body: bytes) -> SpeechRequest:
    try:
        request = SpeechRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise InputError(f"{param or 'The body'}: {first['msg']}.", param) from None
    if request.speed != 1:
        raise InputError("speed is not supported. Describe the pace in instructions.", "speed")
    return request


class SpeechEndpoint(Endpoint):
    """A text model has it too, to say why it cannot speak."""

    def __init__(self, served: Served, voices: Mapping[str, "Voice"]) -> None:
        super().__init__(served)
        self._model = cast("SpeechModel", served.model)
        self._speaks = hasattr(self._model, "_start_speaking")
        if voices and not self._speaks:
            raise InputError(f"--voice needs a speech model, and {self._model.name} is not one.", "voice")
        self._voices = {name: self._model._encode_voice(voice) for name, voice in voices.items()}

    async def answer(self, connection: Connection) -> None:
        body = connection.take_body()
        if not self._speaks:
            raise InputError(f"{self._model.name} cannot speak. Serve a Higgs Audio v2 model.", "model")
        if len(body) > _MOST_BODY_BYTES:
            raise InputError("The request is too long to speak. Send a few sentences at a time.", "input")
        try:
            await connection.respond(await connection.while_connected(self._speak(_read_request(body))))
        except InputError as error:
            error.param = _FIELD_OF.get(error.param or "", error.param)
            raise

    async def _speak(self, request: SpeechRequest) -> Response:
        from fastlook._speech.audio_files import MEDIA_TYPES, encode_sound

        if request.voice not in self._voices and request.voice not in _STOCK_VOICES:
            known = ", ".join(["default", *self._voices])
            raise InputError(
                f"There is no voice {request.voice!r:.60}. These exist: {known}. Add one with --voice.",
                "voice",
            )
        abandoned, voice = threading.Event(), self._voices.get(request.voice)
        try:
            started = await asyncio.to_thread(
                self._model._start_speaking, request.input, voice, request.options, abandoned
            )
            sound, warning = await asyncio.wrap_future(started)
        finally:
            abandoned.set()
        if warning:
            logger.warning(warning)
        content = await asyncio.to_thread(encode_sound, sound, request.response_format)
        return Response(content, media_type=MEDIA_TYPES[request.response_format])
