"""A script that times one streamed chat completion, with nothing but the standard library.

It runs in its own process, so that it takes no turns from the server's interpreter.
Arguments: the port on 127.0.0.1, the question, and the request's other fields as JSON. Input: a JPEG.
"""

import base64
import http.client
import json
import sys
import time
from typing import Any


def time_completion(port: int, question: str, photo: bytes, fields: dict[str, Any]) -> dict[str, float]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.connect()  # clients keep their connections open
    start = time.perf_counter()
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    body = fields | {
        "messages": [{"role": "user", "content": content}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"status {response.status}: {response.read().decode()}")

    result = {}
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        seconds, chunk = time.perf_counter() - start, json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            sys.exit(json.dumps(chunk["error"]))
        if chunk.get("usage"):
            result["tokens"] = chunk["usage"]["completion_tokens"]
        for choice in chunk["choices"]:
            if choice["delta"].get("content"):
                result.setdefault("first_s", seconds)
            if choice["finish_reason"]:
                result["last_s"] = seconds
    return result


if __name__ == "__main__":
    print(
        json.dumps(
            time_completion(int(sys.argv[1]), sys.argv[2], sys.stdin.buffer.read(), json.loads(sys.argv[3]))
        )
    )
