"""64 clients and 2,000 requests against a server process on loopback."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.server.harness import CHAT, KEY, about, data_url, events, is_idle, metrics, picture, wait_until

CLIENTS, REQUESTS, WARM_UP = 64, 2000, 600
HEADERS = {"Authorization": f"Bearer {KEY}"}
# 49 kB each: keeping the bodies or the images of the requests after the warm-up would cost over 60 MB.
IMAGES = [picture(seed, (128, 128), "BMP") for seed in range(7)]
MOST_GROWTH = 20e6
OPTIONS = {"max_tokens": 3, "ignore_eos": True, "temperature": 2, "max_image_tokens": 48}


def body(number, **fields):
    return json.dumps(
        {"messages": about(data_url(IMAGES[number % 7]), "?"), "seed": number % 7, **OPTIONS, **fields}
    )


def malformed(number):
    kinds = [body(number)[:-9], body(number, top_p=7), body(number, messages=about(data_url(b"no image")))]
    return kinds[number % 3]


def disconnect(connection, number):
    """Leaves in the middle of the body, before the answer, or in the middle of a stream."""
    moment = number % 3
    request = body(number, max_tokens=3000, stream=moment == 2).encode()
    sent = request[:1000] if moment == 0 else request
    connection.request("POST", CHAT, sent, HEADERS | {"Content-Length": len(request)})
    if moment < 2:
        return "left"
    with connection.getresponse() as response:
        response.readline()
        return "left" if response.status == 200 else f"status {response.status}"


def send(url, number, expected):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        if number % 10 == 3:
            return disconnect(connection, number)
        stream = number % 4 < 2
        connection.request(
            "POST", CHAT, malformed(number) if number % 10 == 7 else body(number, stream=stream), HEADERS
        )
        response = connection.getresponse()
        content = response.read().decode()
    if response.status != 200:
        return f"status {response.status}"
    if stream:
        text = "".join(event["choices"][0]["delta"].get("content", "") for event in events(content))
    else:
        text = json.loads(content)["choices"][0]["message"]["content"]
    return "right" if text == expected[number % 7] else "wrong"


def test_a_crowd_loses_nothing_and_leaves_nothing_behind(server, server_http, model):
    expected = [model.generate("?", [image], seed=i, **OPTIONS).text for i, image in enumerate(IMAGES)]
    assert len(set(expected)) == len(IMAGES)  # so that a swapped answer shows
    outcomes, resident = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for numbers in (range(WARM_UP), range(WARM_UP, REQUESTS)):
            outcomes.update(pool.map(lambda number: send(server.url, number, expected), numbers))
            wait_until(lambda: is_idle(server_http))  # every page is free, and every place in the queue
            resident.append(metrics(server_http)["process_resident_memory_bytes"])
    print(f"resident: {resident[0] / 1e6:.1f} MB, then {resident[1] / 1e6:.1f} MB")
    assert outcomes == {"right": 1600, "status 400": 200, "left": 200}
    assert not [name for name in metrics(server_http) if name.startswith(f"fastlook_requests_total {CHAT} 5")]
    assert resident[1] - resident[0] < MOST_GROWTH
