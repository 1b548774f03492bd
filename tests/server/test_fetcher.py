"""Image URLs. Connections go only to loopback servers started here; other ranges meet the classifier."""

import asyncio
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qs, urlsplit

import pytest

from fastlook import InputError, LimitError
from fastlook._server.fetcher import ImageFetcher, is_public
from tests.server.harness import CHAT, about, error_of, picture, serving

# One address in two spellings, so that a guard that failed would still reach only these servers.
# The policy of these tests allows only the first.
OUTSIDE, INSIDE = ip_address("127.0.0.1"), ip_address("::ffff:127.0.0.1")
NAMES = {"outside.test": [OUTSIDE], "inside.test": [INSIDE], "both.test": [OUTSIDE, INSIDE]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        url = urlsplit(self.path)
        target = self.path if url.path == "/loop" else parse_qs(url.query).get("to", [None])[0]
        self.send_response(302 if target else 404 if url.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(OSError):
            if url.path == "/photo":
                self.wfile.write(picture())
            while url.path == "/endless":
                self.wfile.write(bytes(4096))
            while url.path == "/drip":
                self.wfile.write(b"x")
                time.sleep(0.02)

    def log_message(self, *_):
        pass


@contextmanager
def image_server():
    with ThreadingHTTPServer((str(OUTSIDE), 0), Handler) as server:
        server.seen = []
        server.url = f"http://outside.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site():
    with image_server() as server:
        yield server


async def resolve(name):
    if name not in NAMES:
        raise OSError("Name not known")
    return NAMES[name]


def fetcher(**more):
    return ImageFetcher(**{"resolve": resolve, "allows": lambda address: address == OUTSIDE} | more)


def fetch(url, max_bytes=100_000, **more):
    return asyncio.run(fetcher(**more).fetch(url, max_bytes))


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "127.9.9.9", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254"),
        *("100.64.0.1", "192.0.0.192", "198.18.0.1", "224.0.0.1", "255.255.255.255", "168.63.129.16"),
        *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff02::1", "ff0e::1", "2001::1", "2001:db8::1"),
        *("::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::"),
    ],
)
def test_special_addresses_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]
)
def test_ordinary_addresses_are_public(address):
    assert is_public(ip_address(address))


def test_fetching_is_off_by_default(http, site):
    response = http.post(CHAT, json={"messages": about(f"http://127.0.0.1:{site.server_port}/photo")})
    assert "--allow-image-urls" in error_of(response, 400)["message"]
    assert site.seen == []


def test_the_default_policy_refuses_loopback_however_it_is_spelled(model, site):
    with serving(model, allow_image_urls=True) as http:
        for host in ("127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"):
            response = http.post(CHAT, json={"messages": about(f"http://{host}:{site.server_port}/photo")})
            assert "not a public address" in error_of(response, 400)["message"]
    assert site.seen == []


def test_a_fetched_image_reaches_the_model_and_a_request_has_one_budget(model, site):
    messages = about(f"{site.url}/?to=/photo")
    with serving(model, fetcher(), allow_image_urls=True, max_body_bytes=len(picture()) + 1) as http:
        answer = http.post(CHAT, json={"messages": messages, "max_tokens": 8}).json()
        assert (
            error_of(http.post(CHAT, json={"messages": messages * 2}), 413)["param"]
            == "messages[1].content[0]"
        )
    expected = model.generate("What is this?", [picture()], max_tokens=8)
    assert answer["choices"][0]["message"]["content"] == expected.text


def test_it_connects_to_the_address_that_it_checked(site):
    lookups = []

    async def changing(name):
        lookups.append(name)
        return [OUTSIDE if len(lookups) == 1 else INSIDE]

    assert fetch(f"{site.url}/photo", resolve=changing) == picture()
    assert lookups == ["outside.test"]
    assert site.seen == [(f"outside.test:{site.server_port}", "/photo")]


@pytest.mark.parametrize("name", ["inside.test", "both.test"])
def test_a_redirect_to_a_private_address_is_refused(site, name):
    with image_server() as private:
        with pytest.raises(InputError, match="not a public address"):
            fetch(f"{site.url}/?to=http://{name}:{private.server_port}/photo")
        assert (len(site.seen), private.seen) == (1, [])


def test_a_redirect_to_a_file_is_refused(site, tmp_path):
    (tmp_path / "photo.png").write_bytes(picture())
    with pytest.raises(InputError, match="http or https"):
        fetch(f"{site.url}/?to={(tmp_path / 'photo.png').as_uri()}")


def test_size_time_and_redirects_are_capped(site):
    with pytest.raises(LimitError, match="100,000 bytes"):
        fetch(f"{site.url}/endless")
    with pytest.raises(InputError, match="took more than"):
        fetch(f"{site.url}/drip", timeout_s=0.2)
    with pytest.raises(InputError, match="redirects more than 5"):
        fetch(f"{site.url}/loop")


def test_failures_are_input_errors(site):
    with pytest.raises(InputError, match="status 404"):
        fetch(f"{site.url}/missing")
    for url in ("http://", "http://[", "http://unknown.test/", "http://outside.test:99999/", "http://\0/"):
        with pytest.raises(InputError, match="image URL"):
            fetch(url)
