"""/v1/messages through Anthropic's client, which is made to check every object against its types."""

import base64
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

import fastlook
from tests.server.harness import HELLO, KEY, document, picture

SCHEMA = {"properties": {"in": {"enum": ["red"]}}, "required": ["in"], "additionalProperties": False}
TOOLS = [{"name": "ring", "input_schema": {"type": "object"}}, {"name": "paint", "input_schema": SCHEMA}]


class Colour(BaseModel):
    name: Literal["red", "blue"]


def client_at(url, key=KEY):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(server):
    with client_at(server.url) as opened:
        yield opened


def whole(client, messages=HELLO, max_tokens=40, **fields):
    return client.messages.create(model="any", messages=messages, max_tokens=max_tokens, **fields)


def streamed(client, messages=HELLO, max_tokens=40, **fields):
    with client.messages.stream(model="any", messages=messages, max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def block(kind, data):
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@both_ways
def test_an_answer_about_a_picture_and_documents_is_the_librarys(client, model, ask):
    images = [{"type": "image", "image": each} for each in (picture(6), *fastlook.read_pages(document(2)))]
    user = {"role": "user", "content": [*images, "A note.", "Well?"]}
    expected = model.generate([{"role": "system", "content": "Be brief."}, user], max_tokens=6)
    content = [
        block("image", picture(6)),
        block("document", document(2)),
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A note."}},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    request = {"messages": [{"role": "user", "content": content}], "system": "Be brief."}
    message = ask(client, max_tokens=6, **request)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    assert (prompt_tokens(message), message.usage.output_tokens) == (expected.prompt_tokens, 6)
    assert client.messages.count_tokens(model="any", **request).input_tokens == expected.prompt_tokens


@both_ways
@pytest.mark.parametrize(
    ("stops", "ending"), [(["x", "cd"], ("ab", "stop_sequence", "cd")), (["x"], ("abcdef", "end_turn", None))]
)
def test_the_stop_sequence_is_named(client, ask, stops, ending):
    message = ask(client, stop_sequences=stops, extra_body={"choices": ["abcdef"]})
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_last_assistant_turn_is_continued(client, model):
    messages = [*HELLO, {"role": "assistant", "content": "1. Apple 2."}]
    expected = model.generate(messages, max_tokens=4, continue_final_message=True)
    message = whole(client, messages, max_tokens=4)
    assert (message.content[0].text, prompt_tokens(message)) == (expected.text, expected.prompt_tokens)


def test_a_schema_is_parsed(client):
    message = client.messages.parse(model="any", messages=HELLO, max_tokens=40, output_format=Colour)
    assert isinstance(message.parsed_output, Colour)


@both_ways
def test_a_call_and_its_result_go_round(client, model, ask):
    message = ask(client, tools=TOOLS, tool_choice={"type": "tool", "name": "paint"}, max_tokens=60)
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "paint", {"in": "red"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [block("image", picture())]}
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result, "So?"]}]
    history = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "paint", "arguments": call.input}}]},
        {"role": "tool", "content": [{"type": "image", "image": picture()}]},
        {"role": "user", "content": "So?"},
    ]
    expected = model.generate([*HELLO, *history], max_tokens=4)
    message = ask(client, [*HELLO, *turns], max_tokens=4)
    assert (message.content[0].text, prompt_tokens(message)) == (expected.text, expected.prompt_tokens)


@both_ways
def test_thoughts_are_a_block_that_can_be_sent_back(thinker, ask):
    expected = thinker.model.generate(HELLO, thinking=True, max_thinking_tokens=6, choices=["Yes"])
    with client_at(thinker.url) as client:
        message = ask(
            client, thinking={"type": "enabled", "budget_tokens": 6}, extra_body={"choices": ["Yes"]}
        )
        assert (message.content[0].thinking, message.content[1].text) == (expected.reasoning, "Yes")
        again = ask(client, [*HELLO, {"role": "assistant", "content": message.content}, *HELLO], max_tokens=1)
    said = {"role": "assistant", "content": "Yes", "reasoning_content": expected.reasoning}
    assert prompt_tokens(again) == thinker.model.generate([*HELLO, said, *HELLO], max_tokens=1).prompt_tokens


def test_a_model_that_cannot_think_answers_only_if_thoughts_are_left_to_it(client):
    assert whole(client, max_tokens=1, thinking={"type": "adaptive"}, output_config={"effort": "low"}).content
    with pytest.raises(anthropic.BadRequestError, match="does not think"):
        whole(client, thinking={"type": "enabled", "budget_tokens": 1024})


def test_errors_have_the_clients_own_shape(client, server):
    with pytest.raises(anthropic.BadRequestError) as refused:
        whole(client, [{"role": "user", "content": ["See", block("image", b"words")]}], system="Hi")
    assert (refused.value.body["type"], refused.value.body["error"]["param"]) == (
        "error",
        "messages[0].content[1]",
    )
    assert refused.value.request_id
    with client_at(server.url, "wrong") as stranger, pytest.raises(anthropic.AuthenticationError) as refused:
        whole(stranger)
    assert refused.value.body["error"]["type"] == "authentication_error"
