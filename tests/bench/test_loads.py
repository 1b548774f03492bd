import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fastlook._bench.settings import LOADS, Load
from tests.support.command import run


@pytest.fixture(autouse=True)
def small_loads(monkeypatch):
    monkeypatch.setitem(LOADS, "single", Load((64, 48), 6, 1, 2))
    monkeypatch.setitem(LOADS, "c8", Load((64, 48), 6, 3, 6))


@pytest.fixture
def other_server():
    """Streams as another engine might. It answers only once `together` requests are in."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply('{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            server.together.wait(10)
            self.reply('data: {"choices": [{"delta": {"role": "assistant"}}]}\n\n')
            for delay, text in ((0.1, "a"), (0.1, "b")):
                time.sleep(delay)
                self.wfile.write(b'data:{"choices": [{"delta": {"content": "%s"}}]}\n\n' % text.encode())
            usage = {"prompt_tokens": 7, "completion_tokens": server.tokens}
            self.wfile.write(
                f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode()
            )

        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.tokens, server.together = [], 6, threading.Barrier(3)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_loads_run_on_one_model_and_the_last_is_traced(tiny, tmp_path):
    loads = ["--load", "single", "--load", "c8", "--adapters", 2, "--profile", tmp_path / "trace.json"]
    done = run("bench", "--preset", tiny, "--device", "cpu", "--dtype", "float32", "--json", *loads)
    assert done.status == 0, done.err
    result = json.loads(done.out)
    assert list(result["loads"]) == ["single", "c8", "single with adapters", "c8 with adapters"]
    for figures in result["loads"].values():
        assert 0 < figures["ttft_ms"] <= figures["worst_ttft_ms"] and figures["requests_per_s"] > 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any("attention" in event.get("name", "") for event in events)


def test_another_server_gets_concurrent_clients_and_new_pictures(other_server):
    done = run("bench", "--url", other_server.url, "--api-key", "k", "--load", "c8", "--json")
    assert done.status == 0, done.err
    result = json.loads(done.out)
    assert result["model"] == "theirs" and result["loads"]["c8"]["prompt_tokens"] == 7
    assert result["loads"]["c8"]["ttft_ms"] >= 100  # the chunk with the role is no token
    seen = other_server.seen
    assert {(path, key, body["model"], body["ignore_eos"]) for path, key, body in seen} == {
        ("/v1/chat/completions", "Bearer k", "theirs", True)
    }
    assert len(seen) == len({json.dumps(body["messages"]) for *_, body in seen}) == 3 + 6


def test_short_answers_give_no_figure(other_server):
    other_server.tokens = 2
    done = run("bench", "--url", other_server.url + "/v1/", "--load", "c8")
    assert done.status == 1 and "after 2 of 6 tokens" in done.err and "Requests/s" not in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--load", "c9"], "There is no load 'c9'"),
        (["--load", "c8", "--max-tokens", 9], "--max-tokens cannot go with --load"),
        (["--url", "URL"], "--url needs a --load"),
        (["--url", "URL", "--load", "c8", "--quantize", "int4"], "--quantize cannot go with --url"),
    ],
)
def test_mistakes_are_refused(other_server, arguments, message):
    done = run("bench", *(other_server.url if each == "URL" else each for each in arguments))
    assert done.status and message in done.err and not other_server.seen
