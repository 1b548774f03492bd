"""The forms that requests really take, and the refusal of bad ones."""

import base64
import copy
import json
from urllib.parse import quote_from_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlook
from tests.server.harness import CHAT, HELLO, SHORT, about, data_url, error_of, events, picture, serving
from tests.support.checkpoints import save_checkpoint, tiny_checkpoint
from tests.support.tokens import tiny_tokenizer

RING = {"type": "function", "function": {"name": "ring"}}
ENCODED = base64.b64encode(picture()).decode()


def answer(http, **fields):
    response = http.post(CHAT, json={"messages": HELLO, "max_tokens": 8} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def text(http, **fields):
    return answer(http, **fields)["choices"][0]["message"]["content"]


def test_every_role_takes_a_string_or_a_list(http, model):
    turns = [("developer", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye")]
    plain = [{"role": role, "content": words} for role, words in turns]
    listed = [{"role": role, "content": [{"type": "text", "text": words}]} for role, words in turns]
    expected = model.generate([{"role": "system", "content": "Be brief."}, *plain[1:]], max_tokens=8).text
    assert text(http, messages=plain) == text(http, messages=listed) == expected


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": f"data:text/plain;charset=utf-8;base64,{ENCODED}"},
        {"type": "image_url", "image_url": {"url": f"DATA:;BASE64,{ENCODED.rstrip('=')}", "detail": None}},
        {"type": "image_url", "image_url": {"url": "data:;base64," + base64.encodebytes(picture()).decode()}},
        {"type": "image_url", "image_url": "data:;base64," + base64.urlsafe_b64encode(picture()).decode()},
        {"type": "image_url", "image_url": "data:image/png," + quote_from_bytes(picture())},
        {"type": "image", "image": data_url(picture())},
        {"type": "image", "url": data_url(picture())},
    ],
    ids=["mislabelled", "unpadded", "wrapped", "url-safe", "percent", "image", "url"],
)
def test_data_urls_are_read_however_they_are_written(http, model, part):
    messages = [{"role": "user", "content": [part, "What is this?"]}]
    assert text(http, messages=messages) == model.generate("What is this?", [picture()], max_tokens=8).text


def test_low_detail_and_max_image_tokens_shorten_the_prompt(tmp_path):
    grids = {"image_grid_pinpoints": [[56, 56], [224, 224]]}
    url = data_url(picture(size=(224, 224)))
    folder = save_checkpoint("llava_next", tmp_path, config=grids, images=grids)
    with fastlook.load(folder, device="cpu") as model, serving(model) as http:

        def size(detail, **fields):
            return answer(http, messages=about(url, detail=detail), **fields)["usage"]["prompt_tokens"]

        assert size("low") == size("high", max_image_tokens=128) < size("high") == size("auto")


def test_unknown_fields_and_nulls_are_ignored(http):
    harmless = {
        "user": "u",
        "store": False,
        "modalities": ["text"],
        "tools": [],
        "novel": {"a": 1},
        "stop": "",
    }
    nulls = dict.fromkeys(["n", "stream", "stream_options", "tool_choice", "logprobs", "audio", "seed"])
    assert text(http, **harmless, **nulls) == text(http)


@pytest.mark.parametrize("stop", ["cd", ["x", "cd"]])
def test_stop_is_a_string_or_a_list(http, stop):
    assert text(http, choices=["abcdef"], stop=stop) == "ab"


def test_logit_bias_takes_ids_as_strings(http):
    assert text(http, logit_bias={str(tiny_tokenizer().convert_tokens_to_ids("z")): 100}) == "z" * 8


def test_text_survives_the_framing_of_events(http):
    awkward = 'a\n\ndata: [DONE]\r"\\\0\u2028 猫🙂'
    response = http.post(CHAT, json={"messages": HELLO, "choices": [awkward], "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (
        "".join(event["choices"][0]["delta"].get("content", "") for event in events(response.text)) == awkward
    )


def test_a_model_without_tools_in_its_template_can_still_be_made_to_call():
    with fastlook.load(tiny_checkpoint("llama"), device="cpu") as model, serving(model) as http:
        forced = answer(http, tools=[RING], tool_choice="required", max_tokens=60)
        assert forced["choices"][0]["message"]["tool_calls"][0]["function"] == {
            "name": "ring",
            "arguments": "{}",
        }
        assert forced["usage"]["prompt_tokens"] > answer(http)["usage"]["prompt_tokens"]
        refused = http.post(CHAT, json={"messages": about(data_url(picture()))})
        assert "only text" in error_of(refused, 400)["message"]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


REFUSED = [
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": ["Hello"]}, "messages[0]"),
    ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
    ({"messages": [{"role": "user", "content": "x" * 5000}]}, "messages"),
    ({"messages": about("data:image/png;base64,%%%")}, "messages[0].content[0]"),
    ({"messages": about("data:image/png;base64")}, "messages[0].content[0]"),
    ({"messages": about(data_url(b"<html>"))}, "messages[0].content[0]"),
    ({"messages": about(data_url(b""))}, "messages[0].content[0]"),
    ({"messages": about(data_url(picture()[:200]))}, "messages[0].content[0]"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"n": 0}, "n"),
    ({"seed": 2**70}, "seed"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    (schema_format({"type": "cat"}), "response_format"),
    (schema_format({"$ref": "#/$defs/Missing"}), "response_format"),
    ({"tools": [RING, RING]}, "tools"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [RING], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    (
        {"tools": [{"function": {"name": "f", "parameters": {"type": "cat"}}}], "tool_choice": "required"},
        "tools",
    ),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"functions": [{"name": "ring"}]}, "functions"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"store": True}, "store"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "param"), REFUSED, ids=[param for _, param in REFUSED])
def test_bad_fields_are_refused_by_name(http, fields, param, stream):
    error = error_of(http.post(CHAT, json=SHORT | fields | {"stream": stream}), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


def test_audio_is_refused_by_name(http):
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}]
    assert "Audio cannot be read" in error_of(http.post(CHAT, json={"messages": messages}), 400)["message"]


def test_a_schema_that_fails_in_mid_answer_is_the_clients_fault(http, caplog):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    request = {"messages": HELLO, "max_tokens": 20, "temperature": 0, "response_format": wanted}
    error = error_of(http.post(CHAT, json=request), 400)
    assert error["param"] == "response_format" and "uniqueItems" in error["message"]
    assert events(http.post(CHAT, json=request | {"stream": True}).text)[-1] == {"error": error}
    assert "A request failed" not in caplog.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [1, 2**40]}, "prompt[0]"),
        ({"prompt": ["a", None]}, "prompt[1]"),
        ({"suffix": "x"}, "suffix"),
        ({"echo": True, "logprobs": 0, "stream": True}, "echo"),
    ],
)
def test_bad_text_completions_are_refused_by_name(http, fields, param):
    assert error_of(http.post("/v1/completions", json={"prompt": "a"} | fields), 400)["param"] == param


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"messages": ', b"\xff\xfe", b"[" * 100_000, b'{"n": NaN}', b'{"messages": "\\ud800"}'],
    ids=["empty", "list", "cut", "binary", "deep", "nan", "surrogate"],
)
def test_a_body_that_is_no_json_object_is_refused(http, body):
    assert "JSON" in error_of(http.post(CHAT, content=body), 400)["message"]


def test_the_models_limits_are_413(http, model):
    many = about(data_url(picture())) * (model.limits.max_images + 1)
    assert "max_images" in error_of(http.post(CHAT, json={"messages": many}), 413)["message"]
    huge = schema_format({"description": "x" * model.limits.max_schema_bytes})
    assert error_of(http.post(CHAT, json=SHORT | huge), 413)["param"] == "response_format"


def test_wrong_routes_fail_in_the_same_shape(http):
    assert "/v1/chat/completions" in error_of(http.post("/chat/completions", json=SHORT), 404)["message"]
    error_of(http.get(CHAT), 405)


EVERY_FIELD = {
    "messages": [
        *about(data_url(picture()), detail="low"),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "name": "f", "content": "ok"},
    ],
    "tools": [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    **{"stream": True, "stream_options": {"include_usage": True}, "n": 2, "seed": 1, "stop": ["x"]},
    **{"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "logit_bias": {"5": 1}},
    **{"repetition_penalty": 1.1, "presence_penalty": 1, "logprobs": True, "top_logprobs": 1},
    **{"max_image_tokens": 64, "store": False, "response_format": {"type": "text"}},
}
EDGES = [0, -1, 1e-300, 1e308, 10**400, 2**63, "", "<image>", "\0", "data:,", [], {}, [[]], [None], {"": {}}]


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


@settings(max_examples=250)
@given(st.sampled_from(list(places(EVERY_FIELD))), st.sampled_from([*EDGES, None, True]))
def test_no_value_in_any_field_is_a_server_error(http, path, value):
    request = parent = copy.deepcopy(EVERY_FIELD)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    response = http.post(CHAT, content=json.dumps(request | {"max_tokens": 2}))
    assert response.status_code in (200, 400, 413), response.text
    assert "server_error" not in response.text


def test_the_request_that_is_mutated_is_valid(http):
    response = http.post(CHAT, json=EVERY_FIELD | {"max_tokens": 2})
    assert events(response.text)[-1]["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("messages", [[{}] * 20_001, [{"role": "user", "content": ["a"] * 20_000}]])
def test_an_endless_conversation_is_refused_before_it_is_validated(http, messages):
    assert error_of(http.post(CHAT, json={"messages": messages}), 413)["param"] == "messages"
