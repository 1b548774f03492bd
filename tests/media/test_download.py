import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fastlook import InputError, LimitError, Limits, read_image
from fastlook._media import download
from tests.media.pictures import distance, encode, upright


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        png = encode(upright(), "PNG")
        status, headers, body = {
            "/picture": (200, {"Content-Type": "text/plain"}, png),
            "/moved": (302, {"Location": "/picture"}, b""),
            "/loop": (302, {"Location": "/loop"}, b""),
            "/elsewhere": (302, {"Location": "file:///picture.png"}, b""),
            "/page": (200, {}, b"<!DOCTYPE html><html></html>"),
            "/cut": (200, {"Content-Length": len(png)}, png[:40]),
            "/claims-much": (200, {"Content-Length": 10**12}, b""),
            "/endless": (200, {}, b""),
            "/drips": (200, {}, b""),
        }.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body)
            while self.path in ("/endless", "/drips"):
                self.wfile.write(bytes(4096 if self.path == "/endless" else 1))
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["/picture", "/moved"])
def test_a_url_gives_its_picture(site, path):
    assert distance(read_image(site + path), upright()) == 0


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/absent", "answered 404"),
        ("/loop", "redirects too many times"),
        ("/elsewhere", "could not be downloaded"),
        ("/page", "is a web page"),
        ("/cut", "could not be downloaded"),
    ],
)
def test_a_bad_url_is_named_with_its_cause(site, path, cause):
    with pytest.raises(InputError, match=f"{path}' .*{cause}"):
        read_image(site + path)


@pytest.mark.parametrize("url", ["http://", "http://[", "https://\n"], ids=len)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InputError, match="could not be downloaded"):
        read_image(url)


@pytest.mark.parametrize("path", ["/claims-much", "/endless"])
def test_a_download_stops_at_the_byte_limit(site, path):
    with pytest.raises(LimitError, match="max_image_bytes"):
        read_image(site + path, limits=Limits(max_image_bytes=10_000))


def test_a_download_stops_at_the_time_limit(site, monkeypatch):
    monkeypatch.setattr(download, "_TOTAL_SECONDS", 0.3)
    with pytest.raises(InputError, match="took too long"):
        read_image(site + "/drips")


def test_secrets_in_a_url_stay_out_of_the_error(site):
    with pytest.raises(InputError, match=f"{site}/absent'") as caught:
        read_image(site.replace("://", "://user:secret@") + "/absent?signature=secret")
    assert "secret" not in str(caught.value)
