"""A script that times streamed chat completions, with nothing but the standard library.

It runs in its own process, so that it takes no turns from a server's interpreter.
Input: the arguments of `time_requests`, pickled. Output: its result, as JSON.
"""

import base64
import http.client
import json
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import cycle, pairwise
from typing import Any
from urllib.parse import urlsplit

_TEXTS = ("content", "reasoning_content", "reasoning")


def time_requests(
    url: str, key: str | None, fields: dict[str, Any], question: str, photos: list[bytes], clients: int
) -> dict[str, Any]:
    """One request a photo. Each client sends its next as soon as it has read an answer."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    if not fields["model"]:
        with closing(_send(f"{url}/models", headers)) as response:
            fields["model"] = json.load(response)["data"][0]["id"]
    models = cycle(fields["model"] if isinstance(fields["model"], tuple) else [fields["model"]])
    bodies = [_body(fields | {"model": next(models)}, question, photo) for photo in photos]
    pool, start = ThreadPoolExecutor(clients), time.perf_counter()
    asked = [pool.submit(_ask, f"{url}/chat/completions", headers, body) for body in bodies]
    answers = [each.result() for each in as_completed(asked)]
    return {"model": fields["model"], "seconds": time.perf_counter() - start, "answers": answers}


def _body(fields: dict[str, Any], question: str, photo: bytes) -> bytes:
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(fields | streamed | {"messages": [{"role": "user", "content": content}]}).encode()


def _send(url: str, headers: dict[str, str], body: bytes | None = None) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=600)
    connection.request("POST" if body else "GET", parts.path, body, headers | {"Connection": "close"})
    response = connection.getresponse()
    if response.status != 200:
        raise ValueError(f"status {response.status}: {response.read(500).decode(errors='replace')}")
    return response


def _ask(url: str, headers: dict[str, str], body: bytes) -> dict[str, float]:
    start, times, usage = time.perf_counter(), [], None
    with closing(_send(url, headers, body)) as response:
        for line in response:
            data = line.removeprefix(b"data:").lstrip()
            if not data.startswith(b"{"):
                continue
            now, event = time.perf_counter(), json.loads(data)
            if "error" in event:
                raise ValueError(json.dumps(event["error"]))
            usage = event.get("usage") or usage
            for choice in event.get("choices", ()):
                if choice.get("finish_reason") or any(map(choice.get("delta", {}).get, _TEXTS)):
                    times.append(now - start)
    if not (times and usage):
        raise ValueError("the answer was not a stream of chat chunks that ends with its usage")
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "tokens": usage["completion_tokens"],
        "first_s": times[0],
        "last_s": times[-1],
        "pause_s": max((after - before for before, after in pairwise(times)), default=0.0),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(time_requests(*pickle.load(sys.stdin.buffer))))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # without waiting for the other clients
