"""Disconnects, a full queue, a dying engine, shutdown and metrics."""

import gc
import json
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

import fastlook
from fastlook._engine.engine import Engine
from tests.server.harness import (
    CHAT,
    ENDLESS,
    SHORT,
    about,
    client_for,
    data_url,
    error_of,
    events,
    is_idle,
    metrics,
    picture,
    serving,
    serving_process,
    wait_until,
)


def begin(http, request):
    """Sends a request, and leaves its answer unread."""
    connection = HTTPConnection(http.base_url.host, http.base_url.port, timeout=60)
    connection.request("POST", CHAT, json.dumps(request))
    return closing(connection)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_stops_its_answers(http, model, stream):
    endless = ENDLESS | {"stream": stream, "n": 2}
    before, closed = (
        model.stats().generated_tokens,
        metrics(http).get(f"fastlook_requests_total {CHAT} 499", 0),
    )
    with begin(http, endless):
        wait_until(lambda: model.stats().running == 2)
    wait_until(lambda: is_idle(http))
    assert model.stats().generated_tokens - before < endless["max_tokens"]
    assert metrics(http)[f"fastlook_requests_total {CHAT} 499"] == closed + 1


def test_tokens_arrive_while_the_answer_still_runs(http, model):
    with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
        lines = response.iter_lines()
        next(line for line in lines if '"delta":{"content"' in line)
        assert model.stats().running == 1
    wait_until(lambda: is_idle(http))


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 2}, {"stream": True, "n": 2}, {"n": 0}])
def test_a_refused_request_frees_its_images_without_the_collector(http, fields):
    request = {"messages": about(data_url(bytes(2_000_000))), **fields}
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            with begin(http, request) as connection, connection.getresponse() as response:
                assert response.status == 400
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 4_000_000, seconds=5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_full_queue_is_429_until_a_place_is_free(model):
    with serving(model, max_queue=3) as http:
        with begin(http, ENDLESS | {"n": 2}):
            wait_until(lambda: model.stats().running == 2)
            assert metrics(http)["fastlook_queue_length"] == 2
            refused = http.post(CHAT, json=SHORT | {"n": 2})
            assert (error_of(refused, 429)["type"], refused.headers["retry-after"]) == (
                "rate_limit_error",
                "1",
            )
            assert http.post(CHAT, json=SHORT).status_code == 200
        wait_until(lambda: is_idle(http))
        assert http.post(CHAT, json=SHORT | {"n": 3}).status_code == 200
        assert error_of(http.post(CHAT, json=SHORT | {"n": 4}), 400)["param"] == "n"


def test_when_the_engine_dies_every_request_is_told_and_health_fails(checkpoint, monkeypatch):
    def die(_):
        raise RuntimeError("a planted fault")

    with (
        fastlook.load(checkpoint, device="cpu") as model,
        serving(model) as http,
        ThreadPoolExecutor() as pool,
    ):
        assert http.get("/health").json() == {"status": "ok"}
        whole = pool.submit(http.post, CHAT, json=ENDLESS)
        with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as response:
            wait_until(lambda: model.stats().running == 2)
            monkeypatch.setattr(Engine, "turn", die)
            assert events(response.read().decode())[-1]["error"]["code"] == "engine_stopped"
        for failed in (whole.result(), http.get("/health"), http.post(CHAT, json=SHORT)):
            assert error_of(failed, 503)["code"] == "engine_stopped"
        assert metrics(http)["fastlook_engine_healthy"] == 0


def test_sigterm_lets_answers_finish_until_ctrl_c_cuts_them_short(checkpoint, tmp_path):
    request = ENDLESS | {"stream": True, "stream_options": {"include_usage": True}}
    flags = {
        "FASTLOOK_SERVED_NAME": "ours",
        "FASTLOOK_MAX_TOKENS": "200",
        "FASTLOOK_SKIP_SPECIAL_TOKENS": "0",
    }
    with (
        serving_process(checkpoint, tmp_path / "log", **flags) as server,
        client_for(server.url) as http,
        http.stream("POST", CHAT, json=request) as long,
        http.stream("POST", CHAT, json=request | {"max_tokens": None}) as short,
    ):
        server.process.send_signal(signal.SIGTERM)
        last = events(short.read().decode())[-1]
        assert (last["usage"]["completion_tokens"], last["model"]) == (200, "ours")
        for refused in (http.get("/ready"), http.post(CHAT, json=SHORT)):
            assert error_of(refused, 503)["code"] == "server_stopping"
        assert http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert events(long.read().decode())[-1]["error"]["code"] == "server_stopped"
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
    assert "status=503 error=server_stopped" in server.log.read_text()
    assert "warning" not in server.log.read_text()


def test_metrics_count_what_happened(http):
    before = metrics(http)
    usages = [
        http.post(
            CHAT, json=ENDLESS | {"messages": about(data_url(picture(77)), text), "max_tokens": 3}
        ).json()["usage"]
        for text in ("What is this?", "And now?")
    ]
    http.post(CHAT, json={})
    change = {
        name.removeprefix("fastlook_"): value - before.get(name, 0) for name, value in metrics(http).items()
    }
    assert (change[f"requests_total {CHAT} 200"], change[f"requests_total {CHAT} 400"]) == (2, 1)
    assert change["first_token_seconds_count"] == change["decode_tokens_per_second_count"] == 2
    assert (change["generated_tokens_total"], change["image_cache_misses_total"]) == (6, 1)
    assert (
        change["cached_tokens_total"] == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) > 0
    )
