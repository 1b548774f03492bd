"""Keys, origins, host names, body size and local files."""

import json
import socket

import pytest

from tests.server.harness import CHAT, KEY, SHORT, about, client_for, error_of, picture, serving

ELSEWHERE = "https://app.example"


@pytest.mark.parametrize("authorization", [b"", b"Bearer", b"Bearer wrong", KEY.encode(), b"Bearer \xff"])
def test_the_key_guards_everything_that_runs_the_model(server, authorization):
    with client_for(server.url, headers={"Authorization": authorization}) as http:
        assert error_of(http.post(CHAT, json=SHORT), 401)["code"] == "invalid_api_key"
        error_of(http.post("/v1/completions", json={"prompt": "a"}), 401)
        error_of(http.get("/v1/models"), 401)
        assert [http.get(path).status_code for path in ("/", "/health", "/metrics")] == [200] * 3


@pytest.mark.parametrize("origin", [ELSEWHERE, "null", "http://127.0.0.1:1"])
def test_other_origins_are_refused_even_with_the_key(http, server_http, origin):
    for client in (http, server_http):
        response = client.post(CHAT, json=SHORT, headers={"Origin": origin})
        assert error_of(response, 403)["code"] == "foreign_origin"
        assert "access-control-allow-origin" not in response.headers


def test_the_servers_own_page_is_allowed(http):
    assert http.post(CHAT, json=SHORT, headers={"Origin": str(http.base_url)}).status_code == 200


def test_an_allowed_origin_passes_its_preflight_with_no_key(model):
    with serving(model, allow_origins=(ELSEWHERE,), api_key=KEY) as http:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = http.options(CHAT, headers={"Origin": ELSEWHERE, **asking})
        keyed = {"Authorization": f"Bearer {KEY}"}
        streamed = http.post(CHAT, json=SHORT | {"stream": True}, headers={"Origin": ELSEWHERE, **keyed})
        for response in (preflight, streamed):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ELSEWHERE)
        error_of(http.post(CHAT, json=SHORT, headers={"Origin": "https://other.example", **keyed}), 403)


@pytest.mark.parametrize("host", ["rebound.example:8000", "localhost.example", "127.0.0.1.example", "["])
def test_a_rebound_name_is_refused_though_its_origin_matches(http, host):
    response = http.post(CHAT, json=SHORT, headers={"Host": host, "Origin": f"http://{host}"})
    assert error_of(response, 403)["code"] == "unknown_host"


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST.", "app.localhost", "[::1]:8000", "192.0.2.7"])
def test_localhost_and_addresses_are_known_hosts(http, host):
    assert http.get("/v1/models", headers={"Host": host}).status_code == 200


def test_a_name_is_allowed_by_a_flag_or_by_a_key(model, server_http):
    assert server_http.get("/v1/models", headers={"Host": "gpu-box:8000"}).status_code == 200
    with serving(model, allow_hosts=("GPU-box",)) as http:
        assert http.get("/v1/models", headers={"Host": "gpu-box:8000"}).status_code == 200


def test_a_body_is_capped_whether_or_not_it_declares_its_size(model):
    body = json.dumps(SHORT).encode().ljust(1000)
    with serving(model, max_body_bytes=1000) as http:
        assert http.post(CHAT, content=body).status_code == 200
        for content in (body + b" ", iter([body, b" "]), body * 5000):
            assert "--max-body-bytes" in error_of(http.post(CHAT, content=content), 413)["message"]


def test_a_stalled_body_gives_its_place_back(model):
    with serving(model, max_queue=1, body_timeout_s=0.2) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port), timeout=60) as stalled:
            stalled.sendall(
                f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
            )
            assert stalled.recv(4096).startswith(b"HTTP/1.1 408")
        assert http.post(CHAT, json=SHORT).status_code == 200


@pytest.fixture
def photo(tmp_path, model):
    """A file that the library would gladly open."""
    path = tmp_path / "photo.png"
    path.write_bytes(picture())
    assert model.generate(about(str(path)), max_tokens=1).token_ids
    return path


@pytest.mark.parametrize("kind", ["image", "image_url", "input_image", None])
@pytest.mark.parametrize("key", ["image", "image_url", "url", "path", "base64"])
def test_a_path_is_refused_in_every_kind_of_part(http, photo, kind, key):
    for value in (str(photo), photo.as_uri(), {"url": str(photo)}):
        messages = [{"role": "user", "content": [{"type": kind, key: value}]}]
        error = error_of(http.post(CHAT, json=SHORT | {"messages": messages}), 400)
        assert error["param"].startswith("messages[0].content[0]")


def test_a_path_in_any_other_field_is_not_opened(http, photo):
    extra = {"images": [str(photo)], "image": str(photo), "path": str(photo), "url": str(photo)}
    message = {"role": "user", "content": [{"type": "text", "text": "Hello", **extra}], **extra}
    smuggled = http.post(CHAT, json=SHORT | extra | {"messages": [message]}).json()
    assert smuggled["usage"]["prompt_tokens"] == http.post(CHAT, json=SHORT).json()["usage"]["prompt_tokens"]
    error_of(http.post("/v1/completions", json={"prompt": "<image>", **extra}), 400)
