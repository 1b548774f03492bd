"""What keeps the GIL with the engine when many clients come at once."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from fastlook import GenerationError
from fastlook._engine.answer import Piece
from fastlook._engine.streams import AsyncStream
from fastlook._server import admission
from fastlook._server.endpoints import _relay
from fastlook._server.settings import Settings


@pytest.mark.parametrize(("size", "running", "paced"), [(10**6, 0, 44), (10**6, 50, 0), (100, 0, 0)])
def test_pictures_are_paced_only_while_others_wait_for_the_engine(size, running, paced, monkeypatch):
    sleep = AsyncMock()  # for this module alone: a server on another thread sleeps too
    monkeypatch.setattr(admission, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    gate = admission.Admission(Settings(), lambda: running)
    connection = Mock(expected_size=lambda _: size, read_body=AsyncMock(return_value=size))

    async def crowd(count):
        if count:
            async with gate.request(connection):
                return await crowd(count - 1)
        return gate.rest_s

    assert asyncio.run(crowd(50)) > 0 == gate.rest_s
    assert sleep.await_count == paced


def test_pieces_that_have_arrived_share_a_write_and_come_before_a_failure():
    def start(send):
        return lambda: list(map(send, [*map(Piece, "abc"), GenerationError("It failed.")])), Mock()

    writer = Mock(opening=lambda _: b"<", piece=lambda _, piece: piece.encode())
    connection = Mock(send_events=AsyncMock())
    with pytest.raises(GenerationError, match="It failed"):
        asyncio.run(_relay(AsyncStream(start), 0, writer, connection, Mock(rest_s=0)))
    assert [call.args[0] for call in connection.send_events.await_args_list] == [b"<", b"abc"]
