"""/v1/audio/speech."""

import io
import json
import socket
import threading

import numpy as np
import pytest

import fastlook
from tests.speech import tiny
from tests.support.checkpoints import tiny_checkpoint

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from fastlook._server.app import create_app  # noqa: E402
from tests.server.harness import CHAT, SHORT, error_of, is_idle, metrics, serving, wait_until  # noqa: E402

ROUTE = "/v1/audio/speech"
TEXT = "The rain is over."
VOICE = ((tiny.recording(), tiny.RATE), "Like this.")
GREEDY = {"temperature": 0, "redraw_repeats": False}


@pytest.fixture(scope="module")
def client(speaker):
    with serving(speaker, voices={"me": VOICE}) as client:
        yield client


def speech(client, **fields):
    api = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none", max_retries=0)
    return api.audio.speech.create(model="tts-1", input=TEXT, extra_body=GREEDY, **fields).content


@pytest.mark.parametrize(("name", "voice"), [("alloy", None), ("me", VOICE), ({"id": "me"}, VOICE)])
def test_the_openai_client_gets_the_librarys_sound(client, speaker, name, voice):
    pcm = speech(client, voice=name, response_format="pcm", instructions="A hall.")
    expected = speaker.speak(TEXT, voice, scene="A hall.", **GREEDY).samples
    assert len(expected)
    np.testing.assert_allclose(np.frombuffer(pcm, "<i2") / 32767, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("asked", "kind"), [(None, "MP3"), ("wav", "WAV"), ("flac", "FLAC"), ("opus", "OGG")]
)
def test_each_format_can_be_played(client, speaker, soundfile, asked, kind):
    content = speech(client, voice="alloy", **({"response_format": asked} if asked else {}))
    info = soundfile.info(io.BytesIO(content))
    assert (info.format, info.samplerate) == (kind, tiny.RATE)
    assert info.frames == len(speaker.speak(TEXT, **GREEDY).samples)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": ""},
        {"input": 3},
        {"input": "a" * 2000},
        {"voice": "/etc/me.wav"},
        {"response_format": "aac"},
        {"stream_format": "sse"},
        {"speed": 2},
        {"top_p": 7},
    ],
)
def test_a_bad_field_is_named(client, fields):
    assert [error_of(client.post(ROUTE, json={"input": TEXT} | fields), 400)["param"]] == list(fields)


def test_the_other_routes_answer_for_a_speech_model(client):
    assert "JSON" in error_of(client.post(ROUTE, content=b"{"), 400)["message"]
    for stream in (False, True):
        assert (
            "writes no text" in error_of(client.post(CHAT, json=SHORT | {"stream": stream}), 400)["message"]
        )
    assert client.get("/health").status_code == client.get("/v1/models").status_code == 200


def test_a_client_that_leaves_stops_its_request(client, speaker, monkeypatch):
    started, left = threading.Event(), threading.Event()
    sampler = speaker._runner.sampler
    monkeypatch.setattr(
        speaker._runner, "sampler", lambda *given: (started.set(), left.wait(60), sampler(*given))[-1]
    )
    before, body = speaker.stats().generated_tokens, json.dumps({"input": TEXT})
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert started.wait(60)
    wait_until(lambda: f"fastlook_requests_total {ROUTE} 499" in metrics(client))
    left.set()
    wait_until(lambda: is_idle(client))
    assert speaker.stats().generated_tokens == before + 1


def test_a_text_model_says_that_it_cannot_speak():
    with fastlook.load(tiny_checkpoint("llama"), device="cpu", dtype="float32") as model:
        with serving(model) as client:
            assert "cannot speak" in error_of(client.post(ROUTE, json={"input": TEXT}), 400)["message"]
        with pytest.raises(fastlook.InputError, match="--voice needs a speech model"):
            create_app(model, voices={"me": VOICE})
