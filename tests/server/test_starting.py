"""What `serve` checks before it loads a model, and the socket that it listens on."""

import socket

import pytest

from fastlook._server.listener import exposure_warning, listen
from tests.server.harness import KEY
from tests.support.command import run


def test_only_a_keyless_server_beyond_loopback_warns():
    assert "no API key" in exposure_warning("0.0.0.0", None)
    assert "no API key" in exposure_warning("::", None)
    assert not any(exposure_warning(*case) for case in [("0.0.0.0", KEY), ("127.0.0.1", None), ("::1", None)])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "--api-key"),
        (["--allow-origin", "app.example"], "--allow-origin"),
        (["--allow-host", "http://box"], "--allow-host"),
        ([], "Choose another --host or --port"),
    ],
)
def test_bad_flags_and_a_taken_port_fail_before_the_model_loads(tmp_path, flags, cause):
    with listen("127.0.0.1", 0) as taken:
        done = run("serve", "--model", tmp_path, "--port", taken.getsockname()[1], *flags)
    assert done.status == 1 and cause in done.err


def test_an_empty_key_in_the_environment_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTLOOK_API_KEY", "")
    done = run("serve", "--model", tmp_path, "--port", 0)
    assert done.status == 1 and "FASTLOOK_API_KEY" in done.err


def test_connections_do_not_wait_to_fill_a_packet():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
