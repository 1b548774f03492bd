"""Two CPU replicas on a private Ray, and the choice of replica."""

import json
import os
import signal

import psutil
import pytest

from fastlook._server.replicas.dispatcher import Conversations, prefixes_of
from tests.server.harness import (
    CHAT,
    ENDLESS,
    SHORT,
    about,
    client_for,
    data_url,
    error_of,
    events,
    metrics,
    picture,
    serving_process,
    wait_until,
)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def test_only_a_request_that_continues_another_shares_its_key():
    conversations = Conversations()

    def key(**fields):
        return conversations.key(prefixes_of(json.dumps(fields).encode()))

    first, second = (key(messages=turns("Example?", "Yes.", question)) for question in "ab")
    assert first != second
    cached = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
    assert key(messages=turns("Example?", "Yes.", cached, "No.", "Why?")) == first
    assert key(input="Hi") == key(input=turns("Hi", "Hello", "Bye")) != key(input="Ho")


def test_conversations_return_to_their_replica_and_outlive_it(checkpoint, model, tmp_path):
    pytest.importorskip("ray.serve")
    flags = ("--replicas", 2, "--log-format", "json")
    with serving_process(checkpoint, tmp_path / "log", *flags) as server, client_for(server.url) as http:

        def ask(messages):
            """The usage, and the process that answered."""
            response = http.post(CHAT, json={"messages": messages, "max_tokens": 4})
            text = response.json()["choices"][0]["message"]["content"]
            assert text == model.generate(messages, max_tokens=4).text
            name = response.headers["x-request-id"]
            wait_until(lambda: name in server.log.read_text())
            line = json.loads(next(each for each in server.log.read_text().splitlines() if name in each))
            return line["cached_tokens"], int(line["replica"].rpartition(":")[2])

        def running():
            found = metrics(http).items()
            return [int(name.rpartition(":")[2]) for name, n in found if "_running " in name and n]

        processes = psutil.Process(server.process.pid).children(recursive=True)
        ports = [
            each for process in processes for each in process.net_connections() if each.status == "LISTEN"
        ]
        assert {port.laddr.ip.removeprefix("::ffff:") for port in ports} <= {"127.0.0.1", "::1"}

        chats = [about(data_url(picture(seed))) for seed in range(20)]
        homes = [ask(chat)[1] for chat in chats]
        assert len(set(homes)) == 2
        chats = [[*chat, *turns("", "Noise.", "And?")[1:]] for chat in chats]
        for chat, home in zip(chats, homes, strict=True):
            cached, replica = ask(chat)
            assert cached > 0 and replica == home
        assert error_of(http.post(CHAT, json=SHORT | {"top_p": 7}), 400)["param"] == "top_p"
        assert http.get("/v1/models").json()["data"][0]["id"] == model.name

        with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}):
            wait_until(running)
        wait_until(lambda: not running())  # a client that leaves stops its answer

        with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
            wait_until(running)
            os.kill(killed := running()[0], signal.SIGKILL)
            assert events(response.read().decode())[-1]["error"]["code"] == "replica_stopped"
        for chat in chats:
            assert http.post(CHAT, json=SHORT | {"messages": chat}).status_code == 200
        assert ask(chats[homes.index(killed)])[1] != killed
        wait_until(lambda: http.get("/ready").json()["replicas"] == 1)

        server.process.terminate()
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
