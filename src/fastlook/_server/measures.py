"""The life of a request that is answered with numbers."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from fastlook._server.connection import Connection, run_together
from fastlook._server.endpoints import CompletionEndpoint, finish
from fastlook._server.protocol.body import Body
from fastlook._server.protocol.completion import Completion
from fastlook._server.protocol.measures import Numbers, judging, rerank_inputs

if TYPE_CHECKING:
    from fastlook import Answer
    from fastlook._engine.streams import Start

_AT_ONCE = 64  # of one request's inputs, so that a long list shares the engine with other clients


class MeasureEndpoint(CompletionEndpoint):
    def _places(self, completion: Completion) -> int:
        return min(len(completion.choices), _AT_ONCE, self.served.settings.max_queue or _AT_ONCE)

    def _builder(self, completion: Completion, images: list[Any]) -> Callable[[], object]:
        return lambda: [begin()(lambda _: None) for begin in self._beginnings(completion, images)]

    async def _run(self, completion: Completion, body: Body, connection: Connection) -> list["Answer"]:
        from fastlook._engine.streams import AsyncStream

        turns = asyncio.Semaphore(count := self._places(completion))

        async def run(begin: Callable[[], "Start"]) -> "Answer":
            async with turns, AsyncStream(lambda send: begin()(send)) as stream:
                return await finish(stream)

        async with self._images(completion, body) as pages, self.served.admission.engine(count):
            connection.record.queue_ms = connection.record.elapsed_ms()
            return await run_together(map(run, self._beginnings(completion, pages.images)))

    def _beginnings(self, completion: Completion, images: Sequence[Any]) -> list[Callable[[], "Start"]]:
        from fastlook._engine import measuring

        model, kind, choices = self.served.model, cast(Numbers, completion.writer).kind, completion.choices
        if kind == "relevance":
            question, documents, options = rerank_inputs(choices[0], images)

            def judge(document: list[Any]) -> "Start":
                return measuring.relevance(model, judging(question, document), None, options)

            return [partial(judge, document) for document in documents]
        begin = measuring.labels if kind == "labels" else measuring.embedding
        return [partial(begin, model, choice.prompt, images or None, choice.options) for choice in choices]
