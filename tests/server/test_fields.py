"""Thinking, other servers' fields, unknown fields and the server's own defaults."""

import copy
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

import fastlook
from tests.server.harness import CHAT, HELLO, SHORT, about, data_url, error_of, events, picture, serving
from tests.server.test_requests import EDGES, answer, places, text
from tests.support.checkpoints import tiny_checkpoint
from tests.support.tokens import EOS, token_id

pytestmark = pytest.mark.filterwarnings("ignore:The model wrote the special token")
ONLY_RED = {"enum": ["red"]}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": ONLY_RED},
        {"guided_json": json.dumps(ONLY_RED), "response_format": {"type": "json_object"}},
        {"guided_choice": ['"red"']},
        {"guided_regex": '"red"'},
        {"structured_outputs": {"json": ONLY_RED}},
        {"structured_outputs": {"choice": ['"red"']}},
        {"structured_outputs": {"regex": '"red"'}},
    ],
)
def test_vllms_formats_are_honoured_on_both_routes(http, fields):
    assert text(http, **fields) == '"red"'
    assert (
        http.post("/v1/completions", json={"prompt": "a", **fields}).json()["choices"][0]["text"] == '"red"'
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_grammar": "start: A"}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "start: A"}}, "structured_outputs"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"mm_processor_kwargs": {"min_pixels": 9, "max_pixels": 8}}, "mm_processor_kwargs"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 8}}}, "mm_processor_kwargs.size"),
    ],
)
def test_what_cannot_be_honoured_is_refused(http, fields, param):
    assert error_of(http.post(CHAT, json=SHORT | fields), 400)["param"] == param


def test_the_last_message_can_be_continued(http, model):
    messages = [*HELLO, {"role": "assistant", "content": "1. Apple 2."}]
    expected = model.generate(messages, max_tokens=8, continue_final_message=True)
    assert expected.text != model.generate(messages, max_tokens=8).text
    assert (
        text(http, messages=messages, continue_final_message=True, add_generation_prompt=False)
        == expected.text
    )


def test_pixel_bounds_give_the_size_that_qwens_processor_picks():
    with fastlook.load(tiny_checkpoint("qwen2_vl"), device="cpu") as model, serving(model) as http:
        side = model._prompts._vision.tower.cell
        size, seen = (5 * side + 3, 4 * side + 1), set()
        for least, most in ((4, 7), (4, 13), (4, 30), (24, 48)):
            least, most = least * side**2, most * side**2
            height, width = smart_resize(size[1], size[0], side, least, most)
            expected = model.generate("What is this?", Image.new("RGB", (width, height)), max_tokens=1)
            seen.add(expected.prompt_tokens)
            for bounds in (
                {"min_pixels": least, "max_pixels": most},
                {"size": {"shortest_edge": least, "longest_edge": most}},
            ):
                reply = answer(http, messages=about(data_url(picture(size=size))), mm_processor_kwargs=bounds)
                assert reply["usage"]["prompt_tokens"] == expected.prompt_tokens
        assert len(seen) == 4


def test_pixel_bounds_resize_the_picture_for_other_families(http, model):
    smaller = Image.open(io.BytesIO(picture())).resize((24, 20), Image.Resampling.BICUBIC)
    expected = model.generate("What is this?", smaller, max_tokens=8).text
    messages = about(data_url(picture()))
    assert text(http, messages=messages, mm_processor_kwargs={"max_pixels": 480}) == expected
    assert text(http, messages=messages) != expected


def test_special_tokens_can_be_kept(http):
    bias = {"logit_bias": {str(token_id("<row_1_col_4>")): 100}, "max_tokens": 1}
    assert (text(http, **bias), text(http, **bias, skip_special_tokens=False)) == ("", "<row_1_col_4>")


def test_the_options_against_loops_reach_the_model(http):
    looping = {"regex": "(ab){400}", "max_tokens": 400, "stop_on_repeat": True}
    assert answer(http, **looping)["choices"][0]["finish_reason"] == "repetition"
    eager = {"regex": "[0-9]+", "logit_bias": {str(token_id(EOS)): 100}, "max_tokens": 20}
    assert len(text(http, **eager, min_tokens=4)) == 4
    assert len(set(text(http, regex="[0-9]{10}", max_tokens=10, no_repeat_ngram_size=1))) == 10


def test_an_unknown_field_is_logged_once_and_as_text(http, caplog):
    for _ in range(2):
        answer(http, **{"new\nfield": "secret", "user": "u", "model": "m", "store": False})
        answer(
            http, messages=[{"role": "user", "content": [{"type": "text", "text": "a", "inner_field": 1}]}]
        )
    logged = [each.getMessage() for each in caplog.records if each.name == "fastlook.server"]
    assert [each.split("'")[1] for each in logged] == ["new\\nfield", "inner_field"]
    assert "secret" not in caplog.text


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 4}])
def test_a_long_prompt_has_its_code_and_is_read_once(http, model, monkeypatch, fields):
    builds, build = [], model._prompts.build
    monkeypatch.setattr(
        model._prompts, "build", lambda *given, **more: builds.append(1) or build(*given, **more)
    )
    request = {"messages": [{"role": "user", "content": "word " * 400_000}], **fields}
    assert error_of(http.post(CHAT, json=request), 400)["code"] == "context_length_exceeded"
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"reasoning_effort": "high", "max_tokens": 6}, {"thinking": True, "max_tokens": 6}),
        ({"reasoning_effort": "minimal"}, {"thinking": True, "max_thinking_tokens": 256}),
        ({"reasoning_effort": "none"}, {"thinking": False}),
        (
            {"thinking": True, "max_thinking_tokens": 5, "logprobs": True},
            {"thinking": True, "max_thinking_tokens": 5},
        ),
        (
            {"chat_template_kwargs": {"enable_thinking": False, "mood": "Glad."}, "reasoning_effort": "low"},
            {"thinking": False, "template_options": {"mood": "Glad."}},
        ),
    ],
)
def test_thoughts_come_as_reasoning_content(thinker, fields, options):
    both = {"choices": ["Yes"], "max_tokens": 300}
    expected = thinker.model.generate(HELLO, **both | options)
    assert bool(expected.reasoning) == options["thinking"]
    reply = answer(thinker.http, **both | fields)
    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (expected.reasoning, expected.text)
    assert reply["usage"]["total_tokens"] == expected.prompt_tokens + len(expected.token_ids)
    stream = thinker.http.post(CHAT, json={"messages": HELLO, "stream": True} | both | fields)
    deltas = [event["choices"][0]["delta"] for event in events(stream.text)]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message.get(key, "")


def test_defaults_yield_to_a_request(thinker):
    defaults = {"max_tokens": 3, "thinking": False, "template_options": {"mood": "Glad."}}
    with serving(thinker.model, defaults=defaults, served_name="ours") as http:
        for fields, options in (
            ({}, {}),
            ({"max_completion_tokens": 5}, {"max_tokens": 5}),
            ({"chat_template_kwargs": {"enable_thinking": True}}, {"thinking": True}),
        ):
            expected = thinker.model.generate(HELLO, **defaults | options)
            reply = answer(http, max_tokens=None, **fields)
            assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("ours", expected.text)
            assert reply["usage"]["total_tokens"] == expected.prompt_tokens + len(expected.token_ids)
        assert http.post("/v1/completions", json={"prompt": "a"}).json()["usage"]["completion_tokens"] == 3
        assert http.get("/v1/models/ours").json()["supports_thinking"] is True


@pytest.mark.parametrize("defaults", [{"top_p": 7}, {"thinking": True}])
def test_a_bad_default_stops_the_start(model, defaults):
    with pytest.raises(fastlook.InputError, match=next(iter(defaults))), serving(model, defaults=defaults):
        pass


SOURCE = {"type": "base64", "data": data_url(picture()).partition(",")[2]}
VALID = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": data_url(picture())}, "a"]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "ok"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        **{"instructions": "Hi", "reasoning": {"effort": "none"}, "stream": True},
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": [{"type": "image", "source": SOURCE}, "a"]},
            {
                "role": "assistant",
                "content": [{"type": "thinking"}, {"type": "tool_use", "name": "f", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": "ok", "is_error": True}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "chat_template_kwargs": {"enable_thinking": False},
        "mm_processor_kwargs": {"min_pixels": 4000, "max_pixels": 5000},
        **{"system": "Hi", "stop_sequences": ["x"], "thinking": {"type": "disabled", "budget_tokens": 1}},
    },
}
BRIEF = {"max_tokens": 2, "max_output_tokens": 2}


@pytest.mark.parametrize("route", VALID)
@settings(max_examples=120)
@given(data=st.data())
def test_no_value_in_a_translated_request_is_a_server_error(http, route, data):
    *path, last = data.draw(st.sampled_from(list(places(VALID[route]))))
    request = parent = copy.deepcopy(VALID[route])
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(st.sampled_from([*EDGES, None, True]))
    response = http.post(route, content=json.dumps(request | BRIEF))
    assert response.status_code in (200, 400, 413), response.text
    assert "server_error" not in response.text


@pytest.mark.parametrize("route", VALID)
def test_the_requests_that_are_mutated_are_valid(http, route):
    assert http.post(route, json=VALID[route] | BRIEF).status_code == 200
