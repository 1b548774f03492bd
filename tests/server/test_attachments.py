"""Files of several pages, the part that an error blames, and bodies too large to parse in one step."""

import base64
import json
from urllib.parse import quote_from_bytes
from weakref import ref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlook
from fastlook._engine import held_pictures
from fastlook._media.cache import PictureReader
from fastlook._server.errors import ApiError
from fastlook._server.protocol import body
from tests.server.harness import CHAT, ENDLESS, SHORT, about, data_url, document, error_of, picture

PHOTO = {"type": "image_url", "image_url": {"url": data_url(picture(9))}}


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, "Sum up."]}], "max_tokens": 8}


def file_part(data):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}


@pytest.mark.parametrize(
    ("kind", "as_part"),
    [
        ("PDF", lambda file: file_part(data_url(file, "application/pdf"))),
        ("PDF", lambda file: file_part(base64.b64encode(file).decode())),
        ("PDF", lambda file: {"type": "image_url", "image_url": data_url(file)}),
        ("TIFF", lambda file: {"type": "image_url", "image_url": data_url(file)}),
    ],
    ids=["file", "bare", "image_url", "tiff"],
)
def test_every_page_is_read_in_its_place(http, model, kind, as_part):
    file = document(3, kind)
    pages = [{"type": "image", "image": page} for page in fastlook.read_pages(file)]
    expected = model.generate(asking("See", *pages, "and", PHOTO)["messages"], max_tokens=8)
    answer = http.post(CHAT, json=asking("See", as_part(file), "and", PHOTO)).json()
    assert answer["choices"][0]["message"]["content"] == expected.text
    assert answer["usage"]["prompt_tokens"] == expected.prompt_tokens


HUGE_GIF = b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;"


@pytest.mark.parametrize(
    ("part", "status", "code"),
    [
        (file_part(data_url(b"words")), 400, "invalid_image"),
        (file_part(data_url(document(2)[:300])), 400, "invalid_image"),
        (file_part("/etc/hostname."), 400, "invalid_image"),
        (file_part(data_url(HUGE_GIF)), 413, "image_too_large"),
        (file_part(data_url(document(63))), 413, "too_many_images"),
        ({"type": "image_url", "image_url": "photo.png"}, 400, "invalid_image_url"),
        ({"type": "image_url", "image_url": "http://127.0.0.1:1/a.png"}, 400, "image_urls_disabled"),
        ({"type": "file", "file": {"file_id": "file-1"}}, 400, None),
    ],
)
def test_a_refusal_says_which_part_it_is_about(http, part, status, code):
    error = error_of(http.post(CHAT, json=asking(PHOTO, part, PHOTO)), status)
    assert (error["param"], error["code"]) == ("messages[0].content[1]", code)


def test_several_answers_share_one_decoding_and_one_prefill(http, model, monkeypatch):
    model.clear_caches()
    before = model.stats()
    files, read = [], PictureReader._read_encoded
    monkeypatch.setattr(PictureReader, "_read_encoded", lambda *given: files.append(1) or read(*given))
    answer = http.post(CHAT, json=asking(PHOTO) | {"n": 4}).json()
    assert len(answer["choices"]) == 4 and len(files) == 1
    shared = (answer["usage"]["prompt_tokens"] - 1) // 16 * 16
    assert model.stats().cached_tokens - before.cached_tokens == 3 * shared > 0


def test_the_server_keeps_no_picture_that_the_engine_has_shrunk(http, model, monkeypatch):
    monkeypatch.setattr(held_pictures, "_MOST_UNSHRUNK_BYTES", 0)
    monkeypatch.setattr(PictureReader, "_remember", lambda _, entry: kept.append(ref(entry.picture.pixels)))
    kept, request = [], ENDLESS | {"stream": True, "messages": about(data_url(picture(3, (1300, 1000))))}
    with http.stream("POST", CHAT, json=request) as response:
        next(lines := response.iter_lines())
        assert [each() for each in kept] == [None]
        lines.close()


@pytest.fixture(scope="module")
def small_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_MOST_TEXT_BYTES", 6000)
        patch.setattr(body, "_LONGEST_WHOLE", 6000)
        patch.setattr(body, "_SLICE", 101)
        yield


SPELLINGS = [
    data_url,
    lambda data: base64.b64encode(data).decode(),
    lambda data: "data:;base64," + base64.encodebytes(data).decode(),
    lambda data: "DATA:;BASE64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: "data:;base64," + quote_from_bytes(base64.b64encode(data)),
    lambda data: "data:image/png," + quote_from_bytes(data),
]


@settings(max_examples=40)
@given(st.randoms(use_true_random=True), st.integers(4600, 4700), st.sampled_from(SPELLINGS), st.booleans())
def test_a_lifted_file_has_the_same_bytes_however_it_is_spelled(small_steps, random, size, spell, escapes):
    data = random.randbytes(size)
    raw = json.dumps({"file_data": spell(data), "text": 'a "data": "b'})
    read = body.Body((raw.replace("/", "\\/").replace("+", "\\u002B") if escapes else raw).encode())
    assert read.fields["text"] == 'a "data": "b' and len(read.fields["file_data"]) < 100
    assert read.file(read.fields["file_data"]) == data


def test_what_only_looks_like_a_file_stays_text(http, model, small_steps):
    call = {"function": {"name": "f", "arguments": {"data": " the" * 1100}}}
    messages = [*about(data_url(picture())), {"role": "assistant", "tool_calls": [call]}, *SHORT["messages"]]
    usage = http.post(CHAT, json=SHORT | {"messages": messages}).json()["usage"]
    assert usage["prompt_tokens"] == model.generate(messages, max_tokens=1).prompt_tokens


def test_text_that_no_context_holds_is_refused_unparsed(http, small_steps):
    error = error_of(http.post(CHAT, content=b'{"messages": "' + b"a" * 7000), 400)
    assert error["code"] == "context_length_exceeded"


@given(st.lists(st.text('\\",[{a', max_size=30), min_size=20, max_size=40))
def test_the_count_of_values_is_exact_wherever_a_slice_ends(texts):
    text = json.dumps(texts).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_SLICE", 7)
        patch.setattr(body, "_MOST_VALUES", len(texts))
        body.check_values(text)
        patch.setattr(body, "_MOST_VALUES", len(texts) - 1)
        with pytest.raises(ApiError):
            body.check_values(text)


def test_values_are_counted_before_they_are_built(http, small_steps, monkeypatch):
    monkeypatch.setattr(body, "_MOST_VALUES", 100)
    assert error_of(http.post(CHAT, json=SHORT | {"x": [0] * 101}), 413)["code"] == "request_too_large"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": str([0] * 101)}}]}
    for fields in ({"messages": [call]}, {"guided_json": json.dumps({"enum": [0] * 101})}):
        assert error_of(http.post(CHAT, json=SHORT | fields), 413)["code"] == "request_too_large"
    assert http.post(CHAT, json=SHORT | {"user": '",' * 200}).status_code == 200
