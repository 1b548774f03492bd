"""The life of a request that runs the model: admit it, read it, run it, and send its answers."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from fastlook._engine.siblings import Siblings
from fastlook._errors import InputError
from fastlook._server.admission import Admission
from fastlook._server.attachments import AttachmentLoader, Pages
from fastlook._server.connection import Connection, run_together
from fastlook._server.errors import ApiError, engine_stopped
from fastlook._server.metrics import Metrics
from fastlook._server.protocol.body import Body
from fastlook._server.protocol.completion import Completion, Plan, Writer
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Answer, AsyncStream, Model

_QUICK_BODY = 2**14  # read on the event loop; a longer one could hold up other clients


@dataclass(frozen=True)
class Served:
    """A model, and what its endpoints share."""

    model: "Model"
    settings: Settings
    admission: Admission
    attachments: AttachmentLoader
    metrics: Metrics

    @property
    def names(self) -> tuple[str, ...]:
        """The model's own, and then its adapters'."""
        return self.settings.served_name or self.model.name, *self.model.adapters

    def check_name(self, name: object) -> None:
        if name not in self.names:
            known = ", ".join(map(repr, self.names))
            raise ApiError(404, f"This server has only {known}.", param="model", code="model_not_found")

    def settings_for(self, name: Any) -> Settings:
        """Without adapters there is nothing to choose, so any name will do."""
        if self.model.adapters and name is not None:
            self.check_name(name)
        if name not in self.model.adapters:
            return self.settings
        return replace(self.settings, served_name=name, defaults=self.settings.defaults | {"adapter": name})


class Endpoint(ABC):
    """An ASGI endpoint that admits a request, and reports its failure."""

    def __init__(self, served: Served) -> None:
        self.served = served

    @abstractmethod
    async def answer(self, connection: Connection) -> None:
        """Sends the response. The body has been read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, model = Connection(scope, receive, send), self.served.model
        async with connection.reporting_failure(healthy=lambda: model.stats().healthy):
            if not model.stats().healthy:
                raise engine_stopped()
            async with self.served.admission.request(connection):
                await self.answer(connection)
        self.served.metrics.count_request(connection.path, connection.record.status or 200)


class CompletionEndpoint(Endpoint):
    """`plan` translates a body, and is all that differs between the routes."""

    def __init__(self, served: Served, plan: Plan) -> None:
        super().__init__(served)
        self._plan = plan

    async def answer(self, connection: Connection) -> None:
        completion, body = await self._read(connection.take_body())
        with self.served.admission.answers(self._places(completion)), _naming_fields(completion):
            answers = await connection.while_connected(self._run(completion, body, connection))
        usage, record = completion.usage(answers), connection.record
        waited_ms = record.queue_ms or 0
        vars(record).update(vars(usage), ttft_ms=waited_ms + min(each.timings.ttft_ms for each in answers))
        for each in answers:
            self.served.metrics.observe_answer(each.timings, waited_ms / 1000)
        if completion.stream:
            await connection.send_events(completion.writer.ending(usage), last=True)
        else:
            whole = json.dumps(completion.writer.whole(answers, usage))
            await connection.respond(Response(whole, media_type="application/json"))

    def _places(self, completion: Completion) -> int:
        """In the queue."""
        return len(completion.choices)

    async def _read(self, raw: bytes) -> tuple[Completion, Body]:
        def read() -> tuple[Completion, Body]:
            body = Body(raw)
            settings = self.served.settings_for(body.fields.get("model"))
            completion = self._plan(body.fields, self.served.model, settings)
            if body.restore_all_but([each.url for each in completion.attachments]):
                completion = self._plan(body.fields, self.served.model, settings)
            return completion, body

        return read() if len(raw) <= _QUICK_BODY else await asyncio.to_thread(read)

    @asynccontextmanager
    async def _images(self, completion: Completion, body: Body) -> AsyncIterator[Pages]:
        def place(files: list[list[Any]], clips: list[Any]) -> Callable[[], object]:
            if any(len(pages) > 1 for pages in files):
                completion.make_room([len(pages) for pages in files])
            for choice in completion.choices if clips else ():
                choice.options["videos"] = clips
            return self._builder(completion, [page for pages in files for page in pages])

        loader = self.served.attachments
        async with loader.pages(completion.attachments, body, completion.bounds, place) as pages:
            yield pages

    def _builder(self, completion: Completion, images: list[Any]) -> Callable[[], object]:
        """What builds the prompt, and so decodes its clips."""
        first = completion.choices[0]
        return lambda: self.served.model._count_tokens(first.prompt, images, first.options)

    async def _run(self, completion: Completion, body: Body, connection: Connection) -> list["Answer"]:
        model, choices = self.served.model, completion.choices
        async with self._images(completion, body) as pages, self.served.admission.engine(len(choices)):
            connection.record.queue_ms = connection.record.elapsed_ms()
            with ExitStack() as stack:
                streams = []
                # One at a time, so that a refusal costs one prompt's work, and before the status says 200.
                for index, choice in enumerate(choices):
                    if index % completion.answers_per_prompt == 0:
                        siblings = Siblings()
                    images = pages.images or None
                    stream = model._astream(
                        choice.prompt, images, choice.options, completion.stream, siblings
                    )
                    streams.append(stack.enter_context(closing(stream)))
                    await stream.start()
                pages.hand_over(siblings.held_bytes)
                if not completion.stream:
                    return await run_together(map(finish, streams))
                await connection.start_events()
                return await run_together(
                    _relay(stream, index, completion.writer, connection, self.served.admission)
                    for index, stream in enumerate(streams)
                )


class TokenCountEndpoint(CompletionEndpoint):
    """Builds a request's prompt, and runs nothing."""

    async def answer(self, connection: Connection) -> None:
        completion, body = await self._read(connection.take_body())
        with _naming_fields(completion):
            tokens = await connection.while_connected(self._count(completion, body))
        connection.record.prompt_tokens = tokens
        await connection.respond(JSONResponse({"input_tokens": tokens}))

    async def _count(self, completion: Completion, body: Body) -> int:
        model, choice = self.served.model, completion.choices[0]
        if not hasattr(model, "_count_tokens"):
            raise InputError(f"{model.name} is a speech model, and has no chat to count.", "model")
        async with self._images(completion, body) as pages:
            return await asyncio.to_thread(
                model._count_tokens, choice.prompt, pages.images or None, choice.options
            )


@contextmanager
def _naming_fields(completion: Completion) -> Iterator[None]:
    """The library's errors name its own arguments, and a client knows only the request's fields."""
    try:
        yield
    except InputError as error:
        if field := completion.fields.get(error.param or ""):
            error.args, error.param = (f"{field}: {error}",), field
        raise


async def finish(stream: "AsyncStream") -> "Answer":
    async for _ in stream:
        pass
    assert stream.answer
    return stream.answer


async def _relay(
    stream: "AsyncStream", index: int, writer: Writer, connection: Connection, admission: Admission
) -> "Answer":
    await connection.send_events(writer.opening(index))
    async for piece in stream:
        pieces = piece, *stream._take_arrived()
        await connection.send_events(b"".join([writer.piece(index, each) for each in pieces]))
        if rest := admission.rest_s:
            await asyncio.sleep(rest)
    assert stream.answer
    await connection.send_events(writer.closing(index, stream.answer))
    return stream.answer
