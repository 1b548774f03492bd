"""The life of a completion request: admit it, read it, run it, and send its answers."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastlook._errors import InputError
from fastlook._server.admission import Admission
from fastlook._server.connection import Connection, DisconnectedError, run_together
from fastlook._server.errors import as_api_error, engine_stopped
from fastlook._server.images import ImageLoader
from fastlook._server.metrics import CLIENT_CLOSED, Metrics
from fastlook._server.protocol.completion import ChoiceWriter, Completion
from fastlook._server.protocol.envelope import DONE, event
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, AsyncStream, Model


@dataclass(frozen=True)
class CompletionEndpoint:
    """An ASGI endpoint. `plan` reads a body, and is all that differs between the two routes."""

    route: str
    plan: Callable[[bytes, "Model"], Completion]
    model: "Model"
    settings: Settings
    admission: Admission
    images: ImageLoader
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send)
        status = 200
        try:
            await self._serve(connection)
        except DisconnectedError:
            status = CLIENT_CLOSED
        except (Exception, asyncio.CancelledError) as error:
            failure = as_api_error(error, healthy=self.model.stats().healthy)
            status = failure.status
            _drop_tracebacks(error)
            if connection.streaming:
                await connection.send_events(event(failure.body()) + DONE, last=True)
            else:
                await connection.respond(failure.response())
        self.metrics.count_request(self.route, status)

    async def _serve(self, connection: Connection) -> None:
        # The place is taken before the body is read, which bounds the memory that bodies hold.
        with self.admission.hold(1):
            if not self.model.stats().healthy:
                raise engine_stopped()
            body = await connection.read_body(self.settings.max_body_bytes, self.settings.body_timeout_s)
            completion = self.plan(body, self.model)
            del body
            self.admission.check_fits(len(completion.choices))
            with self.admission.hold(len(completion.choices) - 1), _naming_fields(completion):
                answers = await connection.while_connected(self._run(completion, connection))
        for answer in answers:
            self.metrics.observe_answer(answer.timings)
        if completion.stream:
            await connection.send_events(completion.envelope.last_events(answers), last=True)
        else:
            choices = [c.writer.whole(answer) for c, answer in zip(completion.choices, answers, strict=True)]
            whole = json.dumps(completion.envelope.whole(choices, answers))
            await connection.respond(Response(whole, media_type="application/json"))

    async def _run(self, completion: Completion, connection: Connection) -> list["Answer"]:
        images = await self.images.load(completion.images) or None
        if not completion.stream:
            return await run_together(
                self.model.agenerate(c.prompt, images, **c.options) for c in completion.choices
            )
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self.model.astream(c.prompt, images, **c.options)))
                for c in completion.choices
            ]
            # Bad input must surface before the status line says 200.
            await run_together(stream.start() for stream in streams)
            await connection.start_events()
            return await run_together(
                _relay(stream, choice.writer, connection)
                for stream, choice in zip(streams, completion.choices, strict=True)
            )


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames and failed tasks form cycles, which would keep a request's images until a collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


@contextmanager
def _naming_fields(completion: Completion) -> Iterator[None]:
    """The library's errors name its own arguments, and a client knows only the request's fields."""
    try:
        yield
    except InputError as error:
        if (field := completion.fields.get(error.param or "")) is None:
            raise
        raise type(error)(f"{field}: {error}", field) from None


async def _relay(stream: "AsyncStream", writer: ChoiceWriter, connection: Connection) -> "Answer":
    await connection.send_events(writer.opening())
    async for piece in stream:
        await connection.send_events(writer.piece(piece))
    assert stream.answer
    await connection.send_events(writer.closing(stream.answer))
    return stream.answer
