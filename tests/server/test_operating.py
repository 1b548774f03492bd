"""Bursts, stalled readers, probes, the log and flags from the environment."""

import asyncio
import io
import json
import re
import socket
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest
from PIL import Image

from fastlook._server.admission import Budget
from fastlook._server.listener import answering, listen, raise_file_limit, url_of
from fastlook._server.log import logging_to_stderr
from fastlook._server.settings import Settings
from tests.server.harness import (
    CHAT,
    ENDLESS,
    KEY,
    SHORT,
    about,
    client_for,
    data_url,
    error_of,
    is_idle,
    metrics,
    serving,
    wait_until,
)
from tests.support.command import run


def head(body):
    lines = [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {KEY}"]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode()


def burst(url, body, count):
    """Opens every connection, and then sends on all at once. Returns how often each status came."""

    async def connect():
        connection = socket.socket()
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", urlsplit(str(url)).port))
        return connection

    async def send(connection):
        with connection:
            await asyncio.get_running_loop().sock_sendall(connection, request)
            return int((await asyncio.get_running_loop().sock_recv(connection, 4096)).split()[1])

    async def send_all():
        return Counter(await asyncio.gather(*map(send, [await connect() for _ in range(count)])))

    request = head(body) + body
    return asyncio.run(asyncio.wait_for(send_all(), 300))


def test_a_burst_of_1600_waits_and_all_succeed(server, server_http):
    raise_file_limit()
    assert burst(server.url, json.dumps(SHORT | {"max_tokens": 1}).encode(), 1600) == {200: 1600}
    wait_until(lambda: is_idle(server_http))


def test_large_requests_wait_rather_than_fill_the_memory(model):
    page, file = Image.new("RGB", (500, 500), "teal"), io.BytesIO()
    page.save(file, "TIFF", save_all=True, append_images=[page])
    body = json.dumps({"messages": about(data_url(file.getvalue())), "max_tokens": 1}).encode()
    with serving(model, max_queue_bytes=10_000_000) as http:
        assert http.post(CHAT, content=body).status_code == 200
        tracemalloc.start()
        try:
            assert burst(http.base_url, body, 30) == {200: 30}
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        wait_until(lambda: metrics(http)["fastlook_queue_bytes"] == 0)
    assert peak < 30 * len(body) * 0.6  # all at once, they would take nearly twice their size


def test_holders_of_a_budget_go_oldest_first_and_never_deadlock():
    async def scenario():
        budget, finished, most = Budget(10), [], 0

        async def hold(name):
            nonlocal most
            with budget.ticket() as ticket:
                for _ in range(4):
                    await budget.take(ticket, 3)
                    most = max(most, budget.used)
                    await asyncio.sleep(0)
                finished.append(name)

        holders = [asyncio.create_task(hold(name)) for name in range(8)]
        await asyncio.sleep(0)
        holders[5].cancel()
        await asyncio.wait(holders, timeout=60)
        assert (finished, budget.used) == ([0, 1, 2, 3, 4, 6, 7], 0) and most <= 10 + 12

    asyncio.run(scenario())


def test_a_client_that_stops_reading_gives_its_place_back(model):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}).encode()
    with (
        serving(model, max_queue=1, send_timeout_s=0.1, send_buffer=4096) as http,
        socket.socket() as stalled,
    ):
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect((http.base_url.host, http.base_url.port))
        stalled.sendall(head(body) + body)
        wait_until(lambda: metrics(http).get(f"fastlook_requests_total {CHAT} 499"))
        assert http.post(CHAT, json=SHORT).status_code == 200


def test_probes_answer_while_the_model_loads_and_requests_wait():
    with (
        listen("127.0.0.1", 0) as listener,
        client_for(url_of(listener)) as http,
        ThreadPoolExecutor() as pool,
    ):
        with answering(listener, Settings(api_key=KEY)):
            early = pool.submit(http.post, CHAT, json=SHORT, headers={"x-api-key": KEY})
            assert error_of(http.get("/ready"), 503)["code"] == "model_loading"
            assert http.get("/version").json() == {"version": version("fastlook")}
            with pytest.raises(TimeoutError):
                early.result(0.3)
        assert error_of(early.result(), 503)["code"] == "server_stopped"  # the model never came


@pytest.mark.parametrize(
    ("offered", "is_kept"), [(b"job-7:a", True), (b"a b", False), (b"\xff", False), (b"a" * 129, False)]
)
def test_a_sane_request_id_comes_back(http, offered, is_kept):
    for response in (http.get(path, headers={"X-Request-Id": offered}) for path in ("/ready", "/nowhere")):
        name = response.headers["x-request-id"]
        assert name.encode() == offered if is_kept else re.fullmatch(r"req_\w{24}", name)


@pytest.mark.parametrize("style", ["text", "json"])
def test_each_request_is_one_line_with_none_of_its_content(model, capsys, style):
    request = {"messages": [{"role": "user", "content": "secret"}], "choices": ["hidden"], "stream": True}
    with logging_to_stderr(style), serving(model) as http:
        http.post(CHAT, json=request, headers={"X-Request-Id": "first"})
        http.post(CHAT, json=request | {"regex": "secret("})
        http.get("/health")
        http.get("/a%0Ab?secret")
    log = capsys.readouterr().err
    assert "secret" not in log and "hidden" not in log
    if style == "json":
        served, refused, lost = map(json.loads, log.splitlines())
    else:
        served, refused, lost = (dict(w.split("=") for w in line.split()[1:]) for line in log.splitlines())
    expected = model.generate("secret", choices=["hidden"])
    assert [int(line["status"]) for line in (served, refused, lost)] == [200, 400, 404]
    assert (served["id"], int(served["prompt_tokens"])) == ("first", expected.prompt_tokens)
    assert int(served["completion_tokens"]) == len(expected.token_ids)
    assert 0 <= float(served["queue_ms"]) < float(served["ttft_ms"]) <= float(served["total_ms"])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ALLOW_ORIGIN", "https://a.example b.example", "'b.example'"),
        ("MAX_IMAGES", "0", "max_images"),
        ("TEMPLATE_OPTIONS", "{", "--template-options"),
    ],
)
def test_flags_come_from_the_environment(monkeypatch, tmp_path, name, value, cause):
    monkeypatch.setenv(f"FASTLOOK_{name}", value)
    done = run("serve", "--model", tmp_path, "--port", 0)
    assert done.status == 1 and cause in done.err
