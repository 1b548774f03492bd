"""Servers on loopback for the tests to talk to, and the requests that they share."""

import base64
import io
import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from fastlook._server.app import create_app
from fastlook._server.listener import listen, make_server, url_of
from fastlook._server.settings import Settings
from tests.support.command import start

CHAT = "/v1/chat/completions"
KEY = "test-key"
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"messages": HELLO, "max_tokens": 2}
ENDLESS = {"messages": HELLO, "max_tokens": 4000, "ignore_eos": True}


@dataclass
class ServerProcess:
    url: str
    process: subprocess.Popen
    log: Path


@contextmanager
def serving_process(checkpoint, log, *flags, **environment):
    """`fastlook serve`, as a user starts it. In float32 an answer does not depend on its batch."""
    command = ["serve", "--model", checkpoint, "--device", "cpu", "--dtype", "float32", "--port", 0]
    with log.open("w") as output:
        process = start(*command, *flags, env={"FASTLOOK_API_KEY": None} | environment, stderr=output)
    try:
        wait_until(lambda: "/v1)" in log.read_text() or process.poll() is not None, seconds=240)
        assert process.poll() is None, log.read_text()
        yield ServerProcess(re.search(r" at (http://\S+)", log.read_text())[1], process, log)
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(model, fetcher=None, voices=None, send_buffer=None, **settings):
    """The app on a thread of this process. Yields a client for it."""
    server = make_server(create_app(model, Settings(**settings), fetcher=fetcher, voices=voices))
    with listen("127.0.0.1", 0) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_for(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


def client_for(url, **more):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, **more)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


def picture(seed=0, size=(48, 40), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def document(pages, kind="PDF"):
    first, *rest = (Image.open(io.BytesIO(picture(seed))) for seed in range(pages))
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, resolution=200)
    return file.getvalue()


def data_url(data, label="image/png"):
    return f"data:{label};base64,{base64.b64encode(data).decode()}"


def about(url, text="What is this?", **image):
    """Messages that ask about one image."""
    parts = [{"type": "image_url", "image_url": {"url": url, **image}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def events(text):
    """The JSON events of a whole stream, which must end in [DONE]."""
    *found, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in found)
    return [json.loads(event.removeprefix("data: ")) for event in found]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def metrics(client):
    """Each sample's value, by its name and the values of its labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


def is_idle(client):
    now = metrics(client)
    busy = ("queue_length", "requests_running", "requests_waiting", "kv_cache_tokens_in_use")
    return not any(now[f"fastlook_{name}"] for name in busy)
